import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import data, photographs, results, run
from PIL import Image

from cpo import miniature
from cpo.errors import UserError
from cpo.miniature import build, corpus, pretrain, scenes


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

        pretrain.fit(net, loss, 100, 260, 4, 1e-2, tmp_path / name)
        return net.weight, len(calls)

    with pytest.raises(KeyboardInterrupt):
        fit("broken", stop_at=255)
    (resumed, steps), (unbroken, _) = fit("broken"), fit("unbroken")
    assert steps == 10 and torch.equal(resumed, unbroken)


@pytest.fixture
def quick_build(tmp_path, monkeypatch):
    """One step of everything, into ./weights."""
    fit, controlnet = pretrain.fit, build.controlnet
    monkeypatch.setattr(pretrain, "fit", lambda net, loss, count, _, __, lr, out: fit(net, loss, count, 1, 2, lr, out))
    monkeypatch.setattr(build, "controlnet", lambda name, **flags: controlnet(name, steps=1, **flags))
    monkeypatch.setattr(corpus, "COUNT", 256)
    monkeypatch.setattr(torch, "compile", lambda function: function)
    for module in (build, miniature):
        monkeypatch.setattr(module, "FOLDER", tmp_path / "weights")


@pytest.mark.slow
def test_the_build_makes_models_that_the_stages_load(quick_build, monkeypatch):
    monkeypatch.setattr(build, "pairs", lambda task: None)
    build.main("ade20k")
    parts = {"clip", "stable-diffusion", "pose-detector", "segmenter", "judge", "controlnet-ade20k"}
    assert {path.name for path in Path("weights").iterdir()} == parts
    out = run("evaluate", "--task ade20k --tiny --limit 2 --sampler-steps 1")
    assert len(list(out.glob("images/*/*.png"))) == 2


def test_it_builds_from_any_photographs(quick_build):
    build.main(data=photographs("mine", range(3)), name="mine")
    assert {path.name for path in Path("weights").iterdir()} == {"mine", "controlnet-mine"}
    flags = "--base-model miniature:mine --controlnet miniature:controlnet-mine --clip-model none --fid-model none"
    out = run("evaluate", f"--task canny --tiny --data mine --sampler-steps 1 {flags}")
    assert len(list(out.glob("images/*/*.png"))) == 3


def test_the_photographs_miniature_follows_real_edges(real):
    flags = f"--task canny --tiny --base-model miniature:photos --data {real / 'flowers'}:test --fid-model none"
    (row,) = results(run("evaluate", f"{flags} --limit 64"))["rows"]
    assert row["score"] > 35


def test_the_flowers_splits_are_made_from_the_archive(monkeypatch):
    from cpo.miniature import flowers

    listed = json.loads(flowers.SPLITS.read_text())
    for name in [*(name for names in listed.values() for name in names), "roses/1.jpg", "tulips/2.jpg"]:
        (path := Path("flower_photos", name)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 8)).save(path)
    Path("flower_photos/LICENSE.txt").write_text("credits")
    archive = Path(shutil.make_archive("archive", "gztar", ".", "flower_photos")).resolve()
    monkeypatch.setattr(flowers, "URL", archive.as_uri())
    assert flowers.fetch() == Path("flowers")
    archive.unlink()
    assert flowers.fetch() == Path("flowers")  # With no second download.
    with pytest.raises(UserError, match="Could not get"):
        flowers.fetch(Path("other"))
    with pytest.raises(UserError, match="does not hold the flowers"):
        flowers.fetch(Path("flower_photos"))
    assert sorted(path.name for path in Path().iterdir()) == ["flower_photos", "flowers"]
    train, test = data("flowers"), data("flowers:test")
    assert {example.prompt for example in train.examples(range(train.count))} == {
        "a photo of a rose",
        "a photo of a tulip",
    }
    assert (test.count, test.parse(0).id, test.parse(0).original.size) == (384, listed["test"][0], (96, 96))
