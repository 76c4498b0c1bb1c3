"""A score from a used evaluation folder is the score from a new one."""

import json
import random
import shutil
from pathlib import Path

import pytest
from helpers import lines, photographs, results, run
from safetensors.torch import load_file, save_file

from cpo.miniature import FOLDER, scenes
from cpo.models import Model

QUICK = "--tiny --task canny --sampler-steps 2 --fid-model none --clip-model none"
PLUGIN = """
from cpo.backbones import BACKBONES
from cpo.backbones.stable_diffusion import StableDiffusion

class Dimmed(StableDiffusion):
    def decode(self, x0):
        return {factor} * super().decode(x0)

BACKBONES["sd15"] = Dimmed
"""


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    """It would take most of these tests' time."""
    monkeypatch.setattr("cpo.evaluation.job.Evaluation.draw_samples", lambda *_: None)


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that was generated."""
    sizes, generate = [], Model.generate

    def counted(model, examples, sample, cfg):
        sizes.append(len(examples))
        return generate(model, examples, sample, cfg)

    monkeypatch.setattr(Model, "generate", counted)
    return sizes


def scale_weights(file, factor):
    save_file({name: factor * tensor for name, tensor in load_file(file).items()}, f"{file}.new")
    Path(f"{file}.new").replace(file)


def edit_json(file, key, change):
    config = json.loads(Path(file).read_text())
    Path(file).write_text(json.dumps(config | {key: change(config[key])}))


class User:
    """Keeps a command, and changes one of its flags or one of its files at a time."""

    def __init__(self, seed):
        self.rng, self.flags = random.Random(seed), {}
        photographs("photos", range(2))
        shutil.copytree(FOLDER / "stable-diffusion", "base")
        shutil.copytree(FOLDER / "controlnet-canny", "net")
        Path("plugin.py").write_text(PLUGIN.format(factor=1))

    def changes(self):
        rng, weights = self.rng, "diffusion_pytorch_model.safetensors"
        changes = [
            lambda: scenes.scene("test", rng.randrange(99))["image"].save("photos/000.png"),
            lambda: Path("photos/000.txt").write_text(scenes.scene("test", rng.randrange(99))["prompt"]),
            lambda: scale_weights(f"net/{weights}", 0.95),
            lambda: scale_weights(f"base/vae/{weights}", 0.95),
            lambda: edit_json("net/config.json", "flip_sin_to_cos", lambda flip: not flip),
            lambda: edit_json("base/scheduler/scheduler_config.json", "beta_end", lambda beta: 0.8 * beta),
            lambda: edit_json("base/vae/config.json", "scaling_factor", lambda factor: 1.2 * factor),
            lambda: Path("plugin.py").write_text(PLUGIN.format(factor=rng.uniform(0.3, 0.9))),
        ]
        for flag in (
            *("--seed 1", "--cfg 3", "--control-scale 0.3", "--control-side prompted", "--sampler-steps 1"),
            *("--negative-prompt red", "--precision bfloat16", "--detector kornia:0.3,0.5", "--resolution 32"),
            *("--limit 1", "--samples 2"),
        ):
            changes.append(lambda flag=flag: self.flags.update({flag: not self.flags.get(flag)}))
        return changes

    def evaluate(self, out):
        chosen = " ".join(flag for flag, is_on in self.flags.items() if is_on)
        models = "--base-model base --controlnet net --plugin plugin.py"
        found = results(run("evaluate", f"{QUICK} --data photos --batch-size 1 {models} {chosen}", out))
        (folder,) = found["protocol"]["controlnets"]["net"]["folders"]
        return found["rows"], Path(out, folder)


@pytest.mark.parametrize(("seed", "length"), [(0, 4), *(pytest.param(n, 26, marks=pytest.mark.slow) for n in (1, 2))])
def test_after_any_sequence_of_changes(seed, length, plugins):
    """Every kind of change comes once, in a random order, and then some come again."""
    user = User(seed)
    changes = user.changes()
    user.evaluate("used")
    sequence = user.rng.sample(changes, len(changes)) + user.rng.choices(changes, k=length)
    for step, change in enumerate(sequence[:length]):
        change()
        (used, kept), (new, fresh) = user.evaluate("used"), user.evaluate(f"new{step}")
        assert used == new, step
        assert all(image.read_bytes() == (kept / image.name).read_bytes() for image in fresh.iterdir()), step


def test_a_command_without_a_controlnet_does_not_relabel_the_images():
    flags = f"{QUICK} --data {photographs('photos', range(2))}"
    weak = results(run("evaluate", f"{flags} --control-scale 0.3"))["rows"][0]["score"]
    run("evaluate", f"{flags} --export inputs")
    Path("theirs").mkdir()
    for row in lines("inputs/prompts.jsonl"):
        shutil.copy(f"photos/{row['id']}", f"theirs/{row['outputs'][0]}")
    assert results(run("evaluate", f"{flags} --generated theirs --controlnet"))["rows"][0]["score"] == 100
    (used,), (new,) = (results(run("evaluate", flags, out))["rows"] for out in ("out", "new"))
    assert used == new and new["score"] > weak + 20


def test_the_same_inputs_under_other_names_reuse_the_images(batches):
    expected = results(run("evaluate", f"{QUICK} --data {photographs('trip', range(3))}"))["rows"][0]["score"]
    shutil.copytree("trip", "elsewhere/copy")
    shutil.copytree(FOLDER / "stable-diffusion", "base")
    shutil.copytree(FOLDER / "controlnet-canny", "net")
    for flags in ("trip/", "elsewhere/copy", "trip --base-model base --controlnet net --precision float32 --cfg 2.0"):
        assert results(run("evaluate", f"{QUICK} --data {flags}"))["rows"][0]["score"] == expected
    assert batches == [3]


def test_dropped_rows_cost_no_batch(batches):
    flags = f"{QUICK} --data {photographs('photos', range(8))} --batch-size"
    for index in (0, 2, 4, 6):
        Path(f"photos/{index:03}.png").write_bytes(b"not a picture")
    filled = results(run("evaluate", f"{flags} 2"))["rows"][0]
    assert batches == [2, 2]
    assert filled["score"] == pytest.approx(results(run("evaluate", f"{flags} 8", "whole"))["rows"][0]["score"])


@pytest.mark.slow
@pytest.mark.parametrize(("backbone", "stack"), [("sdxl", "sdxl"), ("dinov2", "sd"), ("flux", "flux")])
def test_other_backbones_obey_each_scale_and_find_their_images_again(model, backbone, stack, batches):
    models = f"--base-model {model(stack)} --controlnet {model(stack)}/control --adapter {model('dinov2')}"
    small = "--data scenes-1:test --resolution 64 --samples 1 --sampler-steps 2 --clip-model none --fid-model none"
    flags = f"--task canny --backbone {backbone} {models} {small} --control-scale 1 3"
    first, again = (results(run("evaluate", flags))["rows"] for _ in range(2))
    assert first == again and batches == [1, 1] and first[1]["colour_shift"] > 0
