"""Small steps share their frozen passes, and learn what they would have learned alone."""

import pytest
from helpers import lines, run, same_weights
from test_train import backbone_flags

import train
from cpo import objectives
from cpo.training import ahead, setup

SCHEDULE = (
    "--data miniature:pairs/canny/cpo-0 --limit 6 --batch-size 2 --steps 6 --recipe paper --lr 1e-4 --warmup 0 "
    "--beta 20 --margin 1 --anchor 1 --val-data none"
)
TINY = f"--tiny --task canny {SCHEDULE}"


@pytest.fixture
def sizes(monkeypatch, cores):
    """The number of examples in each pass that ran ahead."""
    cores(1)  # Or the steps would be halved.
    found = []

    def counted(models, batch, s):
        found.append(len(batch.image))
        return train.cpo_frozen(models, batch, s)

    monkeypatch.setitem(objectives.FROZEN_PASSES, train.OBJECTIVES["cpo"].terms, counted)
    return found


@pytest.mark.parametrize(
    "steps, count, expected",
    [((1, 9), 4, (1, 9)), ((1, 6), 4, (1, 9)), ((4, 6), 4, (1, 9)), ((5, 6), 4, (5, 9)), ((3, 8), 1, (3, 8))],
)
def test_groups_begin_at_the_same_steps_wherever_a_run_does(steps, count, expected):
    assert ahead.in_whole_groups(range(*steps), count) == range(*expected)


@pytest.mark.parametrize(
    "backbone, more", [("sd15", ""), ("sd15", "--regulariser shared"), ("sdxl", ""), ("dinov2", "")]
)
def test_the_steps_are_those_of_passes_that_do_not_run_ahead(model, monkeypatch, sizes, backbone, more):
    flags = f"{backbone_flags(model, backbone)} {SCHEDULE} {more}"
    grouped = lines(run("train", flags, "grouped") / "log.jsonl")
    monkeypatch.setattr(ahead, "MOST_STEPS", 1)
    alone = lines(run("train", flags, "alone") / "log.jsonl")
    assert sizes == [8, 8]
    assert [row["step"] for row in grouped] == [1, 2, 3, 4, 5, 6]
    for key in ("loss", "pretrain_loss", "d_theta", "weight", "grad_norm"):
        assert [row[key] for row in grouped] == pytest.approx([row[key] for row in alone], rel=1e-3, abs=1e-6)


def test_neither_a_restart_within_a_group_nor_the_cache_changes_a_bit(sizes):
    unbroken = run("train", f"{TINY} --steps 10", "unbroken")
    assert sizes == [8, 8, 8]
    run("train", f"{TINY} --steps 3 --cache-gib 0", "resumed")
    assert same_weights(run("train", f"{TINY} --steps 10", "resumed"), unbroken)


@pytest.mark.parametrize("more", ["--micro-batch-size 1", "--batch-size 32 --steps 1"])
def test_steps_in_parts_and_large_steps_run_their_own(sizes, more):
    run("train", f"{TINY} {more}")
    assert sizes == []


def test_nothing_runs_ahead_where_memory_is_short(monkeypatch, sizes):
    load = setup.load_models

    def saving(*arguments):
        models = load(*arguments)
        models.backbone.save_memory(models.policy.net)
        return models

    monkeypatch.setattr(setup, "load_models", saving)
    run("train", f"{TINY} --steps 2")
    assert sizes == []


def test_a_plug_in_that_builds_on_cpo_gets_passes_of_its_own_batch(plugins):
    def swapped(models, batch, s):
        before = train.cpo_passes(models, batch, s).d_ref
        batch.condition, batch.losing_condition = batch.losing_condition, batch.condition
        assert train.cpo_passes(models, batch, s).d_ref.tolist() == pytest.approx((-before).tolist(), abs=1e-6)
        return train.cpo(models, batch, s)

    train.OBJECTIVES["swapped"] = train.Objective(swapped)
    assert (run("train", f"{TINY} --objective swapped --steps 2") / "controlnet").exists()
