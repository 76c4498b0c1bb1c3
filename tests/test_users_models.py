"""A user's model runs as its makers meant, or is refused in one line that names the file and the true cause."""

import argparse
import hashlib
import json
import os
import shutil
from pathlib import Path

import diffusers
import huggingface_hub
import numpy as np
import pytest
import torch
from helpers import run
from safetensors.torch import load_file, save_file
from stacks import wake
from test_backbones import load
from test_model_files import configs_only, original_checkpoint, original_unet, picture, save

import cpo
from cpo.errors import UserError
from cpo.miniature import FOLDER
from cpo.runtime import hub
from cpo.training import model_card

BASE, CONTROL = FOLDER / "stable-diffusion", FOLDER / "controlnet-canny"
WEIGHTS = "diffusion_pytorch_model.safetensors"
EVALUATE = "--task canny --tiny --limit 2 --sampler-steps 2 --fid-model none --clip-model none"


def generated(**models):
    loaded = cpo.load(task="canny", tiny=True, sampler_steps=2, device="cpu", **models)
    return np.array(loaded.generate(loaded.examples(1)))


def refusal(flags):
    with pytest.raises(UserError) as caught:
        run("evaluate", f"{EVALUATE} {flags}")
    assert "\n" not in str(caught.value) and not list(Path("out").rglob("*.png"))
    return str(caught.value)


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def with_inputs(weights, key, channels):
    return {name: w.clone() for name, w in weights.items()} | {key: torch.ones(len(weights[key]), channels, 3, 3)}


@pytest.fixture(scope="module")
def checkpoint():
    return {key: tensor.clone().contiguous() for key, tensor in original_checkpoint(BASE).items()}


@pytest.fixture(scope="module")
def expected():
    return generated()


@pytest.mark.parametrize(
    ("place", "mark", "cause"),
    [
        ("key", "v_pred", "predicts velocity"),
        ("key", "ztsnr", "zero terminal SNR"),
        ("key", "edm_mean", "EDM noise schedule"),
        ("key", "edm_vpred.sigma_max", "EDM noise schedule"),
        ("key", "cond_stage_model.model.positional_embedding", "Stable Diffusion 2"),
        ("header", {"modelspec.prediction_type": "v"}, "predicts velocity"),
        ("header", {"modelspec.prediction_type": "x0"}, "does not predict noise"),
        ("header", {"ss_v_parameterization": "True"}, "predicts velocity"),
        ("yaml", 'parameterization: "v"', "predicts velocity"),
        ("yaml", "target: sgm.modules.diffusionmodules.denoiser_scaling.VScaling\n    target: x", "predicts velocity"),
        ("yaml", "linear_end: 0.02", "its own noise schedule"),
    ],
)
def test_a_single_file_that_is_sampled_in_another_way(checkpoint, place, mark, cause):
    extra = {mark: torch.zeros(1)} if place == "key" else {}
    save_file(checkpoint | extra, "my.model.safetensors", mark if place == "header" else None)
    if place == "yaml":
        Path("my.model.yaml").write_text(f"model:\n  params:\n    {mark}\n")
    message = refusal("--base-model my.model.safetensors")
    assert "my.model.safetensors" in message and cause in message


def test_the_marks_of_an_ordinary_model(checkpoint, expected):
    header = {"modelspec.prediction_type": "epsilon", "ss_v_parameterization": "False"}
    save_file(checkpoint, "plain.safetensors", header)
    entries = ["linear_start: 0.00085", "linear_end: 0.0120", 'parameterization: "eps"', '# parameterization: "v"']
    Path("plain.yaml").write_text("\n    ".join(["model:\n  params:", *entries]))
    assert np.array_equal(generated(base_model="plain.safetensors"), expected)


@pytest.mark.parametrize(
    ("scheduler", "cause"),
    [
        (diffusers.DDIMScheduler(prediction_type="v_prediction"), "prediction type v_prediction"),
        (diffusers.EDMDPMSolverMultistepScheduler(), "noise schedule (EDMDPMSolverMultistepScheduler)"),
        (diffusers.FlowMatchEulerDiscreteScheduler(), "noise schedule (FlowMatchEulerDiscreteScheduler)"),
    ],
)
def test_a_folder_that_is_sampled_in_another_way(scheduler, cause):
    shutil.copytree(BASE, "base")
    scheduler.save_pretrained("base/scheduler")
    assert cause in refusal("--base-model base")


def test_a_unet_with_other_inputs(checkpoint):
    shutil.copytree(BASE, "base")
    save_file(with_inputs(load_file(BASE / "unet" / WEIGHTS), "conv_in.weight", 9), f"base/unet/{WEIGHTS}")
    edit("base/unet/config.json", in_channels=9)
    save(with_inputs(checkpoint, "model.diffusion_model.input_blocks.0.0.weight", 9), "one.safetensors")
    for name in ("base", "one.safetensors"):
        message = refusal(f"--base-model {name}")
        assert f"--base-model {name} takes 9 input channels" in message and "inpainting" in message

    config = diffusers.UNet2DConditionModel.load_config(BASE / "unet") | {"time_cond_proj_dim": 8}  # As LCM's has.
    diffusers.UNet2DConditionModel.from_config(config).save_pretrained("base/unet")
    assert "further input (time_cond_proj_dim" in refusal("--base-model base")


def test_a_single_file_with_more_or_fewer_layers_than_its_config(checkpoint):
    block = {key: w for key, w in checkpoint.items() if ".transformer_blocks.0." in key}
    save(checkpoint | {key.replace("blocks.0.", "blocks.1."): w for key, w in block.items()}, "more.safetensors")
    count = sum(w.numel() for w in block.values())
    assert f"it has {count:,} more parameters" in refusal("--base-model more.safetensors")
    for part, layer in (("unet", ".transformer_blocks.0."), ("text_encoder", "final_layer_norm")):
        save({key: w for key, w in checkpoint.items() if layer not in key}, "fewer.safetensors")
        message = refusal("--base-model fewer.safetensors")
        assert message.startswith(f"The {part} in --base-model fewer.safetensors") and "lacks some layers" in message


@pytest.mark.parametrize("channels", [1, 4])
def test_a_controlnet_for_conditions_that_are_not_rgb(channels):
    shutil.copytree(CONTROL, "net")
    weights = with_inputs(load_file(CONTROL / WEIGHTS), "controlnet_cond_embedding.conv_in.weight", channels)
    save_file(weights, f"net/{WEIGHTS}")
    edit("net/config.json", conditioning_channels=channels)
    for name in ("net", save(weights, "one.safetensors")):
        message = refusal(f"--controlnet {name}")
        assert f"'{name}'" in message and f"takes {channels}-channel conditions" in message


def test_a_shuffle_controlnet():
    shutil.copytree(CONTROL, "folder")
    edit("folder/config.json", global_pool_conditions=True)
    Path("renamed.yaml").write_text("model:\n  params:\n    global_average_pooling: True\n")
    names = ["control_v11e_sd15_shuffle.pth", "control_v11e_sd15_shuffle_fp16.safetensors", "renamed.pth"]
    for name in ["folder", *(save(original_unet(CONTROL, "control_model."), name) for name in names)]:
        assert f"'{name}' is a shuffle ControlNet" in refusal(f"--controlnet {name}")


def test_git_lfs_pointers():
    shutil.copytree(CONTROL, "net"), shutil.copytree(BASE, "base")
    for path in [*Path().rglob("*.safetensors"), Path("one.ckpt")]:
        path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000000\n")
    cases = {"--controlnet net": f"net/{WEIGHTS}", "--base-model base": f"base/vae/{WEIGHTS}"}
    for flags, file in (
        cases | {"--base-model one.ckpt": "one.ckpt", "--task pose --judge one.ckpt": "one.ckpt"}
    ).items():
        assert refusal(flags).startswith(f"{Path(file)} is a Git LFS pointer")


def test_files_that_were_cut_short(checkpoint):
    shutil.copytree(BASE, "base"), shutil.copytree(CONTROL, "net")
    cases = {
        "--base-model base": "base/text_encoder/model.safetensors",
        "--base-model one.ckpt": save(checkpoint, "one.ckpt"),
        "--controlnet net": "net/config.json",
    }
    for flags, file in cases.items():
        os.truncate(file, os.path.getsize(file) // 2)
        assert refusal(flags).startswith(f"{Path(file)} is damaged or incomplete")

    diffusers.ControlNetModel.from_pretrained(CONTROL).save_pretrained("shards", max_shard_size="1500KB")
    next(Path("shards").glob("*00002-of-00002*")).unlink()
    assert "shards is incomplete: it has 1 of 2 weights files" in refusal("--controlnet shards")


def prefixed(prefix, weights):
    return {prefix + key: tensor.clone() for key, tensor in weights.items()}


def test_controlnets_as_other_trainers_wrap_them(expected):
    weights = load_file(CONTROL / WEIGHTS)
    shutil.copytree(CONTROL, "compiled")
    save(prefixed("_orig_mod.", weights), f"compiled/{WEIGHTS}")
    save(prefixed("module.", weights), "ddp.safetensors")
    save(original_unet(CONTROL, "_forward_module.control_model."), "lightning.pth")
    torch.save({"module": prefixed("", weights), "step": 3, "args": argparse.Namespace(lr=1)}, "deepspeed.pt")
    for name in ("compiled", "ddp.safetensors", "lightning.pth", "deepspeed.pt"):
        assert np.array_equal(generated(controlnet=name), expected), name

    torch.save({"model": prefixed("", weights), "ema": prefixed("", weights)}, "two.pt")
    assert "'two.pt' holds several models, under ['ema.', 'model.']" in refusal("--controlnet two.pt")


class Scribbler:
    def __reduce__(self):
        return open, ("scribble", "w")


def test_base_models_as_other_trainers_wrap_them(checkpoint, expected):
    extras = {"best": np.float64(0.3), "global_step": np.int64(7), "history": np.ones(3), "other": Scribbler()}
    torch.save({"state_dict": checkpoint} | extras, "numpy.ckpt")
    save(prefixed("module.", checkpoint), "ddp.safetensors")
    save({key.replace(".text_model.", "."): w for key, w in checkpoint.items()}, "old_clip.safetensors")
    for name in ("numpy.ckpt", "ddp.safetensors", "old_clip.safetensors"):
        assert np.array_equal(generated(base_model=name), expected), name
    assert not Path("scribble").exists()  # Nothing that the file names was run.


def test_sdxl_with_its_projection_as_a_linear_layer(model):
    base, weights = model("sdxl"), original_checkpoint(model("sdxl"))
    del weights["conditioner.embedders.1.model.text_projection"]
    projection = load_file(base / "text_encoder_2/model.safetensors")["text_projection.weight"]
    configs_only(base, "models")
    file = save(weights | {"conditioner.embedders.1.model.text_projection.weight": projection}, "models/xl.safetensors")
    ours, theirs = (load("sdxl", name).text(["a red shirt"]) for name in (file, base))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("blocks", "depths", "middle"),
    [
        (["CrossAttnDownBlock2D", "CrossAttnDownBlock2D"], [0, 1], "UNetMidBlock2DCrossAttn"),
        (["DownBlock2D", "DownBlock2D"], [0, 0], "UNetMidBlock2DCrossAttn"),
        (["DownBlock2D", "DownBlock2D"], [0, 0], "UNetMidBlock2D"),
    ],
    ids=["mid", "small", "no attention"],
)
def test_sdxls_smaller_controlnets_as_single_files(model, blocks, depths, middle):
    config = diffusers.ControlNetModel.load_config(model("sdxl") / "control")
    config |= {"down_block_types": blocks, "transformer_layers_per_block": depths, "mid_block_type": middle}
    wake(diffusers.ControlNetModel.from_config(config)).save_pretrained("folder")
    shutil.copy(f"folder/{WEIGHTS}", "one.safetensors")
    backbone = load("sdxl", model("sdxl"), sampler_steps=2)
    assert np.array_equal(picture(backbone, "one.safetensors"), picture(backbone, "folder"))


@pytest.mark.parametrize(
    ("base", "licence", "name"),
    [
        ("black-forest-labs/FLUX.1-dev", "other", "flux-1-dev-non-commercial-license"),
        ("my/own.safetensors", "other", "same-as-the-base-model"),
        ("stabilityai/stable-diffusion-xl-base-1.0", "openrail++", None),
    ],
)
def test_a_model_card_names_a_licence_that_the_hub_does_not_list(base, licence, name):
    card = huggingface_hub.ModelCard(model_card.front_matter({"base_model": base}) + "\n").data
    assert (card.license, card.license_name) == (licence, name)


def test_large_weights_are_read_once_for_their_sha256(monkeypatch):
    monkeypatch.setattr(hub, "LARGE", 1000)
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", "cache")
    reads, digest_of = [], hub.digest_of
    monkeypatch.setattr(hub, "digest_of", lambda files: reads.append(files) or digest_of(files))
    for count, value in enumerate((1.0, 2.0), 1):  # Two files of one size.
        file = Path(save({"weight": torch.full((1000,), value)}, "model.safetensors"))
        os.utime(file, (count, count))
        assert (
            hub.sha256(str(file)) == hub.sha256(str(file.absolute())) == hashlib.sha256(file.read_bytes()).hexdigest()
        )
        assert len(reads) == count

    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(file))  # Nothing can be written there.
    assert hub.sha256(str(file)) == hashlib.sha256(file.read_bytes()).hexdigest()


def test_a_folder_with_only_an_old_stamp_of_its_base_model_continues():
    flags = "--task canny --tiny --sampler-steps 1 --data scenes-4:train"
    saved = json.loads((run("curate", f"{flags} --limit 2") / "settings.json").read_text())
    hashes = saved.pop("base_model_sha256")
    assert hashes["unet"] == hashlib.sha256((BASE / "unet" / WEIGHTS).read_bytes()).hexdigest()
    Path("out/settings.json").write_text(json.dumps(saved | {"base_model_stamp": "0123456789abcdef"}))
    assert json.loads((run("curate", flags) / "settings.json").read_text())["base_model_sha256"] == hashes
