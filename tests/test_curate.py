import json
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import data, finish, rows, run, settings

import cpo
from cpo import images, plots
from cpo.errors import UserError

SMALL = "--tiny --sampler-steps 3"


def picture(cell):
    return np.asarray(images.rgb(images.decode(cell)))


def generated(task, count, samples):
    model = cpo.load(task=task, tiny=True, sampler_steps=3, data=f"scenes-{count}:train")
    examples = model.examples(count)
    return model.s, model.task, examples, [model.generate(examples, sample) for sample in range(samples)]


def test_a_triplet_is_the_image_its_condition_and_what_was_detected(triplets):
    s, task, examples, (pictures,) = generated("pose", 12, 1)
    for row, example, found in zip(rows(triplets), examples, task.detect(pictures, s.detector), strict=True):
        assert row["prompt"] == example.prompt
        np.testing.assert_array_equal(picture(row["image"]), example.image)
        np.testing.assert_array_equal(picture(row["winner"]), example.condition)
        np.testing.assert_array_equal(picture(row["loser"]), task.draw(found))


def test_datasets_opens_the_output(triplets):
    opened = datasets.load_dataset(str(triplets), split="train")
    assert (len(opened), opened[0]["winner"].size) == (12, (64, 64))
    assert set(opened.column_names) == {"id", "image", "prompt", "winner", "loser"}


def test_empty_and_equal_losers_are_counted(capsys, monkeypatch):
    def generate(_, examples, sample, cfg):
        return [examples[0].image, examples[1].image, 0 * examples[2].image, examples[0].image]

    monkeypatch.setattr("cpo.models.Model.generate", generate)
    run("curate", f"{SMALL} --task canny --data scenes-4:train")
    printed = capsys.readouterr().out
    assert "empty losers: 1; equal losers: 2" in printed
    assert "train.py --task canny --tiny --objective cpo --data out" in printed.splitlines()[-1]


def test_dpo_keeps_the_best_and_the_worst():
    flags = f"{SMALL} --task canny --objective dpo --data scenes-4:train --candidates 3"
    s, task, examples, candidates = generated("canny", 4, 3)
    for i, (row, example) in enumerate(zip(rows(run("curate", flags)), examples, strict=True)):
        found = task.detect([pictures[i] for pictures in candidates], s.detector)
        f1 = [
            200 * ((example.label > 0) & (edges > 0)).sum() / ((example.label > 0).sum() + (edges > 0).sum())
            for edges in found
        ]
        assert (row["winner_score"], row["loser_score"]) == pytest.approx((max(f1), min(f1)))
        np.testing.assert_array_equal(picture(row["winner_image"]), candidates[np.argmax(f1)][i])
        np.testing.assert_array_equal(picture(row["loser_image"]), candidates[np.argmin(f1)][i])
    assert json.loads(Path("out/summary.json").read_text())["counts"]["generations"] == 12


def test_dpo_prefers_the_lower_depth_error(model):
    flags = f"--task depth --base-model {model('sd')} --controlnet {model('sd') / 'control'} --detector {model('dpt')}"
    flags += (
        " --objective dpo --quality-model none --data scenes-2:train --candidates 2 --resolution 64 --sampler-steps 1"
    )
    assert [row["winner_score"] < row["loser_score"] for row in rows(run("curate", flags))] == [True, True]


def test_dpos_quality_filter(model):
    flags = f"{SMALL} --objective dpo --data scenes-8:train --candidates 2 --quality-model {model('image_reward')}"
    gaps = {
        r["id"]: r["winner_quality"] - r["loser_quality"]
        for r in rows(run("curate", f"{flags} --quality-gap -99", "all"))
    }
    threshold = np.median(list(gaps.values()))
    kept = [row["id"] for row in rows(run("curate", f"{flags} --quality-gap={threshold}"))]
    assert kept == [name for name, gap in gaps.items() if gap >= threshold] and len(kept) == 4


def test_processes_share_the_work():
    flags = f"{SMALL} --data scenes-7:train --shard-size 2"
    assert rows(finish("curate", flags, "three", 3)) == rows(finish("curate", flags, "one"))
    assert [row["id"] for row in rows("three")] == list("0123456")


def test_raising_the_limit_continues(monkeypatch):
    flags = f"{SMALL} --data scenes-9:train --shard-size 4"
    before = rows(run("curate", f"{flags} --limit 3"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("curate.fill_shards", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run("curate", flags)
    with pytest.raises(UserError, match="unfinished"):
        data("out", "pose")
    after = rows(run("curate", flags))
    assert after[:3] == before and [row["id"] for row in after] == list("012345678")
    assert json.loads(Path("out/summary.json").read_text())["counts"]["generations"] == 9
    with pytest.raises(UserError, match="limit was None and is now 2"):
        run("curate", f"{flags} --limit 2")


def test_reading_a_row_opens_one_shard(monkeypatch):
    run("curate", f"{SMALL} --data scenes-6:train --shard-size 2")
    opened, original = [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda path, **more: opened.append(path.name) or original(path, **more))
    assert data("out", "pose").parse(4).id == "4"
    assert opened == ["train-000002.parquet"]


def test_training_takes_only_whole_curation_by_default():
    out, flags = "runs/pose-tiny/curate-cpo", f"{SMALL} --data scenes-3:train"
    run("curate", f"{flags} --limit 2", out)
    assert settings("train", "--tiny").data == "miniature:pairs/pose/cpo-0"
    run("curate", flags, out)
    assert settings("train", "--tiny").data == out


def test_curation_reports_the_starting_models_score_and_previews_its_images(monkeypatch):
    shown = []
    grid = plots.grid
    monkeypatch.setattr(plots, "grid", lambda rows, *rest: shown.append(rows) or grid(rows, *rest))
    flags = {"task": "canny", "tiny": True, "sampler_steps": 3, "data": "scenes-4:train"}
    curated = cpo.curate(**flags, out="out")
    *_, (pictures,) = generated("canny", 4, 1)
    np.testing.assert_array_equal([row[2] for row in shown[0]], pictures)
    assert curated.score == pytest.approx(cpo.evaluate(**flags, out="scores")["rows"][0]["score"], abs=1e-4)
