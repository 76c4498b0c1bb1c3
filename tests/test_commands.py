"""The commands as users type them: from a clone, installed, and in the docs and notebooks."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
from helpers import ROOT, command, results, settings

from cpo import variance
from cpo.errors import UserError
from cpo.miniature import FOLDER


def test_dry_run_prints_the_settings_and_loads_nothing():
    done = command("-X", "importtime", ROOT / "train.py", "--task", "lineart", "--lr", "1e-6", "--dry-run")
    printed = json.loads(done.stdout)
    assert (printed["batch_size"], printed["margin"], printed["lr"]) == (256, 0.05, 1e-6)
    assert not re.search(r"\| +(diffusers|transformers|datasets|matplotlib)$", done.stderr, re.MULTILINE)
    assert not list(Path().iterdir())


def test_an_error_is_one_line():
    done = command(ROOT / "curate.py", "--tiny", "--data", "./nowhere")
    assert (
        done.returncode == 1 and done.stderr.startswith("Error: './nowhere' does not") and done.stderr.count("\n") == 1
    )


@pytest.mark.parametrize("flags", ["--task poses", "--steps 0", "--lr nan", "--limit 0", "--backbone flux --task pose"])
def test_bad_flags(flags):
    with pytest.raises(UserError, match=flags.split()[0].removeprefix("--")):
        settings("train", flags)


def test_other_objectives_have_their_own_defaults():
    dpo, reward = (settings("train", f"--task lineart --objective {name}") for name in ("dpo", "reward"))
    assert (dpo.lr, dpo.batch_size, dpo.steps, dpo.warmup, dpo.prompt_dropout) == (2.048e-5, 2048, 2000, 500, 0.2)
    assert (reward.lr, reward.batch_size, reward.reward_weight) == (1e-5, 256, 10)
    assert (reward.controlnet, reward.data) == ("lllyasviel/control_v11p_sd15_lineart", "limingcv/MultiGen-20M_train")


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_the_docs_commands_parse_and_their_links_resolve(page):
    text = page.read_text().replace("\\\n", " ")
    for stage, flags in re.findall(
        r"^(?:python|torchrun .*?) (curate|train|evaluate|loss)\.py([^#\n]*)", text, re.MULTILINE
    ):
        parsed = variance.read_flags(shlex.split(flags)) if stage == "loss" else settings(stage, flags)
        assert parsed.out
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_the_miniature_is_small():
    assert sum(path.stat().st_size for path in FOLDER.rglob("*") if path.is_file()) < 25e6


def install(source):
    """Into ./site, with this environment's libraries. Returns the environment that finds it."""
    done = command(
        "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", "site", source
    )
    assert done.returncode == 0, done.stderr
    assert {path.name.split("-")[0] for path in Path("site").iterdir()} == {"bin", "cpo", "controlnet_cpo"}
    return os.environ | {"PYTHONPATH": str(Path("site").resolve())}


def test_the_wheel():
    environment = install(ROOT)
    code = "import torch; from cpo.stages.loss import cpo_loss; print(cpo_loss(*torch.zeros(2), 1, 0.5).item())"
    assert command("-c", code, env=environment).stdout.strip() == "0.25"
    done = command("site/bin/cpo", "train", "--tiny", "--steps", 1, "--val-limit", 2, env=environment)
    assert done.stdout.splitlines()[-1].startswith("Next: cpo evaluate"), done.stderr


@pytest.mark.slow
def test_the_demo_installed_from_git_and_offline():
    environment = install(f"git+{ROOT.as_uri()}") | {"HF_HUB_OFFLINE": "1"}
    done = command("site/bin/cpo", "demo", "--out", "demo", env=environment)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^\$ cpo (\w+)", done.stdout, re.MULTILINE) == ["curate", "train", "evaluate"]
    assert done.stdout.splitlines()[-1].endswith("demo/evaluate/samples.png")
    assert results("demo/evaluate")["rows"][1]["mean_oks_error_reduction_ci"][0] > 25


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook(path):
    import nbclient
    import nbformat

    saved = nbformat.read(path, 4)
    assert path.stat().st_size < 2e6 and any(cell.get("outputs") for cell in saved.cells)
    fresh = nbclient.execute(
        saved, cwd=str(path.parent), timeout=600
    )  # Raises if a cell, or one of its asserts, fails.
    assert any("image/png" in output.get("data", {}) for cell in fresh.cells for output in cell.get("outputs", []))


@pytest.mark.slow
def test_the_benchmark():
    done = command(ROOT / "benchmarks/speed.py", "--tiny", "--steps", 5, "--images", 8, "--out", "out")
    assert done.returncode == 0, done.stderr
    found = json.loads(Path("out/speed.json").read_text())
    assert found["train_ratio"] == pytest.approx(found["train"] / found["train_baseline"])
    assert found["sample_ratio"] == pytest.approx(found["sample"] / found["sample_baseline"])


@pytest.mark.parametrize("task", ["pose", "ade20k", "canny"])
def test_the_miniatures_defaults_are_the_studys_choices(task):
    for objective, tuning in json.loads((ROOT / f"notebooks/results/{task}.json").read_text())["tuning"].items():
        s = settings("train", f"--task {task} --tiny --objective {objective}")
        assert {key: getattr(s, key) for key in tuning["chosen"]} == tuning["chosen"]
