"""examples/one_file.py is the same method as train.py's, and it works."""

import ast
import re
import runpy
from dataclasses import replace
from types import SimpleNamespace

import diffusers
import pytest
import torch
from helpers import CPU, ROOT, command, data, photographs, settings

import train
from cpo import batches, presets
from cpo.models import Model
from cpo.objectives import Models

FILE = ROOT / "examples/one_file.py"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return SimpleNamespace(**runpy.run_path(str(FILE)))


def test_it_imports_nothing_of_the_project_but_the_equations():
    nodes = list(ast.walk(ast.parse(FILE.read_text("utf-8"))))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.split(".")[0] for name in names} & {"cpo", "curate", "train", "evaluate", "loss"} == {"loss"}


def test_its_loss_and_gradient_are_those_of_train_py(example):
    s = settings("train", "--task canny --tiny --beta 100 --margin 0.02")
    backbone, triplets = presets.backbone(s, CPU), data(example.MINIATURE / "pairs/canny/cpo-0")
    policy, reference = (Model(backbone, backbone.load_controlnet(s.controlnet, trained)) for trained in (True, False))
    with torch.no_grad():  # Away from the reference, so that Eq. 10's weight is not just a half.
        for parameter in policy.net.parameters():
            parameter += 0.01 * torch.randn(parameter.shape)
    examples = triplets.examples(range(4))
    batch = batches.collate(examples, backbone, batches.MicroBatch(1, range(4), 4))

    torch.manual_seed(1)  # The example's own draws, in its order.
    vae_noise, draws = torch.randn(batch.vae_noise.shape), []
    for _ in range(2):
        t = torch.randint(1000, (4,))
        draws.append(batches.Draw(torch.randn(vae_noise.shape), t))
    batch = replace(batch, vae_noise=vae_noise, draw=draws[0], fresh_draw=draws[1])
    terms = train.cpo(Models(backbone, policy, reference, triplets.task), batch, s)
    terms["loss"].sum().backward()

    pipe = example.load_pipeline()
    pipe.controlnet.load_state_dict(policy.net.state_dict())
    frozen = diffusers.ControlNetModel.from_pretrained(example.CONTROLNET).requires_grad_(False)
    same = example.Triplets(batch.image, [one.prompt for one in examples], batch.condition, batch.losing_condition)
    torch.manual_seed(1)
    losses = example.cpo(pipe, frozen, same, alpha=50, margin=0.02)
    losses.sum().backward()

    assert terms["active"].any() and (terms["weight"] - 0.5).abs().max() > 0.01
    torch.testing.assert_close(losses, terms["loss"], rtol=1e-3, atol=1e-6)
    theirs, ours = (torch.cat([p.grad.flatten() for p in net.parameters()]) for net in (policy.net, pipe.controlnet))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_it_reads_a_folder_of_photographs(example):
    photographs("own", range(2))
    photographs("own", [2], captions=False)
    images, prompts = zip(*example.load_examples("own", 32), strict=True)
    assert torch.stack(images).shape == (3, 3, 32, 32)
    assert prompts == (*(data("own").parse(index).prompt for index in range(2)), "")


@pytest.mark.slow
def test_the_score_rises():
    done = command(FILE)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", done.stdout).groups())
    assert after > before + 3
    assert diffusers.ControlNetModel.from_pretrained("runs/one_file/controlnet").config.in_channels == 4
