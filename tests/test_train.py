import re
import shutil

import diffusers.training_utils
import numpy as np
import pytest
import torch
from helpers import (
    CPU,
    ROOT,
    command,
    data,
    finish,
    free_port,
    lines,
    photographs,
    rows,
    run,
    same_weights,
    settings,
    weights,
)
from huggingface_hub import ModelCard
from PIL import Image

import train
from cpo import batches, presets
from cpo.backbones import BACKBONES
from cpo.batches import MicroBatch
from cpo.data.dataset import Data
from cpo.errors import UserError
from cpo.miniature import FOLDER
from cpo.models import Model
from cpo.objectives import Objective
from cpo.runtime import hub, runs
from cpo.runtime.distributed import World
from cpo.training import planning
from cpo.training.state import TrainState, flatten

QUICK = "--tiny --val-data none"


def state_of(net, dtype=torch.float32, ema=False, **options):
    adamw = torch.optim.AdamW([flatten(net)], fused=True, **options)
    return TrainState(net, adamw, World(CPU), dtype, ema)


def backbone_flags(model, backbone):
    base = model(backbone if backbone in ("flux", "sdxl") else "sd")
    flags = f"--backbone {backbone} --base-model {base} --adapter {model('dinov2')} --resolution 32 --sampler-steps 2"
    return f"--task canny {flags} --controlnet {base / 'control'}"


@pytest.mark.parametrize("objective", train.OBJECTIVES)
@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_objective_learns_with_every_backbone(model, backbone, objective):
    source = f"miniature:pairs/canny/{objective}-0" if objective in ("cpo", "dpo") else "scenes:train"
    flags = f"--objective {objective} --data {source} --batch-size 2 --lr 3e-4 --warmup 0"
    flags += " --beta 20 --margin 0.1 --anchor 1 --reward-max-t 1000 --sampler-steps 1"
    s = settings("train", f"{backbone_flags(model, backbone)} {flags}")
    stack, opened = BACKBONES[backbone](s, CPU), Data(s, presets.task(s, CPU), "train")
    policy, reference = stack.load_controlnet(s.controlnet, trainable=True), stack.load_controlnet(s.controlnet)
    for net in (policy, reference):  # At random weights a condition fades out in its embedding, and d is only rounding.
        for name, weight in net.state_dict().items():
            if name.startswith("controlnet_cond_embedding") and name.endswith("weight"):
                weight *= 4
    frozen = torch.nn.ModuleList([reference, stack.denoiser, stack.vae])
    before = [{name: w.clone() for name, w in net.state_dict().items()} for net in (policy, frozen)]
    models = train.Models(stack, Model(stack, policy), Model(stack, reference), opened.task)
    state = state_of(policy, weight_decay=0)  # So that only a gradient moves a weight.
    batch = next(batches.stream(opened, stack, [MicroBatch(1, range(2), 2)]))
    log = [train.train_step(step, [batch], models, state, s) for step in range(1, 7)]

    assert log[-1]["loss"] < log[0]["loss"]
    if "d_theta" in log[0]:
        assert log[-1]["d_theta"] < log[0]["d_theta"] - 1e-5
        assert log[-1]["weight"] < log[0]["weight"] == pytest.approx(0.5, abs=1e-4)
    still = [name for name, w in policy.state_dict().items() if torch.equal(w, before[0][name])]
    assert still == ["dino.model.embeddings.mask_token"] * (backbone == "dinov2")
    assert all(torch.equal(w, before[1][name]) for name, w in frozen.state_dict().items())


@pytest.mark.parametrize("backbone", ["dinov2", "flux", "sdxl"])
def test_three_stages_with_other_backbones(model, backbone):
    flags = backbone_flags(model, backbone)
    assert len(rows(run("curate", f"{flags} --data scenes-2:train", "pairs"))) == 2
    options = "--steps 2 --batch-size 2 --lr 1e-3 --val-data none"
    run("train", f"{flags} {options} --objective diffusion --data scenes:train", "first")
    run("train", f"{flags} {options} --data pairs --controlnet first/controlnet")
    assert weights("out").keys() == weights("first").keys() and not same_weights("out", "first")
    measured = "--objective guided --data scenes:train --steps 2 --batch-size 2 --val-data none"
    validated = "--steps 1 --lr 1e-7 --val-data scenes-2:test --val-limit 2 --fid-model none"
    assert weights(run("train", f"{flags} {measured} {validated}", "validated"))
    guided = lines(run("train", f"{flags} {measured}", "guided") / "log.jsonl")
    assert guided[1]["changed"] > 0.5 and guided[0]["anchor_loss"] < 1e-10 < guided[1]["anchor_loss"]
    scoring = "--data scenes-2:test --samples 1 --clip-model none --fid-model none"
    out = run("evaluate", f"{flags} out/controlnet {scoring}", "scores")
    assert len({path.read_bytes() for path in out.glob("images/*/*.png")}) == 4


@pytest.mark.parametrize(
    ("objective", "source", "remedy"),
    [
        ("cpo", "miniature:pairs/canny/dpo-0", "curate.py --task canny --tiny --objective cpo"),
        ("cpo", "scenes:train", "curate.py --task canny --tiny --objective cpo"),
        ("dpo", "miniature:pairs/canny/cpo-0", "curate.py --task canny --tiny --objective dpo"),
        ("reward", "miniature:pairs/canny/cpo-0", "needs source images"),
        ("cpo", "miniature:pairs/pose/cpo-0", "curated for --task pose"),
    ],
)
def test_the_wrong_kind_of_data_is_refused(objective, source, remedy):
    with pytest.raises(UserError, match=remedy):
        run("train", f"{QUICK} --task canny --objective {objective} --data {source}")


def losses(out):
    return [row["loss"] for row in lines(f"{out}/log.jsonl")]


@pytest.mark.slow
def test_eight_processes_log_the_losses_of_one():
    flags = ["--task", "pose", "--tiny", "--device", "cpu", "--steps", 5, "--val-limit", 4, "--out", "eight"]
    launch = ["--nproc_per_node=8", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    done = command("-m", "torch.distributed.run", *launch, ROOT / "train.py", *flags)
    assert done.returncode == 0, done.stderr
    assert losses("eight") == pytest.approx(losses(run("train", f"{QUICK} --steps 5")), rel=1e-4)


@pytest.mark.slow
def test_two_nodes():
    from concurrent.futures import ThreadPoolExecutor

    launch = ["-m", "torch.distributed.run", "--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    flags = f"{QUICK} --steps 3 --batch-size 4"
    with ThreadPoolExecutor(2) as pool:
        words = [ROOT / "train.py", *flags.split(), "--device", "cpu", "--out", "nodes"]
        nodes = list(pool.map(lambda rank: command(*launch, f"--node_rank={rank}", *words), range(2)))
    assert [node.returncode for node in nodes] == [0, 0], nodes[0].stderr
    assert losses("nodes") == pytest.approx(losses(run("train", flags)), rel=1e-4)


@pytest.mark.parametrize("objective", ["reward", "guided-reward --lr 1e-4 --sampler-steps 2"])
def test_the_reward_is_averaged_over_all_processes_chosen_samples(objective):
    flags = f"{QUICK} --task canny --objective {objective} --steps 4 --batch-size 4"
    one, four = lines(run("train", flags) / "log.jsonl"), lines(finish("train", flags, "four", 4) / "log.jsonl")
    assert any(row["reward_loss"] for row in one)
    for key in ("reward_loss", "loss", "grad_norm"):
        assert [row[key] for row in four] == pytest.approx([row[key] for row in one], rel=1e-2)


def test_micro_batches_change_only_rounding():
    flags = f"{QUICK} --steps 3 --batch-size 6"
    assert losses(run("train", f"{flags} --micro-batch-size 4", "a")) == pytest.approx(
        losses(run("train", flags)), rel=1e-4
    )


def test_each_epoch_sees_every_example_once(triplets):
    opened = data(triplets, "pose")
    seen = [batches.example_at(opened, 0, position).index for position in range(24)]
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(12)) and seen[:12] != seen[12:]


def test_validation_changes_nothing():
    flags = "--tiny --steps 3 --batch-size 2"
    assert same_weights(
        run("train", f"{flags} --val-every 1 --val-limit 2", "a"), run("train", f"{flags} --val-data none")
    )
    assert [row["step"] for row in lines("a/validation.jsonl")] == [0, 1, 2, 3]


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_mixed_precision_follows_float32(precision):
    flags = f"{QUICK} --steps 2 --batch-size 2"
    half, full = (
        lines(run("train", f"{flags} --precision {precision}", "half") / "log.jsonl"),
        lines(run("train", flags) / "log.jsonl"),
    )
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in half] == pytest.approx([row[key] for row in full], rel=0.15)
    assert (
        half[0]["weight"] == pytest.approx(0.5, abs=0.01) and weights("half")["conv_in.weight"].dtype == torch.float32
    )


def test_the_released_codes_flags():
    flags = f"{QUICK} --steps 1 --batch-size 4 --margin 0.5"  # Both hinges are active, and the weight is 1/2.
    plain, mixed, unbounded = (
        lines(run("train", f"{flags} {extra}", f"out{i}") / "log.jsonl")[0]
        for i, extra in enumerate(["", "--reversed-hinge 0.1", "--margin None"])
    )
    d = plain["d_theta"]
    expected = [(0.5 + d) / 2, 0.9 * (0.5 + d) / 2 + 0.1 * (0.5 - d) / 2, d / 2]
    assert [row["cpo_loss"] for row in (plain, mixed, unbounded)] == pytest.approx(expected, rel=1e-3)


def test_a_step_matches_torchs_clipping_and_adamw_and_diffusers_average(plugins):
    ours, theirs = torch.nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last), torch.nn.Conv2d(3, 5, 3)
    theirs.load_state_dict(ours.state_dict())
    train.OBJECTIVES["cpo"] = Objective(lambda net, x, s: {"loss": net(x).square().mean((1, 2, 3))})
    state, s = state_of(ours, ema=True), settings("train", "--tiny --lr 0.01 --batch-size 2")
    adamw, ema = torch.optim.AdamW(theirs.parameters(), 0.01), diffusers.training_utils.EMAModel(theirs.parameters())
    for step, x in enumerate(10 * torch.randn(5, 2, 3, 4, 4), 1):
        assert train.train_step(step, x.chunk(2), ours, state, s)["grad_norm"] > 1
        theirs(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        adamw.step(), adamw.zero_grad(), ema.step(theirs.parameters())
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
    torch.testing.assert_close(list(state.result().values()), ema.shadow_params)


def test_the_loss_scale_is_logged_and_falls_on_overflow(plugins):
    net, s = torch.nn.Linear(2, 1), settings("train", "--tiny")
    train.OBJECTIVES["cpo"] = Objective(lambda net, factor, s: {"loss": factor * net(torch.ones(2))})
    state = state_of(net, torch.float16)
    logged = [train.train_step(1, [factor], net, state, s) for factor in (float("inf"), 1.0)]
    assert [(row["loss_scale"], row["skipped"]) for row in logged] == [(65536, True), (32768, False)]


@pytest.mark.slow
def test_a_short_fine_tune_improves_the_held_out_score():
    out = run("train", "--tiny --steps 40 --val-limit 64")
    before, after = (row["mean_oks"] for row in lines(out / "validation.jsonl"))
    assert 100 - after < 0.9 * (100 - before)
    assert hub.sha256("out/controlnet") == hub.sha256("out/checkpoint-40/controlnet")


def test_the_shared_regulariser_is_the_winners_error():
    """Both draws have one distribution, so the two regularisers agree in the mean."""
    flags = f"{QUICK} --steps 1 --batch-size 64"
    fresh, shared = (
        lines(run("train", f"{flags} --regulariser {name}", name) / "log.jsonl")[0] for name in ("fresh", "shared")
    )
    assert shared["cpo_loss"] == pytest.approx(fresh["cpo_loss"], rel=1e-4)
    assert shared["pretrain_loss"] == pytest.approx(fresh["pretrain_loss"], rel=0.4)
    plain = lines(run("train", f"{flags} --objective diffusion --data miniature:pairs/pose/cpo-0") / "log.jsonl")[0]
    assert shared["pretrain_loss"] == pytest.approx(plain["loss"], rel=1e-4) != fresh["pretrain_loss"]


def test_automatic_beta_and_margin_hold_on_any_number_of_processes_and_after_resuming():
    flags = f"{QUICK} --beta auto --margin auto --batch-size 4"
    one = runs.read_settings(run("train", f"{flags} --steps 1"))
    assert one["r"] == pytest.approx(0.008, rel=0.3)  # The root mean square that loss.py measures for these pairs.
    assert (one["beta"], one["margin"]) == (2 / one["r"], 3 * one["r"])
    assert lines("out/log.jsonl")[0]["alpha_r"] == pytest.approx(1)
    for other in (finish("train", f"{flags} --steps 1", "two", 2), run("train", f"{flags} --steps 2")):
        assert [runs.read_settings(other)[key] for key in ("beta", "margin")] == [one["beta"], one["margin"]]
    explicit = f"{QUICK} --beta {one['beta']} --margin {one['margin']} --batch-size 4 --steps 2"
    assert same_weights("out", run("train", explicit, "explicit"))


@pytest.mark.parametrize(
    ("flags", "is_automatic"),
    [
        ("--task canny", False),
        ("--task canny --tiny", False),
        ("--task canny --tiny --base-model miniature:photos", True),
        ("--task canny --backbone sdxl --controlnet mine", True),
    ],
)
def test_they_are_automatic_where_table_9_does_not_apply(flags, is_automatic):
    s = settings("train", flags)
    assert (s.beta == s.margin == "auto") == is_automatic


def test_a_small_data_set_gets_a_short_schedule():
    s = settings("train", "--task canny --objective diffusion")
    assert planning.fit_schedule(s, 270, 8, set()) == (1688, 16, 0)  # That is 100 epochs.
    s = settings("train", "--task canny --objective diffusion --steps 7")
    assert planning.fit_schedule(s, 1_000_000, 8, {"steps"}) == (7, 256, 0)

    flags = f"{QUICK} --task canny --objective diffusion --data {photographs('one', [0])}"
    assert len(lines(run("train", flags) / "log.jsonl")) == 7  # 100 passes over one picture, 16 a step.


def test_validation_shows_the_same_examples_and_notices_ruined_images():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with pytest.raises(UserError, match="clearly worse"):
        run("train", "--tiny --steps 6 --lr 0.03 --val-limit 8 --val-every 3")
    first, *_, last = lines("out/validation.jsonl")
    assert last["patch_fid"] > 3 * first["patch_fid"] and first["data"] == "scenes:validation"
    before, after = (np.asarray(Image.open(f"out/validation/step-{step:06}.png")) for step in (0, 6))
    real_condition_and_start = np.s_[:, : 7 * before.shape[1] // 10]
    assert np.array_equal(before[real_condition_and_start], after[real_condition_and_start]) and (before != after).any()
    board = EventAccumulator("out/tensorboard/validation").Reload()
    assert [image.step for image in board.Images("samples")] == [0, 3, 6]


def test_the_model_card(tmp_path):
    shutil.copytree(FOLDER / "controlnet-canny", "mine")
    photos = photographs(tmp_path / "holiday", range(20))
    flags = f"--task canny --tiny --objective diffusion --data {photos} --controlnet {tmp_path / 'mine'} --steps 2"
    out = run("train", f"{flags} --val-limit 2 --fid-budget 1", tmp_path / "out")
    card = (out / "controlnet/README.md").read_text()
    assert ModelCard(card).data.license == "apache-2.0" and str(tmp_path.parent) not in card
    scores = [f"{row['score']:.4g}" for row in lines(out / "validation.jsonl")]
    assert re.search(rf"F1 +\| {scores[0]} +\| {scores[1]}", card) and re.search(r"1\d images of holiday", card)
    assert re.search(r"lr +\| 3e-05", card) and hub.sha256("mine")[:16] in card
