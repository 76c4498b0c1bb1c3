"""Folders that release 0.1.0 wrote still open and continue. They lie in tests/format_1, and are never rewritten."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT, lines, results, rows, run

from cpo.errors import UserError
from cpo.miniature import FOLDER

SHARED = "--task canny --tiny --sampler-steps 2"
TRAINING = f"{SHARED} --base-model base --controlnet start/ --data curated --batch-size 2 --ema --val-limit 2"


@pytest.fixture(autouse=True)
def stored(in_scratch_folder):
    shutil.copytree(ROOT / "tests/format_1", ".", dirs_exist_ok=True)
    for part in ("vae", "text_encoder", "tokenizer", "scheduler"):  # Only the UNet is the fixture's own.
        shutil.copytree(FOLDER / "stable-diffusion" / part, f"base/{part}")


def test_curation_continues_with_nothing_held_out():
    before = rows("curated")
    after = rows(run("curate", f"{SHARED} --data photos --shard-size 4", "curated"))
    assert after[:6] == before and [row["id"] for row in after] == [f"{i:02}.jpg" for i in range(24)]


def test_training_continues_as_that_release_would_have():
    run("train", f"{TRAINING} --steps 4", "training")
    for ours, theirs in zip(lines("training/log.jsonl"), lines("unbroken_log.jsonl"), strict=True):
        keys = ("loss", "d_theta", "weight", "grad_norm")
        assert [ours[key] for key in keys] == pytest.approx([theirs[key] for key in keys], rel=1e-3, abs=1e-6)
    with pytest.raises(UserError, match="lr was"):
        run("train", f"{TRAINING} --steps 5 --lr 1", "training")


def test_it_continues_with_validation_too():
    run("train", f"{TRAINING} --steps 3 --val-data scenes:validation", "training")
    assert [row["step"] for row in lines("training/validation.jsonl")] == [0, 2, 3]
    assert Path("training/best/controlnet/config.json").exists()


def test_it_keeps_the_validation_data_that_it_had():
    run("train", f"{TRAINING} --steps 3", "training")
    last = lines("training/validation.jsonl")[-1]
    assert (last["step"], last["data"]) == (3, "scenes:validation")


def test_evaluation_continues_and_keeps_the_old_images():
    (before,) = results("evaluation")["rows"]
    old = {path: path.read_bytes() for path in Path("evaluation").glob("images/*/*.png")}
    (after,) = results(run("evaluate", f"{SHARED} --data photos --limit 3", "evaluation"))["rows"]
    assert [after["score"], after["fid"]] == pytest.approx([before["score"], before["fid"]], rel=1e-4)
    assert results(run("evaluate", f"{SHARED} --data photos --limit 5", "evaluation"))["rows"][0]["images"] == 5
    assert len(old) == 3 and all(path.read_bytes() == content for path, content in old.items())


def test_evaluation_never_scores_old_images_against_replaced_pictures(capsys):
    shutil.copy("photos/10.jpg", "photos/02.jpg")
    used, new = (results(run("evaluate", f"{SHARED} --data photos --limit 3", out)) for out in ("evaluation", "new"))
    assert used["rows"] == new["rows"] and capsys.readouterr().out.count("from an earlier release") == 1


def test_images_made_for_an_export_are_scored():
    Path("theirs").mkdir()
    for row in lines("export/prompts.jsonl"):
        shutil.copy(f"photos/{row['id']}", f"theirs/{row['outputs'][0]}")
    found = results(run("evaluate", f"{SHARED} --data photos --limit 3 --generated theirs --controlnet"))
    assert found["rows"][0]["score"] == 100 and found["protocol"]["unchecked_folders"] == ["theirs"]
