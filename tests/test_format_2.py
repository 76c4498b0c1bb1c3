"""Folders of format 2 still open and continue. They lie in tests/format_2, and are never rewritten.

They share the photographs and the small models of tests/format_1. unbroken/ holds what their release gives when each
command is run to its end at once. Previews and TensorBoard's files are left out.
"""

import csv
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, data, follow, lines, results, rows, run

from cpo.errors import UserError
from cpo.miniature import FOLDER

SHARED = "--task canny --tiny --sampler-steps 2"
MODELS = f"{SHARED} --base-model base --controlnet start/"
TRAINING = f"{MODELS} --batch-size 2 --val-every 2 --warmup 0"
SCORING = f"{MODELS} training/controlnet --data photos:held-out-0.25"
DATA = {"training": "--data curated", "plain": "--data photos --hold-out 0.25 --objective diffusion"}
HELD_OUT = [f"{number:02}.jpg" for number in (2, 5, 8, 12, 19, 23)]
KEPT = [f"{number:02}.jpg" for number in range(24) if f"{number:02}.jpg" not in HELD_OUT]


@pytest.fixture(autouse=True)
def stored(in_scratch_folder):
    shutil.copytree(ROOT / "tests/format_2", ".", dirs_exist_ok=True)
    for name in ("photos", "base", "start"):
        shutil.copytree(ROOT / "tests/format_1" / name, name)
    for part in ("vae", "text_encoder", "tokenizer", "scheduler"):
        shutil.copytree(FOLDER / "stable-diffusion" / part, f"base/{part}")


def column(path, name):
    return [row[name] for row in lines(path)]


def assert_scores_are_the_unbroken_ones(folder):
    with open("unbroken/results.csv", newline="") as file:
        expected = list(csv.DictReader(file))
    for ours, theirs in zip(results(folder)["rows"], expected, strict=True):
        assert ours["images"] == len(HELD_OUT)
        assert [ours["score"], ours["fid"]] == pytest.approx([float(theirs["score"]), float(theirs["fid"])], rel=2e-3)


def test_curation_continues_with_the_rows_that_it_held_out():
    before = rows("curated")
    after = rows(run("curate", f"{SHARED} --data photos --shard-size 4", "curated"))
    assert after[:6] == before
    assert [row["id"] for row in after] == KEPT
    carried = data("curated:held-out")
    assert [carried.parse(index).id for index in range(carried.count)] == HELD_OUT


def test_the_same_curation_command_makes_the_data_movable(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("cpo.models.Model.generate", lambda *_, **__: pytest.fail("generated again"))
        run("curate", f"{SHARED} --data photos --shard-size 4 --limit 6", "curated")
    assert "photos" not in Path("curated/settings.json").read_text()
    shutil.rmtree("photos")
    run("train", f"{TRAINING} --data curated --steps 4", "training")
    expected = column("unbroken/training-validation.jsonl", "score")
    assert column("training/validation.jsonl", "score") == pytest.approx(expected, rel=2e-3)


def test_a_run_is_continued_only_on_the_data_that_it_names():
    shutil.copytree("photos", "other")  # Its release's fingerprint is not checked, so the name has to do.
    with pytest.raises(UserError, match="holds a run on --data photos"):
        run("curate", f"{SHARED} --data other --shard-size 4", "curated")
    assert len(rows(run("curate", f"{SHARED} --data ./photos/ --shard-size 4 --limit 7", "curated"))) == 7


@pytest.mark.parametrize(
    "start", ["start/ --data curated --beta 100 --margin 0.1", f"plain/controlnet {DATA['plain']}"]
)
def test_a_new_run_keeps_the_split_of_its_data_or_its_start(start, capsys):
    run("train", f"{SHARED} --base-model base --controlnet {start} --steps 1 --batch-size 2 --val-limit 3 --lr 1e-4")
    assert column("out/validation.jsonl", "prompts")[0] == 3
    scoring = f"{capsys.readouterr().out.splitlines()[-1]} --cfg 2 --control-scale 1 --control-side both"
    protocol = follow(f"{scoring} --fid-model none")["protocol"]
    assert (protocol["data"], protocol["prompts"], protocol["left_out_as_seen"]) == ("photos:held-out-0.25", 3, 3)


@pytest.mark.parametrize("name", DATA)
def test_training_continues_as_that_release_would_have(name):
    run("train", f"{TRAINING} {DATA[name]} --steps 4", name)
    for key in ("loss", "grad_norm", "lr"):
        assert column(f"{name}/log.jsonl", key) == pytest.approx(column(f"unbroken/{name}-log.jsonl", key), rel=2e-3)
    for key in ("step", "prompts", "score", "patch_fid"):
        expected = column(f"unbroken/{name}-validation.jsonl", key)
        assert column(f"{name}/validation.jsonl", key) == pytest.approx(expected, rel=2e-3)
    assert not Path(name, "controlnet/seen.npz").exists()
    with pytest.raises(UserError, match="lr was"):
        run("train", f"{TRAINING} {DATA[name]} --steps 5 --lr 1", name)


def test_evaluation_continues():
    before = results("evaluation")["rows"]
    after = results(run("evaluate", f"{SCORING} --limit 2", "evaluation"))["rows"]
    assert [row["score"] for row in after] == pytest.approx([row["score"] for row in before], rel=1e-4)
    assert_scores_are_the_unbroken_ones(run("evaluate", SCORING, "evaluation"))


def test_its_models_are_scored_in_a_new_folder_on_the_rows_that_they_held_out():
    assert_scores_are_the_unbroken_ones(run("evaluate", SCORING))


def test_the_lists_in_its_controlnet_folders_still_leave_pictures_out():
    assert Path("plain/controlnet/seen.npz").exists()
    protocol = results(run("evaluate", f"{MODELS} plain/controlnet --data photos"))["protocol"]
    assert (protocol["prompts"], protocol["left_out_as_seen"]) == (len(HELD_OUT), len(KEPT))
