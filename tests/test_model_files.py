"""The same weights give the same images, in whichever form they are stored."""

import re
import shutil
import sys
import types
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from helpers import run, same_weights
from safetensors.torch import load_file, save_file
from test_backbones import STACKS, examples, load, steered

from cpo.errors import UserError
from cpo.miniature import FOLDER
from cpo.runtime import hub

MINIATURE, MINIATURE_CONTROL = FOLDER / "stable-diffusion", FOLDER / "controlnet-pose"

# From diffusers' names to those of the original Stable Diffusion and ControlNet code, as regular expressions.
RESNET = {
    r"(resnets\.\d)\.norm1": r"\1.in_layers.0",
    r"(resnets\.\d)\.norm2": r"\1.out_layers.0",
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
UNET = {
    r"^time_embedding\.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
    r"^add_embedding\.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}",
    "^conv_in": "input_blocks.0.0",
    "^conv_norm_out": "out.0",
    "^conv_out": "out.2",
    r"^mid_block\.resnets\.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
    r"^mid_block\.attentions\.0": "middle_block.1",
    r"^controlnet_down_blocks\.(\d+)": r"zero_convs.\1.0",
    "^controlnet_mid_block": "middle_block_out.0",
    r"^controlnet_cond_embedding\.conv_in": "input_hint_block.0",
    r"^controlnet_cond_embedding\.blocks\.(\d)": lambda m: f"input_hint_block.{2 * int(m[1]) + 2}",
}
OPEN_CLIP = {
    r"embeddings\.position_embedding\.weight": "positional_embedding",
    r"embeddings\.token_embedding": "token_embedding",
    "final_layer_norm": "ln_final",
    r"encoder\.layers": "transformer.resblocks",
    "layer_norm": "ln_",
    "fc1": "c_fc",
    "fc2": "c_proj",
    "self_attn": "attn",
}


def rename(weights, rules, prefix=""):
    for pattern, replacement in rules.items():
        weights = {re.sub(pattern, replacement, key): tensor for key, tensor in weights.items()}
    return {prefix + key: tensor for key, tensor in weights.items()}


def original_unet(folder, prefix=""):
    """Also for a ControlNet."""
    weights = hub.read_weights(str(folder))
    stride = diffusers.UNet2DConditionModel.load_config(folder)["layers_per_block"] + 1
    hint_layers = sum(key.startswith("controlnet_cond_embedding") for key in weights) // 2

    def layer(m):
        side, first = ("input", 1) if m[1] == "down" else ("output", 0)
        return f"{side}_blocks.{first + stride * int(m[2]) + int(m[4])}.{int(m[3] == 'attentions')}"

    def upsampler(m):
        has_attention = any(key.startswith(f"up_blocks.{m[1]}.attentions") for key in weights)
        return f"output_blocks.{stride * int(m[1]) + stride - 1}.{1 + has_attention}"

    blocks = {
        r"^(down|up)_blocks\.(\d)\.(resnets|attentions)\.(\d)": layer,
        r"^down_blocks\.(\d)\.downsamplers\.0\.conv": lambda m: f"input_blocks.{stride * (int(m[1]) + 1)}.0.op",
        r"^up_blocks\.(\d)\.upsamplers\.0": upsampler,
        r"^controlnet_cond_embedding\.conv_out": f"input_hint_block.{2 * hint_layers - 2}",
    }
    return rename(weights, RESNET | UNET | blocks, prefix)


def original_vae(folder):
    last = len(diffusers.AutoencoderKL.load_config(folder)["block_out_channels"]) - 1
    rules = {
        r"down_blocks\.(\d)\.resnets": r"down.\1.block",
        r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
        r"up_blocks\.(\d)\.resnets": lambda m: f"up.{last - int(m[1])}.block",
        r"up_blocks\.(\d)\.upsamplers\.0": lambda m: f"up.{last - int(m[1])}.upsample",
        r"mid_block\.resnets\.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"to_out\.0": "proj_out",
        r"to_([qkv])": r"\1",
        "group_norm": "norm",
        "conv_norm_out": "norm_out",
        "conv_shortcut": "nin_shortcut",
    }
    weights = rename(hub.read_weights(str(folder)), rules, "first_stage_model.")
    return {key: w[..., None, None] if w.ndim == 2 else w for key, w in weights.items()}  # Attention by convolutions.


def original_checkpoint(base):
    def text(name):
        return rename(hub.read_weights(str(base / name)), {r"^text_model\.": ""})

    weights = original_unet(base / "unet", "model.diffusion_model.") | original_vae(base / "vae")
    weights["alphas_cumprod"] = torch.ones(1000)
    first = text("text_encoder") | {"embeddings.position_ids": torch.arange(77)[None]}
    if not (base / "text_encoder_2").exists():
        return weights | rename(first, {}, "cond_stage_model.transformer.text_model.")
    second = text("text_encoder_2")
    second["text_projection"] = second.pop("text_projection.weight").T.contiguous()
    for key in [key for key in second if ".q_proj." in key]:
        parts = [second.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        second[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    weights |= rename(first, {}, "conditioner.embedders.0.transformer.text_model.")
    return weights | rename(second, OPEN_CLIP, "conditioner.embedders.1.model.")


def save(weights, name):
    weights = {key: tensor.clone() for key, tensor in weights.items()}
    (save_file if name.endswith(".safetensors") else torch.save)(weights, name)
    return name


def configs_only(base, folder):
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors", "control"))


def picture(backbone, controlnet):
    (made,) = steered(backbone, controlnet).generate(examples(1), 0, 2.0)
    assert np.std(made) > 5
    return made


@pytest.mark.parametrize("stack", ["miniature", "sd15", "sdxl"])
def test_a_controlnet_as_one_file(model, stack):
    base = MINIATURE if stack == "miniature" else model(STACKS[stack])
    control = MINIATURE_CONTROL if stack == "miniature" else base / "control"
    backbone = load("sdxl" if stack == "sdxl" else "sd15", base, sampler_steps=2)
    Path("config.json").write_text('{"of": "something else"}')
    forms = [
        save(hub.read_weights(str(control)), "diffusers.safetensors"),
        save(original_unet(control), "bare.safetensors"),
        save(original_unet(control, "control_model."), "prefixed.pth"),
        save(original_unet(control, "control_model.") | original_checkpoint(base), "with_base_model.pth"),
        *hub.weight_files(control),
    ]
    expected = picture(backbone, control)
    for form in forms:
        assert np.array_equal(picture(backbone, form), expected), form
    assert len({hub.sha256(str(form)) for form in forms[:4]}) == 4


@pytest.mark.parametrize("name", ["flux", "dinov2"])
def test_other_backbones_take_their_own_weights_as_one_file(model, name):
    base = model(STACKS[name])
    backbone = load(name, base, sampler_steps=2, adapter=str(model("dinov2")))
    net = backbone.load_controlnet(str(base / "control"))
    weights = {key: tensor + 0.01 * torch.randn_like(tensor) for key, tensor in net.state_dict().items()}
    backbone.save_controlnet(net, weights, Path("saved"))
    shutil.copy("saved/diffusion_pytorch_model.safetensors", "alone.safetensors")
    assert np.array_equal(picture(backbone, "alone.safetensors"), picture(backbone, "saved"))


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_a_base_model_as_one_file(model, name):
    base = model(STACKS[name])
    configs_only(base, "models")
    backbone = load(name, save(original_checkpoint(base), "models/one.safetensors"), sampler_steps=2)
    expected = picture(load(name, base, sampler_steps=2), base / "control")
    assert np.array_equal(picture(backbone, base / "control"), expected)

    before = backbone.sha256()
    save({key: 2 * tensor for key, tensor in original_checkpoint(base).items()}, "models/one.safetensors")
    assert backbone.sha256() != before


def test_training_from_single_files_with_no_config_anywhere(triplets, monkeypatch):
    """The base model is stored as the original ones are: under state_dict, beside a training callback's class."""
    module = types.ModuleType("pytorch_lightning.callbacks.model_checkpoint")
    module.ModelCheckpoint = type("ModelCheckpoint", (), {"__module__": module.__name__})
    with monkeypatch.context() as patch:
        for name in ("pytorch_lightning", "pytorch_lightning.callbacks", module.__name__):
            patch.setitem(sys.modules, name, module)
        torch.save({"state_dict": original_checkpoint(MINIATURE), "callbacks": {module.ModelCheckpoint: {}}}, "sd.ckpt")
    save(original_unet(MINIATURE_CONTROL, "control_model."), "control.pth")

    flags = f"--tiny --data {triplets} --steps 1 --batch-size 2 --val-data none --lr 1e-4 --beta 100 --margin 0.1"
    flags += " --anchor 0 --regulariser fresh"  # A user's own models have other defaults.
    from_files = run("train", f"{flags} --base-model sd.ckpt --controlnet control.pth", "files")
    assert same_weights(from_files, run("train", flags, "folders"))
    assert diffusers.ControlNetModel.from_pretrained(from_files / "controlnet").config.norm_num_groups == 8


@pytest.mark.parametrize("name", ["sd15", "flux"])  # A .bin ControlNet, and sharded weights.
def test_folders_with_only_the_fp16_variant(model, name):
    base = model(STACKS[name])
    kind = diffusers.FluxControlNetModel if name == "flux" else diffusers.ControlNetModel
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base, dtype=torch.float16)
    net = kind.from_pretrained(base / "control", dtype=torch.float16)
    for folder, variant in (("plain", None), ("variant", "fp16")):
        pipeline.save_pretrained(folder, variant=variant, max_shard_size="50KB")
        net.save_pretrained(f"{folder}/control", variant=variant, safe_serialization=name == "flux")
    plain, variant = (load(name, folder, sampler_steps=2) for folder in ("plain", "variant"))
    assert np.array_equal(picture(variant, "variant/control"), picture(plain, "plain/control"))
    assert variant.sha256() == plain.sha256()

    shutil.copytree(base / "control", "variant/control", dirs_exist_ok=True)
    assert hub.sha256("variant/control") == hub.sha256(str(base / "control"))  # Full precision goes first.


def test_only_what_is_needed_is_downloaded(monkeypatch):
    import huggingface_hub
    from huggingface_hub.utils import filter_repo_objects

    half = "unet/diffusion_pytorch_model.fp16.safetensors"
    listing = ["unet/config.json", half, "unet/diffusion_pytorch_model.fp16.bin", "all.safetensors", "all.ckpt"]

    def fetch(repository, name, **_):
        Path(repository, name).parent.mkdir(parents=True, exist_ok=True)
        Path(repository, name).touch()
        return Path(repository, name)

    def snapshot(repository, repo_type, allow_patterns):
        for name in filter_repo_objects(listing, allow_patterns=allow_patterns):
            fetch(repository, name)
        return repository

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    assert hub.is_file("owner/half/all.ckpt") and not hub.is_file("owner/half.ckpt")
    assert hub.weight_files(hub.download("owner/half/unet")) == [Path("owner/half", half)]
    assert hub.download("owner/half/all.ckpt").is_file()
    assert len([path for path in Path("owner").rglob("*") if path.is_file()]) == 3


def test_a_clone_does_not_hide_a_hub_id():
    for folder in ("stable-diffusion-v1-5/unet", "diffusers/.git", "runs/pose"):
        Path(folder).mkdir(parents=True)
    assert hub.local("stable-diffusion-v1-5/stable-diffusion-v1-5/unet") is None
    assert hub.local("diffusers/controlnet-canny-sdxl-1.0") is None
    assert hub.local("stable-diffusion-v1-5/unet") == Path("stable-diffusion-v1-5/unet")
    for mistake in ("runs/posee", "runs/pose/controlnet", "stable-diffusion-v1-5/unet/absent", "/absent/model"):
        with pytest.raises(UserError, match="does not exist"):
            hub.local(mistake)


def test_wrong_controlnet_files_are_named(model):
    backbone = load("sd15", model("sd"))
    weights = original_unet(model("sd") / "control")
    torch.save(torch.nn.Linear(1, 1), "object.pth")
    Path("page.pth").write_text("the download failed")
    causes = {
        "object.pth": "holds no weights",
        "page.pth": "is damaged",
        save({"lora_up.weight": torch.ones(1)}, "lora.safetensors"): "no ControlNet",
        save(weights | {"difference": torch.ones(1)}, "difference.safetensors"): "differences",
        save({key: w for key, w in weights.items() if "zero_convs.1" not in key}, "cut.pth"): "Missing key",
        save(load_file(hub.weight_files(model("sdxl") / "control")[0]), "sdxl.safetensors"): "--backbone",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            backbone.load_controlnet(name)


def test_wrong_base_model_files_are_named(model):
    sd, sdxl = (save(original_checkpoint(model(name)), f"{name}.safetensors") for name in ("sd", "sdxl"))
    control = save(original_unet(model("sd") / "control"), "control.safetensors")
    cases = [
        ("sd15", sdxl, "Use --backbone sdxl"),
        ("sdxl", sd, "lacks.*text_encoder_2"),
        ("sd15", control, "Name a whole checkpoint"),
        ("flux", sd, "needs a diffusers folder"),
        ("sd15", sd, "not built like that of miniature.*config folders"),
    ]
    for name, file, cause in cases:
        with pytest.raises(UserError, match=cause):
            load(name, file, tiny=True)
