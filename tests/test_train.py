import diffusers.training_utils
import pytest
import torch
from helpers import CPU, ROOT, command, finish, free_port, lines, rows, run, same_weights, settings, weights

import train
from cpo import batches, hub
from cpo.backbones import BACKBONES
from cpo.data.examples import Data
from cpo.distributed import World
from cpo.errors import UserError
from cpo.optimizer import Optimizer

QUICK = "--tiny --val-data none"


def backbone_flags(model, backbone):
    base = model("flux" if backbone == "flux" else "sd")
    flags = f"--backbone {backbone} --base-model {base} --adapter {model('dinov2')} --resolution 32 --sampler-steps 2"
    return f"--task canny {flags} --controlnet {base / 'control'}"


@pytest.mark.parametrize("objective", train.OBJECTIVES)
@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_objective_learns_with_every_backbone(model, backbone, objective):
    source = f"miniature:pairs/canny/{objective}-0" if objective in ("cpo", "dpo") else "scenes:train"
    flags = f"--objective {objective} --data {source} --batch-size 2 --lr 3e-4 --warmup 0 --beta 20 --reward-max-t 1000"
    s = settings("train", f"{backbone_flags(model, backbone)} {flags}")
    stack, opened = BACKBONES[backbone](s, CPU), Data(s, CPU, "train", train.OBJECTIVES[objective].data)
    policy, reference = stack.load_controlnet(s.controlnet, trainable=True), stack.load_controlnet(s.controlnet)
    frozen = torch.nn.ModuleList([reference, stack.denoiser, stack.vae])
    before = [{name: w.clone() for name, w in net.state_dict().items()} for net in (policy, frozen)]
    models, optimizer = train.Models(stack, policy, reference, opened.task), Optimizer(policy, World(CPU), False, False)
    optimizer.adamw.param_groups[0]["weight_decay"] = 0  # So that only a gradient moves a weight.
    batch = next(batches.stream(opened, stack, [1], [range(2)], 2, 0.0))
    log = [train.train_step(step, [batch], models, optimizer, s) for step in range(1, 7)]

    assert log[-1]["loss"] < log[0]["loss"]
    if "d_theta" in log[0]:
        assert log[-1]["d_theta"] < log[0]["d_theta"] and log[-1]["weight"] < log[0]["weight"] == pytest.approx(
            0.5, abs=1e-4
        )
    still = [name for name, w in policy.state_dict().items() if torch.equal(w, before[0][name])]
    assert still == ["dino.model.embeddings.mask_token"] * (backbone == "dinov2")
    assert all(torch.equal(w, before[1][name]) for name, w in frozen.state_dict().items())


@pytest.mark.parametrize("backbone", ["dinov2", "flux"])
def test_three_stages_with_other_backbones(model, backbone):
    flags = backbone_flags(model, backbone)
    assert len(rows(run("curate", f"{flags} --data scenes-2:train", "pairs"))) == 2
    options = "--steps 2 --batch-size 2 --lr 1e-3 --val-data scenes-1:test"
    run("train", f"{flags} {options} --objective diffusion --data scenes:train", "first")
    run("train", f"{flags} {options} --data pairs --controlnet first/controlnet")
    assert weights("out").keys() == weights("first").keys() and not same_weights("out", "first")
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


def test_eight_processes_log_the_losses_of_one():
    flags = ["--task", "pose", "--tiny", "--device", "cpu", "--steps", 5, "--val-limit", 4, "--out", "eight"]
    launch = ["--nproc_per_node=8", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    done = command("-m", "torch.distributed.run", *launch, ROOT / "train.py", *flags)
    assert done.returncode == 0, done.stderr
    assert losses("eight") == pytest.approx(losses(run("train", f"{QUICK} --steps 5")), rel=1e-4)


def test_two_nodes():
    from concurrent.futures import ThreadPoolExecutor

    launch = ["-m", "torch.distributed.run", "--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    flags = f"{QUICK} --steps 3 --batch-size 4"
    with ThreadPoolExecutor(2) as pool:
        words = [ROOT / "train.py", *flags.split(), "--device", "cpu", "--out", "nodes"]
        nodes = list(pool.map(lambda rank: command(*launch, f"--node_rank={rank}", *words), range(2)))
    assert [node.returncode for node in nodes] == [0, 0], nodes[0].stderr
    assert losses("nodes") == pytest.approx(losses(run("train", flags)), rel=1e-4)


def test_the_reward_is_averaged_over_all_processes_chosen_samples():
    flags = f"{QUICK} --task canny --objective reward --steps 4 --batch-size 4"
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
    opened = Data(settings("train", f"--tiny --data {triplets}"), CPU, "train", ["triplets"])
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


def test_the_optimizer_matches_torch_and_diffusers_ema():
    ours, theirs = torch.nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last), torch.nn.Conv2d(3, 5, 3)
    theirs.load_state_dict(ours.state_dict())
    optimizer, adamw = Optimizer(ours, World(CPU), False, ema=True), torch.optim.AdamW(theirs.parameters(), 0.01)
    ema = diffusers.training_utils.EMAModel(theirs.parameters())
    for step, x in enumerate(10 * torch.randn(5, 2, 3, 4, 4), 1):
        optimizer.backward(value := ours(x).square().mean())
        optimizer.step(step, 0.01, value.detach())
        theirs(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        adamw.step(), adamw.zero_grad(), ema.step(theirs.parameters())
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
    torch.testing.assert_close(list(optimizer.result().values()), ema.shadow_params)


def test_a_short_fine_tune_improves_the_held_out_score():
    out = run("train", "--tiny --steps 40 --val-limit 64")
    before, after = (row["mean_oks"] for row in lines(out / "validation.jsonl"))
    assert 100 - after < 0.9 * (100 - before)
    assert hub.sha256("out/controlnet") == hub.sha256("out/checkpoint-40/controlnet")
