import json
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import CPU, data, finish, rows, run, settings

from cpo import images
from cpo.backbones import BACKBONES
from cpo.errors import UserError

SMALL = "--tiny --sampler-steps 3"


def picture(cell):
    return np.asarray(images.rgb(images.decode(cell)))


def generated(flags, samples):
    s = settings("curate", flags)
    source, backbone = data(s.data, s.task), BACKBONES["sd15"](s, CPU)
    ((_, examples),) = source.batches([range(source.count)])
    net = backbone.load_controlnet(s.controlnet)
    return s, source.task, examples, [backbone.generate(net, examples, k, s.cfg) for k in range(samples)]


def test_a_triplet_is_the_image_its_condition_and_what_was_detected(triplets):
    s, task, examples, (pictures,) = generated(f"{SMALL} --data scenes-12:train", 1)
    for row, example, found in zip(rows(triplets), examples, task.detect(pictures, s.detector), strict=True):
        assert row["prompt"] == example.prompt
        np.testing.assert_array_equal(picture(row["image"]), example.images[0])
        np.testing.assert_array_equal(picture(row["winner"]), example.conditions[0])
        np.testing.assert_array_equal(picture(row["loser"]), task.draw(found))


def test_datasets_opens_the_output(triplets):
    opened = datasets.load_dataset(str(triplets), split="train")
    assert (len(opened), opened[0]["winner"].size) == (12, (64, 64))
    assert set(opened.column_names) == {"id", "image", "prompt", "winner", "loser"}


def test_empty_and_equal_losers_are_counted(capsys, monkeypatch):
    def generate(_, net, examples, sample, cfg):
        return [examples[0].images[0], examples[1].images[0], 0 * examples[2].images[0], examples[0].images[0]]

    monkeypatch.setattr("cpo.backbones.base.Backbone.generate", generate)
    run("curate", f"{SMALL} --task canny --data scenes-4:train")
    printed = capsys.readouterr().out
    assert "empty losers: 1; equal losers: 2" in printed
    assert "train --task canny --tiny --objective cpo --data out" in printed.splitlines()[-1]


def test_dpo_keeps_the_best_and_the_worst():
    flags = f"{SMALL} --task canny --objective dpo --data scenes-4:train --candidates 3"
    s, task, examples, candidates = generated(flags, 3)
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
        patch.setattr("curate.curate", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run("curate", flags)
    with pytest.raises(UserError, match="unfinished"):
        data("out", "pose", ("triplets",))
    after = rows(run("curate", flags))
    assert after[:3] == before and [row["id"] for row in after] == list("012345678")
    assert json.loads(Path("out/summary.json").read_text())["counts"]["generations"] == 9
    with pytest.raises(UserError, match="limit was None and is now 2"):
        run("curate", f"{flags} --limit 2")


def test_reading_a_row_opens_one_shard(monkeypatch):
    run("curate", f"{SMALL} --data scenes-6:train --shard-size 2")
    opened, original = [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda path: opened.append(path.name) or original(path))
    assert data("out", "pose", ("triplets",)).parse(4).id == "4"
    assert opened == ["train-000002.parquet"]


def test_training_takes_only_whole_curation_by_default():
    out, flags = "runs/pose-tiny/curate-cpo", f"{SMALL} --data scenes-3:train"
    run("curate", f"{flags} --limit 2", out)
    assert settings("train", "--tiny").data == "miniature:pairs/pose/cpo-0"
    run("curate", flags, out)
    assert settings("train", "--tiny").data == out
