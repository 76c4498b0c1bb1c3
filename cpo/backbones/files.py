"""ControlNets as people have them: diffusers folders, or single files with diffusers' or the original key names.

A single file holds no config, so that comes from the base model and the file's own keys and shapes.
"""

import json
import re
from pathlib import Path

import torch
from torch import Tensor

from cpo.errors import UserError, require
from cpo.runtime import hub
from cpo.runtime.hub import Network
from cpo.settings import Json

type Weights = dict[str, Tensor]

# The layer that takes the condition: in diffusers' ControlNets for a UNet, in the original ones, and in FLUX's.
CONDITION_INPUTS = (
    "controlnet_cond_embedding.conv_in.weight",
    "input_hint_block.0.weight",
    "controlnet_x_embedder.weight",
)


def under(prefix: str, weights: Weights) -> Weights:
    return {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}


def unwrapped(name: str, weights: Weights, *known_keys: str) -> Weights:
    """The model that has one of these keys, without the prefix that a trainer put before them, such as `module.`."""
    prefixes = {key.removesuffix(known) for known in known_keys for key in weights if key.endswith(known)}
    require(len(prefixes) < 2, f"'{name}' holds several models, under {sorted(prefixes)}. Save one of them by itself.")
    return under(min(prefixes, default=""), weights)


def yaml_beside(file: Path) -> list[tuple[str, str]]:
    """The plain entries, at any depth, of the config that the original code keeps beside a file under its name."""
    config = file.with_suffix(".yaml")
    text = config.read_text("utf-8", "replace") if config.is_file() else ""
    return re.findall(r"""^\s*(\w+): +["']?([\w.+-]+)""", text, re.MULTILINE)


def read_controlnet(name: str) -> tuple[Json | None, Weights]:
    """Its config, if it has one, and its weights."""
    path = hub.locate(name)
    config_file = (path.parent if path.is_file() else hub.model_folder(name)) / "config.json"
    if path.is_dir() or (path.name.startswith("diffusion_pytorch_model") and config_file.exists()):
        try:
            config = json.loads(config_file.read_bytes())
        except ValueError:
            raise UserError(f"{config_file} is damaged or incomplete. Download or copy it again.") from None
        pools = config.get("global_pool_conditions")
    else:  # Its weights look like any other's. ComfyUI goes by the file's name, and the original code by the YAML.
        config = None
        is_marked = dict(yaml_beside(path)).get("global_average_pooling", "").lower() == "true"
        pools = is_marked or path.stem.removesuffix("_fp16").endswith("_shuffle")
    require(not pools, f"'{name}' is a shuffle ControlNet, which averages its outputs over the image. Choose another.")

    weights = hub.read_weights(name, skip_objects=True)
    require("difference" not in weights, f"'{name}' holds differences from a base model. Take the whole ControlNet.")
    # Copied, so that the file does not stay mapped: Windows could then neither delete nor replace it.
    return config, {key: tensor.clone() for key, tensor in unwrapped(name, weights, *CONDITION_INPUTS).items()}


def config_like(unet: Network, widths: tuple[int, ...]) -> Json:
    """Of a ControlNet that is built like the UNet's encoder, and embeds its condition through these widths."""
    import accelerate
    import diffusers

    with accelerate.init_empty_weights():
        net = diffusers.ControlNetModel.from_unet(unet, "rgb", widths, load_weights_from_unet=False)
    return json.loads(net.to_json_string())


def controlnet_for(unet: Network, weights: Weights) -> tuple[Json, Weights]:
    """The config that a bare file implies, and its weights under diffusers' names."""
    if "input_hint_block.0.weight" in weights:
        weights = from_original_names(weights, unet.config)
    embedding = "controlnet_cond_embedding"
    require(f"{embedding}.conv_in.weight" in weights, "it is no ControlNet for a UNet (nor is a LoRA or an adapter)")

    widths = [len(weights[f"{embedding}.conv_in.weight"])]
    while (halving := f"{embedding}.blocks.{2 * len(widths) - 1}.weight") in weights:
        widths.append(len(weights[halving]))
    return config_like(unet, tuple(widths)) | attention_layers(weights, len(unet.down_blocks)), weights


def attention_layers(weights: Weights, levels: int) -> Json:
    """Which blocks attend, and how deeply. SDXL's -mid and -small ControlNets have fewer such layers than the UNet."""

    def attends(block: str) -> bool:
        return f"{block}.attentions.0.norm.weight" in weights

    def depth(block: str) -> int:
        return len({key.split(".")[0] for key in under(f"{block}.attentions.0.transformer_blocks.", weights)})

    down = [f"down_blocks.{level}" for level in range(levels)]
    return {
        "down_block_types": ["CrossAttnDownBlock2D" if attends(block) else "DownBlock2D" for block in down],
        "mid_block_type": "UNetMidBlock2DCrossAttn" if attends("mid_block") else "UNetMidBlock2D",
        # The middle block shares the last level's entry.
        "transformer_layers_per_block": [depth(block) for block in (*down[:-1], "mid_block")],
    }


def from_original_names(weights: Weights, config: Json) -> Weights:
    """diffusers' converter expects the condition's embedding to end at layer 14, and leaves SDXL's out."""
    from diffusers.loaders import single_file_utils as convert

    last = max(int(key.split(".")[1]) for key in weights if key.startswith("input_hint_block."))
    weights = {key.replace(f"input_hint_block.{last}.", "input_hint_block.14."): w for key, w in weights.items()}
    converted = convert.convert_controlnet_checkpoint(weights, config)
    for ours, theirs in convert.DIFFUSERS_TO_LDM_MAPPING["controlnet"]["addition_embed_type"].items():
        converted[ours] = weights.get(theirs)
    return {key: tensor for key, tensor in converted.items() if tensor is not None}


def copy_of_encoder(unet: Network, vae_scale: int, seed: int) -> tuple[Json, Weights]:
    """A new ControlNet. The condition's embedding is drawn from the seed, alike on every process."""
    import diffusers

    halvings = vae_scale.bit_length() - 1
    widths = (16, 32, 96, 256) if halvings > 2 else (16, 16, 32)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        net = diffusers.ControlNetModel.from_unet(unet, "rgb", widths[: halvings + 1])
    return json.loads(net.to_json_string()), net.state_dict()
