"""Kills, signals, full disks and divergence."""

import dataclasses
import functools
import itertools
import json
import os
import random
import re
import resource
import shutil
import signal
import sys
import threading
from pathlib import Path

import filelock
import pytest
import torch
from helpers import finish, lines, results, rows, run, same_weights, settings, spawn, wait

import train
from cpo import batches
from cpo.errors import UserError
from cpo.runtime import hub

TRAIN = "--tiny --limit 7 --steps 9 --batch-size 4 --save-every 2 --val-every 4 --val-limit 2 --sampler-steps 2 --ema"
CURATE = "--tiny --data scenes-14:train --shard-size 4 --batch-size 2 --sampler-steps 2"
EVALUATE = "--tiny --data scenes-7:test --samples 2 --batch-size 2 --sampler-steps 2"
QUICK = "--tiny --batch-size 2 --val-data none"


def signal_at_write(number, count, delay, rank="0"):
    """In a child: send the signal `delay` seconds after its count-th file is written, but not yet in place."""
    writes, fsync = itertools.count(1), os.fsync

    def counted(descriptor):
        if next(writes) == count:
            send = functools.partial(os.kill, os.getpid(), number)
            threading.Timer(delay, send).start() if delay else send()
        fsync(descriptor)

    if os.environ["RANK"] == rank:
        os.fsync = counted


def outcome(stage, out):
    if stage == "curate":
        return rows(out)
    if stage == "evaluate":
        return results(out)["rows"], {path.name: path.read_bytes() for path in Path(out).glob("images/*/[0-9]*.png")}
    log = [{key: value for key, value in row.items() if key != "samples_per_s"} for row in lines(f"{out}/log.jsonl")]
    weights = [hub.sha256(f"{out}/{folder}") for folder in ("controlnet", "best/controlnet")]
    return log, lines(f"{out}/validation.jsonl"), weights


@pytest.mark.parametrize(
    ("stage", "flags", "writes"), [("train", TRAIN, 40), ("curate", CURATE, 10), ("evaluate", EVALUATE, 18)]
)
@pytest.mark.slow
def test_kill_anywhere_and_run_again(stage, flags, writes):
    expected, rng, kills = outcome(stage, finish(stage, flags, "unbroken")), random.Random(0), 0
    for attempt in itertools.count():
        for _ in range(2):
            delay = rng.choice([0, rng.uniform(0, 0.1)])
            kill = functools.partial(signal_at_write, signal.SIGKILL, rng.randint(1, writes), delay)
            (code,) = wait(spawn(stage, f"{flags} --out out{attempt}", prepare=kill))
            assert code in (0, -signal.SIGKILL)
            kills += code != 0
        assert outcome(stage, finish(stage, flags, f"out{attempt}")) == expected
        if kills >= 8:
            break


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_process_saves_and_stops_all(number):
    flags = f"{QUICK} --steps 40 --save-every 30 --out out"
    stop = functools.partial(signal_after_step, number, 3)
    assert wait(spawn("train", flags, 2, stop)) == [128 + number] * 2
    assert [path.name for path in Path("out").glob("c*")] == ["checkpoint-3"] and len(lines("out/log.jsonl")) == 3


def signal_after_step(number, last):
    original = train.train_step

    def step(current, *rest):
        if current == last and os.environ["RANK"] == "1":
            os.kill(os.getpid(), number)
        return original(current, *rest)

    train.train_step = step


def test_when_one_process_dies_all_fail():
    codes = wait(
        spawn("train", f"{QUICK} --steps 9 --out out", 2, functools.partial(signal_after_step, signal.SIGKILL, 2))
    )
    assert codes == [1, -signal.SIGKILL] and not Path("out/controlnet").exists()


def test_stopped_curation_keeps_its_finished_batches():
    stop = functools.partial(signal_at_write, signal.SIGTERM, 5, 0)
    assert wait(spawn("curate", f"{CURATE} --out out", prepare=stop)) == [128 + signal.SIGTERM]
    assert [row["id"] for row in rows("out")] == list("012345") and not Path("out/summary.json").exists()


def test_resuming_on_more_processes_with_more_steps():
    expected = [row["loss"] for row in lines(run("train", f"{QUICK} --steps 6", "unbroken") / "log.jsonl")]
    run("train", f"{QUICK} --steps 3")
    found = lines(finish("train", f"{QUICK} --steps 6", "out", 2) / "log.jsonl")
    assert [row["loss"] for row in found] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("most_steps", "expected"), [(1, [10, 11]), (4, [*range(8, 16)])])  # 4: steps 5 to 8.
def test_resuming_decodes_nothing_that_it_skips(monkeypatch, most_steps, expected):
    monkeypatch.setattr("cpo.training.ahead.MOST_STEPS", most_steps)
    run("train", f"{QUICK} --steps 5")
    positions, original = [], batches.example_at
    monkeypatch.setattr(batches, "example_at", lambda *args: positions.append(args[2]) or original(*args))
    run("train", f"{QUICK} --steps 6")
    assert sorted(positions) == expected


def limit_files_to(size):
    """In a child, whose messages go to a file."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    sys.stderr = open("messages", "a", buffering=1)  # noqa: SIM115


@pytest.mark.parametrize(("file", "ranks"), [("controlnet/diffusion_pytorch_model.safetensors", 1), ("state.pt", 2)])
def test_a_full_disk_leaves_the_last_checkpoint(file, ranks):
    """The system cuts the file short. Two ranks save in the background."""
    flags = f"{QUICK} --save-every 1 --keep 1"
    run("train", f"{flags} --steps 1")
    limit = functools.partial(limit_files_to, Path("out/checkpoint-1", file).stat().st_size - 1000)
    assert wait(spawn("train", f"{flags} --steps 3 --out out", ranks, limit)) == [1] * ranks
    assert len(re.findall("File too large.*same command", Path("messages").read_text())) == 1
    assert [path.name for path in Path("out").glob("*checkpoint*")] == ["checkpoint-1"]
    assert same_weights(run("train", f"{flags} --steps 3"), run("train", f"{flags} --steps 3", "unbroken"))
    assert [path.name for path in Path("out").glob("*checkpoint*")] == ["checkpoint-3"]


def poison(steps, rank="0"):
    """Make the loss NaN at these steps, on one process."""
    calls = itertools.count(1)

    def terms(*args):
        values = train.cpo(*args)
        bad = torch.is_grad_enabled() and next(calls) in steps and os.environ.get("RANK", "0") == rank
        return values | {"loss": values["loss"] + (torch.nan if bad else 0)}

    train.OBJECTIVES["cpo"] = dataclasses.replace(train.OBJECTIVES["cpo"], terms=terms)


def test_a_non_finite_loss_on_one_process_skips_the_step_on_all():
    flags = f"{QUICK} --steps 3 --save-every 1 --out out"
    assert wait(spawn("train", flags, 2, functools.partial(poison, [2], "1"))) == [0, 0]
    log = lines("out/log.jsonl")
    assert [(row["skipped"], row["loss"] is None, row["changed"] > 0) for row in log] == [
        (0, 0, 1),
        (1, 1, 0),
        (0, 0, 1),
    ]


def test_repeated_non_finite_losses_stop_the_run(monkeypatch, tmp_path):
    monkeypatch.setitem(train.OBJECTIVES, "cpo", train.OBJECTIVES["cpo"])
    poison(range(3, 99))
    with pytest.raises(UserError, match="not finite for 20 steps"):
        run("train", f"{QUICK} --steps 50 --save-every 2 --keep 1")
    poison([])  # So that both runs round alike.
    assert same_weights(tmp_path / "out/checkpoint-2", run("train", f"{QUICK} --steps 2", tmp_path / "healthy"))


def test_a_run_that_moves_no_weight_stops():
    with pytest.raises(UserError, match="No weight moved in 20 steps"):
        run("train", f"{QUICK} --steps 50 --lr 1e-30")


def test_other_settings_are_refused_by_name():
    with pytest.raises(UserError, match="does not exist"):
        run("train", f"{QUICK} --steps 2 --data ./mistyped")
    run("train", f"{QUICK} --steps 2 --lr 1e-4")  # A run that never started does not hold the folder.
    before = Path("out/log.jsonl").read_text(), Path("out/settings.json").read_text()
    for flags, message in (
        ("--steps 2 --lr 2e-4", "lr was 0.0001 and is now 0.0002"),
        ("--steps 1 --lr 1e-4", "steps was 2"),
    ):
        with pytest.raises(UserError, match=message):
            run("train", f"{QUICK} {flags}")
    with pytest.raises(UserError, match="belongs to train.py"):
        run("evaluate", "--tiny")
    assert (Path("out/log.jsonl").read_text(), Path("out/settings.json").read_text()) == before


def test_a_changed_reference_is_refused():
    flags = f"{QUICK} --controlnet first/controlnet"
    run("train", f"{QUICK} --steps 1", "first"), run("train", f"{flags} --steps 1")
    run("train", f"{QUICK} --steps 2", "first")
    with pytest.raises(UserError, match="controlnet_sha256 was"):
        run("train", f"{flags} --steps 2")


def test_a_folder_in_use_or_with_foreign_files_is_refused():
    Path("out").mkdir()
    with filelock.FileLock("out/.lock"), pytest.raises(UserError, match="Another run is writing"):
        run("train", QUICK)
    Path("out/controlnet").mkdir()
    with pytest.raises(UserError, match="not this stage's"):
        run("train", QUICK)


@pytest.mark.parametrize("stage", ["curate", "train", "evaluate", "loss"])
def test_a_stage_writes_only_into_an_empty_folder_or_its_own(stage):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(UserError, match="notes.txt.*Choose an empty folder"):
        run(stage, "--tiny")
    assert [path.name for path in Path("out").iterdir()] == ["notes.txt"]


def test_nor_does_an_export():
    Path("mine/conditions").mkdir(parents=True)
    with pytest.raises(UserError, match="Choose an empty folder"):
        run("evaluate", "--tiny --export mine")


def test_a_bad_run_never_replaces_a_good_result():
    flags = "--tiny --batch-size 4 --val-limit 8 --sampler-steps 4 --lr 0.03 --warmup 100000"
    run("train", f"{flags} --steps 2")
    good = hub.sha256("out/controlnet")
    saved = json.loads(Path("out/settings.json").read_text())
    Path("out/settings.json").write_text(json.dumps(saved | {"warmup": 0}))  # As if the warm-up had ended.
    assert wait(spawn("train", f"{flags} --warmup 0 --steps 8 --keep 1 --out out")) == [1]
    assert hub.sha256("out/controlnet") == good and [path.name for path in Path("out").glob("check*")] == [
        "checkpoint-8"
    ]
    scores = [row["mean_oks"] for row in lines("out/validation.jsonl")]
    shutil.copytree("out/best/controlnet", "copy", ignore=shutil.ignore_patterns("seen.npz"))  # To score it again.
    scoring = "--tiny --data scenes-8:validation --sampler-steps 4 --controlnet copy"
    (best,) = results(run("evaluate", scoring, "scores"))["rows"]
    assert scores[-1] < 50 and best["mean_oks"] == pytest.approx(max(scores), abs=1e-3)


def test_flags_without_effect_are_named_and_never_block_resuming(capsys):
    run("train", "--tiny --objective dpo --steps 1 --batch-size 2 --val-limit 2")
    assert "no effect" not in capsys.readouterr().err
    run("train", "--tiny --objective dpo --steps 2 --batch-size 2 --val-data none --margin 3 --adapter x --cfg 9")
    assert "no effect with these settings: --adapter, --cfg, --margin" in capsys.readouterr().err
    assert len(lines("out/log.jsonl")) == 2
    settings("curate", "--tiny --judge x --candidates 5"), settings("loss", "--data x --sampler-steps 2")
    assert re.search("--candidates, --judge\n.*--data, --sampler-steps\n", capsys.readouterr().err)


def test_a_batch_that_the_processes_cannot_share():
    assert wait(spawn("train", "--tiny --batch-size 3 --out out", 2)) == [1, 1]
    assert not Path("out/settings.json").exists()


def test_full_size_needs_a_gpu_or_a_flag(monkeypatch):
    (
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False),
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0),
    )
    with pytest.raises(UserError, match="No GPU.*--tiny.*--device cpu"):
        train.main(settings("train", "--task pose"))


def test_out_of_memory_names_the_flag(monkeypatch):
    def exhausted(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit, match="--micro-batch-size"):
        dataclasses.replace(train.STAGE, main=exhausted).command(["--tiny"])


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_checkpoint_cannot_run_code():
    run("train", f"{QUICK} --steps 1")
    torch.save(Payload(), "out/checkpoint-1/state.pt")
    with pytest.raises(UserError, match="tensors"):
        run("train", f"{QUICK} --steps 2")
    assert not Path("ran").exists()
