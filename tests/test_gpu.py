"""`make test-gpu`: what only a GPU can show. Nothing is downloaded.

CPO_TEST_DEVICE=cpu rehearses these tests on the CPU, with a small model in place of the full-size one.
"""

import gc
import os
import shutil

import diffusers
import numpy as np
import pytest
import torch
from helpers import ROOT, command, common, free_port, lines, settings
from PIL import Image
from test_backbones import gradient
from test_compile import check_compiled_against_eager
from test_train import backbone_flags

import cpo
import train
from benchmarks.random_stack import save_sd15
from cpo import batches, presets
from cpo.miniature import scenes
from cpo.models import Model

DEVICE = os.environ.get("CPO_TEST_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
MINIATURE = {"tiny": True, "task": "canny", "device": DEVICE}
SCHEDULE = (
    "--limit 8 --steps 6 --batch-size 4 --micro-batch-size 2 --recipe paper --lr 1e-4 --warmup 0 --beta 20 --margin 1 "
    "--val-data scenes:validation --val-limit 2 --val-every 3"
)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="there is no GPU")]


@pytest.fixture(autouse=True)
def empty_gpu():
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    """The flags for random weights of SD1.5's shapes, which take 5.5 GB of disk for a while."""
    folder = tmp_path_factory.mktemp("sd15")
    base, controlnet = save_sd15(folder) if ON_GPU else save_sd15(folder, narrow=True)
    models = {"base_model": base, "controlnet": controlnet, "resolution": 512 if ON_GPU else 64}
    yield models | {"task": "canny", "device": DEVICE, "precision": "float16", "sampler_steps": 4}
    shutil.rmtree(folder)


def column(log, key):
    return [row[key] for row in log]


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_the_three_stages_in_half_precision(precision):
    if ON_GPU and precision == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    flags = MINIATURE | {"precision": precision}
    curated = cpo.curate(**flags, data="scenes-32:train", out="curated")
    exact = cpo.curate(**MINIATURE, precision="float32", data="scenes-32:train", out="exact")
    assert curated.score == pytest.approx(exact.score, abs=5)

    trained = cpo.train(**flags, data=curated.folder, steps=20, batch_size=8, val_limit=8, out="trained")
    assert trained.log[0]["weight"] == pytest.approx(0.5, abs=0.02)
    assert sum(column(trained.log, "skipped")) < 10
    assert ("loss_scale" in trained.log[0]) == (precision == "float16")

    results = cpo.evaluate(**flags, controlnet=["start", trained.controlnet], data="scenes-32:train", out="scored")
    start, tuned = results["rows"]
    assert results["protocol"]["dtype"] == precision
    assert start["score"] == pytest.approx(curated.score, abs=5)
    assert tuned["score"] > start["score"]  # On the pictures that it was trained on.


@pytest.mark.parametrize(
    "task, objective", [("canny", "guided-reward"), ("ade20k", "guided-reward"), ("pose", "guided")]
)
def test_the_guides_recipe_gains_on_the_miniature(task, objective):
    flags = MINIATURE | {"task": task, "objective": objective, "data": "scenes-256:train"}
    start, *_, last = cpo.train(**flags, steps=30, out="trained").validation
    key = "mean_oks" if task == "pose" else "score"
    assert last[key] > start[key]


@pytest.mark.parametrize("backbone", ["sdxl", "dinov2", "flux"])
def test_the_other_backbones_in_their_own_precision_follow_float32(model, backbone):
    flags = f"{backbone_flags(model, backbone)} --device {DEVICE} --data miniature:pairs/canny/cpo-0 {SCHEDULE}"
    exact, usual = (
        train.main(settings("train", f"{flags} --precision {precision} --out {precision}")).log
        for precision in ("float32", "auto")
    )
    assert column(usual, "pretrain_loss") == pytest.approx(column(exact, "pretrain_loss"), rel=0.05)
    assert not all(column(usual, "skipped"))


def test_compiled_against_eager(model, monkeypatch):
    check_compiled_against_eager(monkeypatch, model("one_level"), 0.03, device=DEVICE, resolution=16)


def test_a_resumed_run_goes_on_as_an_unbroken_one():
    flags = MINIATURE | {"precision": "float16", "batch_size": 4, "ema": True, "val_limit": 4, "lr": 3e-5}
    unbroken = cpo.train(**flags, steps=6, out="unbroken").log
    cpo.train(**flags, steps=3, out="resumed")
    resumed = cpo.train(**flags, steps=6, out="resumed").log
    assert column(resumed, "loss_scale") == column(unbroken, "loss_scale")
    assert column(resumed, "loss") == pytest.approx(column(unbroken, "loss"), rel=0.02)


def test_two_processes_train_as_one():
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    flags = {"precision": "float32", "steps": 3, "batch_size": 4, "val_limit": 4, "lr": 3e-5}
    one = cpo.train(**MINIATURE, **flags, out="one").log
    words = [word for name, value in flags.items() for word in (f"--{name.replace('_', '-')}", value)]
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"]
    done = command(*torchrun, ROOT / "train.py", "--tiny", "--task=canny", f"--device={DEVICE}", "--out=two", *words)
    assert done.returncode == 0, done.stderr
    for key in ("loss", "grad_norm"):
        assert column(lines("two/log.jsonl"), key) == pytest.approx(column(one, key), rel=0.01)


def stock_pipeline(flags):
    net = diffusers.ControlNetModel.from_pretrained(flags["controlnet"], dtype=torch.float16)
    kind = diffusers.StableDiffusionControlNetPipeline
    return kind.from_pretrained(flags["base_model"], controlnet=net, dtype=torch.float16).to(DEVICE)


def test_a_full_size_batch_matches_the_stock_pipeline(full_size):
    loaded = cpo.load(**full_size, data="scenes:test")
    shown = loaded.examples(2)
    ours = np.stack(loaded.generate(shown))
    noise = loaded.backbone.starting_noise([(example.index, 0) for example in shown]).to(DEVICE, torch.float16)
    stock = stock_pipeline(full_size)
    stock.scheduler = diffusers.UniPCMultistepScheduler.from_config(stock.scheduler.config)
    prompts, conditions = [e.prompt for e in shown], [Image.fromarray(e.c) for e in shown]
    theirs = np.stack(stock(prompts, conditions, latents=noise, num_inference_steps=4).images)
    assert np.abs(theirs.astype(int) - ours).mean() < 0.1 * ours.std()


def test_a_full_size_step_matches_stock_calls(full_size):
    loaded = cpo.load(**full_size, data="scenes:test")
    backbone, shown = loaded.backbone, loaded.examples(1)
    net = backbone.load_controlnet(str(full_size["controlnet"]), trainable=True)
    batch = batches.collate(shown, backbone, batches.MicroBatch(1, range(1), 1))
    x_t = backbone.noisy(backbone.encode(batch.image, batch.vae_noise), *batch.draw, batch.text)
    conditions = (batch.condition, batch.condition.flip(-1))

    def loss_and_gradient(predictions, net):
        e_w, e_l = ((prediction.float() - x_t.target).square().mean() for prediction in predictions)
        return e_w.item(), gradient(4096 * (2 * e_w - e_l), net)  # Scaled, as float16 needs.

    def stock_prediction(condition):
        with torch.autocast(DEVICE, torch.float16):
            down, mid = stock_net(x_t.x_t, x_t.t, batch.text[0], condition, return_dict=False)
            residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": mid}
            return stock_unet(x_t.x_t, x_t.t, batch.text[0], **residuals).sample

    backbone.save_memory(net)  # So that this test, too, fits a small GPU.
    our_loss, ours = loss_and_gradient(Model(backbone, net)(*((x_t, c) for c in conditions)), net)
    del loaded, backbone, net
    ours = ours.cpu()
    gc.collect()
    stock_unet = stock_pipeline(full_size).unet.requires_grad_(False)
    stock_net = diffusers.ControlNetModel.from_pretrained(full_size["controlnet"]).to(DEVICE)
    stock_unet.enable_gradient_checkpointing()
    stock_net.enable_gradient_checkpointing()
    their_loss, theirs = loss_and_gradient(map(stock_prediction, conditions), stock_net)
    assert our_loss == pytest.approx(their_loss, rel=0.01)
    assert (ours - theirs.cpu()).norm() < 0.1 * theirs.norm()


def test_full_size_guided_reward_measures_its_rate_and_trains(full_size):
    flags = full_size | {"objective": "guided-reward", "data": "scenes-64:train", "val_data": "none"}
    trained = cpo.train(**flags, steps=8, batch_size=4, micro_batch_size=2, out="trained")
    shutil.rmtree(trained.folder)
    assert any(column(trained.log, "reward_loss")) and any(column(trained.log, "changed"))


def test_yolo_on_the_gpu_finds_what_it_finds_on_the_cpu(model):
    name, pictures = str(model("yolo") / "pose.pt"), [np.asarray(scenes.scene("test", 0)["image"].resize((512, 512)))]
    on_cpu, on_gpu = (presets.task(common("pose"), torch.device(device)) for device in ("cpu", DEVICE))
    assert next(on_gpu.model(name).model.parameters()).device.type == DEVICE  # Before its first use.
    (expected,), (found,) = (task.detect(pictures, name) for task in (on_cpu, on_gpu))
    assert len(found.keypoints) == pytest.approx(len(expected.keypoints), rel=0.1) != 0
    distances = np.abs(expected.keypoints[:, None, :, :2] - found.keypoints[None, :, :, :2]).mean((2, 3))
    assert np.median(distances.min(1)) < 1  # In pixels, to the nearest person found.


@pytest.mark.skipif(not ON_GPU, reason="compiling every block of SD1.5 takes the CPU too long")
def test_the_headlines_compiled_step_matches_eager(full_size, model):
    """Pose at two triplets a rank, with YOLO as the judge, over two epochs."""
    if torch.cuda.mem_get_info()[1] < 20 * 2**30:
        pytest.skip("two triplets need a GPU of 20 GiB")
    judge = str(model("yolo") / "pose.pt")
    flags = full_size | {"task": "pose", "judge": judge, "detector": judge, "recipe": "paper", "limit": 8}
    flags |= {"data": "miniature:pairs/pose/cpo-0", "val_data": "scenes:validation", "val_limit": 2, "hold_out": 0.0}
    torch._dynamo.reset()
    graphs, logs = torch._dynamo.utils.counters["stats"], {}
    for compile in ("off", "on"):
        gc.collect()
        before = graphs["unique_graphs"]
        trained = cpo.train(**flags, steps=8, batch_size=2, lr=1e-7, margin=100.0, compile=compile, out=compile)
        assert (graphs["unique_graphs"] > before) == (compile == "on")
        shutil.rmtree(trained.folder)
        logs[compile] = trained.log
    assert column(logs["on"], "pretrain_loss") == pytest.approx(column(logs["off"], "pretrain_loss"), rel=0.02)
    norms = [(on["grad_norm"], off["grad_norm"]) for on, off in zip(logs["on"], logs["off"], strict=True)]
    finite = [on / off for on, off in norms if on and off]
    assert finite and np.median(finite) == pytest.approx(1, abs=0.2)


@pytest.fixture
def small_gpu():
    """memory.capacity reads this limit, so the headroom is a small GPU's too."""
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction(min(1.0, 10.5 * 2**30 / torch.cuda.mem_get_info()[1]))
    yield
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_full_size_cpo_runs_in_ten_and_a_half_gib(full_size, small_gpu):
    triplets = cpo.curate(**full_size, data="scenes-16:train", out="curated").folder
    gc.collect()
    schedule = {
        "steps": 2,
        "batch_size": 16,
        "lr": 1e-7,
        "recipe": "paper",
        "val_data": "scenes:validation",
        "val_limit": 8,
    }
    trained = cpo.train(**full_size, **schedule, data=triplets, out="trained")
    shutil.rmtree(trained.folder)
    assert trained.log[0]["weight"] == pytest.approx(0.5, abs=0.1)
    assert column(trained.validation, "step") == [0, 2]
