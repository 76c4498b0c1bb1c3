"""On the CPU a small step's halves run side by side, and learn what the whole step would have learned."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import lines, run, same_weights
from test_ahead import SCHEDULE, TINY
from test_train import backbone_flags

import train
from cpo.backbones import BACKBONES
from cpo.backbones.base import Backbone
from cpo.training.monitor import Monitor


@pytest.fixture(autouse=True)
def two_cores(cores):
    cores(2)


@pytest.fixture
def passes(monkeypatch):
    """For each micro-batch: its size, its cores, and whether the main thread ran it."""
    found, original = [], train.forward_and_backward

    def noted(models, state, s, batch):
        found.append((len(batch.image), torch.get_num_threads(), threading.current_thread() is threading.main_thread()))
        return original(models, state, s, batch)

    monkeypatch.setattr(train, "forward_and_backward", noted)
    return found


@pytest.mark.parametrize(
    "backbone, more", [("sd15", ""), ("sd15", "--regulariser shared"), ("sdxl", ""), ("dinov2", "")]
)
def test_the_steps_are_those_of_one_thread(model, passes, backbone, more):
    flags = f"{backbone_flags(model, backbone)} {SCHEDULE} {more}"
    halved = lines(run("train", flags, "halved") / "log.jsonl")
    torch.set_num_threads(1)
    whole = lines(run("train", flags, "whole") / "log.jsonl")
    assert passes == [(1, 1, False)] * 12 + [(2, 1, True)] * 6
    for key in ("step", "loss", "pretrain_loss", "d_theta", "weight", "grad_norm"):
        assert [row[key] for row in halved] == pytest.approx([row[key] for row in whole], rel=1e-3, abs=1e-6)


def test_no_bit_depends_on_which_half_ends_first_or_on_a_restart_or_the_cache(monkeypatch):
    flags, original, turn = f"{TINY} --limit 20 --batch-size 4", train.forward_and_backward, threading.Semaphore(0)

    def second_half_first(models, state, s, batch):
        if batch.positions.start == 0:
            assert turn.acquire(timeout=60)
        terms = original(models, state, s, batch)
        if batch.positions.start != 0:
            turn.release()
        return terms

    unbroken = run("train", f"{flags} --steps 14", "unbroken")
    monkeypatch.setattr(train, "forward_and_backward", second_half_first)
    run("train", f"{flags} --steps 3 --cache-gib 0", "resumed")
    assert same_weights(run("train", f"{flags} --steps 14 --cache-gib 0", "resumed"), unbroken)


def test_validation_and_the_caller_have_all_the_cores(monkeypatch):
    cores, after_step = [], Monitor.after_step

    def noted(*arguments):
        cores.append(torch.get_num_threads())
        after_step(*arguments)

    monkeypatch.setattr(Monitor, "after_step", noted)
    run("train", f"{TINY} --steps 2")
    with ThreadPoolExecutor(1) as pool:
        assert [*cores, torch.get_num_threads(), pool.submit(torch.get_num_threads).result()] == [2] * 4


def test_a_fault_in_one_half_reaches_the_caller_and_leaves_no_worker(monkeypatch):
    workers = set()

    def failing(models, state, s, batch):
        workers.add(threading.current_thread())
        return {"loss": torch.tensor(1 / batch.positions.start)}

    monkeypatch.setattr(train, "forward_and_backward", failing)
    with pytest.raises(ZeroDivisionError):
        run("train", TINY)
    assert workers and not any(worker.is_alive() for worker in workers)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize(
    "more, size",
    [
        ("--batch-size 3", 3),
        ("--batch-size 4 --micro-batch-size 2", 2),
        ("--objective guided", 2),
        ("--backbone plugged", 2),
        ("--precision float16", 2),
        ("--compile on", 2),
    ],
)
def test_other_steps_stay_whole_on_the_main_thread(plugins, monkeypatch, passes, more, size):
    BACKBONES["plugged"] = type("Plugged", (BACKBONES["sd15"],), {"__module__": "cpo_plugin_mine"})
    monkeypatch.setattr(Backbone, "compile", lambda *_: False)
    run("train", f"{TINY} --steps 1 {more}")
    assert set(passes) == {(size, 2, True)}
