import numpy as np
import pytest
import torch
from helpers import run

from cpo.miniature import build, pretrain, scenes


def test_the_figure_lies_on_its_keypoints_whatever_the_look():
    rng = np.random.default_rng(0)
    for _ in range(20):
        layout = scenes.random_layout(rng)
        (a, labels), (b, same) = (scenes.paint(layout, scenes.random_look(rng)) for _ in range(2))
        x, y = layout.joints[[0, *range(5, 17)]].astype(int).T  # Ears are on the head's outline.
        assert (labels[y, x] == scenes.PERSON).all() and np.array_equal(labels, same) and a != b


def test_pretraining_resumes_to_the_same_weights(tmp_path):
    def fit(name, stop_at=None):
        torch.manual_seed(0)
        net, calls = torch.nn.Linear(16, 16), []

        def loss(indices):
            calls.append(indices)
            if len(calls) == stop_at:
                raise KeyboardInterrupt
            return (net(torch.randn(4, 16)) - 1).square().mean()

        pretrain.fit(net, loss, 260, 4, 1e-2, tmp_path / name)
        return net.weight, len(calls)

    with pytest.raises(KeyboardInterrupt):
        fit("broken", stop_at=255)
    (resumed, steps), (unbroken, _) = fit("broken"), fit("unbroken")
    assert steps == 10 and torch.equal(resumed, unbroken)


def test_the_build_makes_models_that_the_stages_load(tmp_path, monkeypatch):
    fit = pretrain.fit
    monkeypatch.setattr(pretrain, "fit", lambda net, loss, steps, size, lr, out: fit(net, loss, 1, 2, lr, out))
    monkeypatch.setattr(pretrain, "COUNT", 256)
    monkeypatch.setattr(torch, "compile", lambda function: function)
    for module in (build, pretrain):
        monkeypatch.setattr(module, "FOLDER", tmp_path / "weights")
    build.frozen_models()
    assert {path.name for path in (tmp_path / "weights").iterdir()} == set(build.FROZEN)
    flags = "--base-model weights/stable-diffusion --judge weights/judge --clip-model weights/clip"
    out = run("evaluate", f"--task ade20k --tiny --limit 2 --sampler-steps 1 {flags}")
    assert len(list(out.glob("images/*/*.png"))) == 2
