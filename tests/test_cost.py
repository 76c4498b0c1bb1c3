"""What opening and reading data costs follows the job. Work is counted, never timed."""

import cProfile
import os
import pstats
import weakref
from contextlib import suppress
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest
from helpers import data, run
from test_layouts import photo, prompts, put, put_parquet

from cpo import images
from cpo.data import contents
from cpo.data.formats import arrow, files, parquet, row_groups


def calls_to_open():
    with cProfile.Profile() as profile:
        data("in").describe()
    return pstats.Stats(profile).total_calls


def put_subfolder(number):
    put(f"{number}/{number}.png", ""), put(f"{number}/canny/{number}.png", "")
    put(f"{number}/metadata.csv", f"file_name,text\n{number}.png,a\n")


@pytest.mark.parametrize("put_part", [put_subfolder, lambda number: put_parquet(f"{number}.parquet", "a")])
def test_ten_times_the_parts_take_ten_times_the_work(put_part):
    for number in range(20):
        put_part(number)
    data("in")  # The first time also imports libraries.
    few = calls_to_open()
    for number in range(20, 200):
        put_part(number)
    assert data("in").count == 200 and calls_to_open() < 11 * few


def test_the_fingerprint_reads_few_row_groups_and_each_once(monkeypatch):
    put_parquet("all.parquet", "a" * 400, row_group_size=10)
    opened, groups_read, read = data("in"), [], pq.ParquetFile.read_row_group

    def counted(file, number, **options):
        groups_read.append(number)
        return read(file, number, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", counted)
    monkeypatch.setattr(row_groups, "KEPT_BYTES", 15 * len(images.png(photo())))  # Room for one group.
    monkeypatch.setattr(contents, "MOST_ROWS", 10)
    contents.digest(opened, 400)
    assert groups_read == [0, 5, 10, 15, 20, 25, 30, 35]


def test_progress_is_shown_only_when_opening_is_slow(monkeypatch, capsys):
    put_parquet("all.parquet", "ab")
    monkeypatch.setattr(files, "PATIENCE", 3600)
    contents.digest(data("in"), 2)
    assert not capsys.readouterr().err
    monkeypatch.setattr(files, "PATIENCE", 0)
    contents.digest(data("in"), 2)
    shown = capsys.readouterr().err
    assert "listing folders" in shown and "opening files" in shown and "fingerprinting the data" in shown


@pytest.mark.parametrize(
    ("stage", "flags"), [("evaluate", ""), ("train", "--objective diffusion --steps 1 --lr 1e-4 --val-data none")]
)
def test_decoded_originals_are_not_kept(stage, flags, monkeypatch):
    for index in range(12):
        put(f"{index}.png", photo(index).resize((100, 80)))
    alive, most, decode = weakref.WeakValueDictionary(), [], images.decode

    def watched(*arguments):
        picture = decode(*arguments)
        alive[id(picture)] = picture
        most.append(len(alive))
        return picture

    monkeypatch.setattr(images, "decode", watched)
    run(stage, f"--tiny --task canny --sampler-steps 1 --data in --batch-size 12 {flags}")
    assert max(most) <= 4  # One for each reading thread.


def test_fid_takes_large_originals_one_at_a_time_and_is_the_same(monkeypatch):
    import evaluate
    from cpo.metrics.quality import Quality

    for index in range(3):
        put(f"{index}.png", photo(index).resize((100, 80)))
    batches, measure = [], Quality.measure

    def watched(quality, pictures, *prompts):
        batches.extend([len(pictures)] if pictures[0].shape == (80, 100, 3) else [])
        return measure(quality, pictures, *prompts)

    monkeypatch.setattr(Quality, "measure", watched)
    flags = {"tiny": True, "task": "canny", "sampler_steps": 1, "data": "in", "out": "out", "device": "cpu"}
    at_once = evaluate.STAGE(**flags)["rows"][0]["fid"]
    monkeypatch.setattr(evaluate, "ORIGINAL_PIXELS", 10_000)
    assert evaluate.STAGE(**flags)["rows"][0]["fid"] == pytest.approx(at_once, rel=1e-4)
    assert batches == [3, 1, 1, 1]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux's list of open files")
def test_no_open_file_is_renamed_or_replaced(monkeypatch):
    """Windows refuses both."""
    renamed, replace = [], Path.replace

    def strict_replace(path, target):
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                assert Path(os.readlink(f"/proc/self/fd/{descriptor}")) not in (path.resolve(), target.resolve())
        renamed.append(target.suffix)
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", strict_replace)
    monkeypatch.setattr(parquet, "LARGEST_GROUP", 1)
    put_parquet("all.parquet", "abc")
    assert prompts() == "abc"
    stream = {"train": datasets.Dataset.from_dict({"text": list("abc")}).to_iterable_dataset()}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: stream)
    (cached,) = arrow.fetch_first_rows("owner/name", "train", 2)
    assert parquet.mapped(Path(cached))["text"].to_pylist() == ["a", "b"]
    for limit in (1, 2):  # The second run extends the first one's shard.
        run("curate", f"--tiny --task canny --sampler-steps 1 --data in --limit {limit}")
    assert renamed.count(".arrow") == renamed.count(".parquet") == 2
