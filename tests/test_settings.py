"""Settings are resolved once, checked alike for commands and Python calls, and frozen."""

import dataclasses
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import photographs, run, settings, stage_named

import cpo
import train
from cpo.errors import UserError
from cpo.miniature import FOLDER


@pytest.mark.parametrize("stage", ["curate", "train", "evaluate", "loss"])
def test_settings_cannot_change(stage):
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings(stage, "--tiny").seed = 1


@pytest.mark.parametrize("flags", [{"compile": False}, {"regulariser": "share"}, {"ema": "false"}, {"steps": 2.5}])
def test_python_calls_take_the_commands_checks(flags):
    with pytest.raises(UserError, match=f"{next(iter(flags))} is .*Give a value of the type"):
        cpo.train(tiny=True, **flags)


def test_a_python_call_resolves_to_what_the_command_does():
    called = train.STAGE.settings(task="canny", lr=np.float32(0.5), steps=np.int64(3), beta=20, margin=None)
    assert called == settings("train", "--task canny --lr 0.5 --steps 3 --beta 20 --margin None")


def test_training_runs_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        trained = pool.submit(cpo.train, tiny=True, steps=1, batch_size=2, val_data="none", out="out").result()
    assert [row["step"] for row in trained.log] == [1]


@pytest.mark.parametrize(
    ("flags", "recipe"),
    [
        ("--task canny", "paper"),
        ("--task canny --controlnet plain --objective dpo", "paper"),
        ("--task canny --tiny", "paper"),
        ("--task canny --tiny --controlnet mine", "paper"),
        ("--task canny --data mine --recipe paper", "paper"),
        ("--task canny --controlnet mine", "measured"),
        ("--task canny --base-model mine", "measured"),
        ("--task canny --data mine", "measured"),
        ("--task canny --tiny --data scenes_2024", "measured"),
        ("--task canny --tiny --base-model miniature:photos", "measured"),
        ("--task canny --backbone sdxl", "measured"),
    ],
)
def test_the_papers_constants_serve_only_its_data_and_models(flags, recipe):
    s = settings("train", flags)
    if recipe == "paper":
        assert (s.beta in (100, 5000), s.lr < 1e-3, s.anchor, s.publish) == (True, True, 0, "last")
    else:
        assert (s.beta, s.margin, s.lr, s.anchor, s.publish) == ("auto", "auto", "auto", "auto", "best")


def test_a_model_that_the_papers_recipe_made_keeps_it():
    run("train", "--tiny --task canny --objective diffusion --steps 1 --batch-size 1 --val-data none", "first")
    assert settings("train", "--task canny --controlnet first/controlnet").lr == 3e-9


def test_data_is_not_the_miniatures_for_how_its_name_begins(monkeypatch):
    run("curate", f"--task canny --tiny --sampler-steps 1 --data {photographs('scenes_2024', range(3))}", "curated")
    shutil.rmtree("scenes_2024")
    s = settings("train", "--task canny --tiny --data curated")
    assert (s.recipe, s.val_data) == ("measured", "auto")
    shutil.copytree(FOLDER / "pairs/canny/cpo-0", "copied")
    assert settings("train", "--task canny --tiny --data copied").val_data == "scenes:validation"


def dry_run(flags, capsys):
    capsys.readouterr()
    stage_named("train").command([*flags.split(), "--dry-run"])
    return json.loads(capsys.readouterr().out)


def test_a_dry_run_names_what_is_yet_to_be_measured(capsys, monkeypatch):
    monkeypatch.setattr("cpo.runtime.signals.stop_on_signals", lambda: None)
    printed = dry_run("--task canny --data mine", capsys)
    assert [printed[key] for key in ("lr", "beta", "steps", "batch_size")] == [
        *("auto", "auto"),
        *("by the data's size, at most 10000", "by the data's size, at most 256"),
    ]
    assert dry_run("--task canny --data mine --steps 7", capsys)["steps"] == 7

    flags = f"--task canny --tiny --objective guided --data {photographs('mine', range(2))} --steps 1 --val-data none"
    measured = json.loads((run("train", flags) / "settings.json").read_text())["lr"]
    assert dry_run(f"{flags} --out out", capsys)["lr"] == measured > 0
