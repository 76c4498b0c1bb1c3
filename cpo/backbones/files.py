"""Models as people have them: diffusers folders, or single files with diffusers' or the original key names.

A single file holds no config. A ControlNet's comes from the base model and the tensors' shapes, and a base
model's from a diffusers folder of its kind. diffusers renames the keys.
"""

import json
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

from cpo.errors import UserError, require
from cpo.runtime import hub
from cpo.runtime.hub import Network
from cpo.settings import Json

Weights: TypeAlias = dict[str, Tensor]

# What a checkpoint's keys start with, for each component. SDXL has the second name for its first text encoder.
PREFIXES = {
    "unet": ("model.diffusion_model.",),
    "vae": ("first_stage_model.",),
    "text_encoder": ("cond_stage_model.transformer.", "conditioner.embedders.0.transformer."),
    "text_encoder_2": ("conditioner.embedders.1.model.",),
}


def short(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def empty(kind: Network, config: Json) -> Network:
    """A diffusers or transformers model whose weights are yet to be assigned."""
    import accelerate

    with accelerate.init_empty_weights():
        return kind(kind.config_class(**config)) if hasattr(kind, "config_class") else kind.from_config(config)


# Base models


class Folder:
    """A base model with a subfolder for each component, here or on the hub."""

    def __init__(self, name: str, components: tuple[str, ...]) -> None:
        self.name, self.components = name, components
        if path := hub.local(name):
            missing = [component for component in components if not (path / component).is_dir()]
            require(not missing, f"--base-model {name} lacks {missing}. Check it, and check --backbone.")

    def load(self, kind: Network, component: str, dtype: torch.dtype) -> Network:
        return hub.pretrained(kind, f"{self.name}/{component}", dtype)

    def folder(self, component: str) -> Path:
        return hub.locate(f"{self.name}/{component}")

    def stamp(self) -> str:
        return "-".join(hub.stamp(f"{self.name}/{component}") for component in self.components)

    def sha256(self) -> dict[str, str]:
        return {component: hub.sha256(f"{self.name}/{component}") for component in self.components}


class Checkpoint:
    """A base model as one file. Its configs and tokenizers are those beside it, or else those of `usual`."""

    def __init__(self, name: str, components: tuple[str, ...], usual: str) -> None:
        require(
            set(components) <= PREFIXES.keys(),
            f"--base-model {name} is a single file, but this --backbone needs a diffusers folder. Name one.",
        )
        keys = hub.read_weights(name).keys()
        missing = [part for part in components if not any(key.startswith(PREFIXES[part]) for key in keys)]
        require(not missing, f"--base-model {name} lacks {missing}. Name a whole checkpoint, and check --backbone.")
        is_sdxl = any(key.startswith(PREFIXES["text_encoder_2"]) for key in keys)
        require("text_encoder_2" in components or not is_sdxl, f"--base-model {name} is SDXL. Use --backbone sdxl.")
        require("v_pred" not in keys, f"--base-model {name} predicts velocity. Choose a model that predicts noise.")
        path = hub.local(name)
        self.name = name
        self.layout = str(path.parent.absolute()) if path and (path.parent / "unet/config.json").exists() else usual

    def load(self, kind: Network, component: str, dtype: torch.dtype) -> Network:
        config = json.loads(self.folder(f"{component}/config.json").read_bytes())
        model = empty(kind, config)
        weights = {key: w for key, w in hub.read_weights(self.name).items() if key.startswith(PREFIXES[component])}
        try:
            model.load_state_dict(renamed(weights, component, model), assign=True)
        except (KeyError, RuntimeError) as error:
            raise UserError(
                f"The {component} in --base-model {self.name} is not built like that of {self.layout}: {short(error)}. "
                "Check --backbone, or put the model's own config folders (unet/config.json and so on) beside it."
            ) from None
        return torch.nn.Module.to(model, dtype).eval().requires_grad_(False)

    def folder(self, component: str) -> Path:
        return hub.locate(f"{self.layout}/{component}")

    def stamp(self) -> str:
        return hub.stamp(self.name)

    def sha256(self) -> dict[str, str]:
        return {"checkpoint": hub.sha256(self.name)}


def base_model(name: str, components: tuple[str, ...], usual: str) -> Folder | Checkpoint:
    return Checkpoint(name, components, usual) if hub.is_file(name) else Folder(name, components)


def renamed(weights: Weights, component: str, model: Network) -> Weights:
    """One component of a checkpoint, under the names that `model` has."""
    from diffusers.loaders import single_file_utils as convert

    if component == "unet":
        return convert.convert_ldm_unet_checkpoint(weights, model.config)
    if component == "vae":
        return convert.convert_ldm_vae_checkpoint(weights, model.config)
    if component == "text_encoder":
        weights = convert.convert_ldm_clip_checkpoint(weights)
    else:
        weights = convert.convert_open_clip_checkpoint(model, weights, prefix=PREFIXES[component][0])
    # Whether keys start with text_model depends on the version of transformers. Files also hold unused ones.
    weights = {key.removeprefix("text_model."): tensor for key, tensor in weights.items()}
    return {key: weights[key.removeprefix("text_model.")] for key in model.state_dict()}


# ControlNets


def read_controlnet(name: str) -> tuple[Json | None, Weights]:
    """Its config, if it has one, and its weights."""
    path = hub.locate(name)
    config = (path.parent if path.is_file() else hub.model_folder(name)) / "config.json"
    is_its_own = path.is_dir() or (path.name.startswith("diffusion_pytorch_model") and config.exists())
    return json.loads(config.read_bytes()) if is_its_own else None, hub.read_weights(name)


def config_like(unet: Network, widths: tuple[int, ...]) -> Json:
    """Of a ControlNet that is built like the UNet's encoder, and embeds its condition through these widths."""
    import accelerate
    import diffusers

    with accelerate.init_empty_weights():
        net = diffusers.ControlNetModel.from_unet(unet, "rgb", widths, load_weights_from_unet=False)
    return json.loads(net.to_json_string())


def controlnet_for(unet: Network, weights: Weights) -> tuple[Json, Weights]:
    """The config that a bare file implies, and its weights under diffusers' names."""
    require("difference" not in weights, "it holds differences from a base model, so take the whole ControlNet")
    prefixed = {key.removeprefix("control_model."): w for key, w in weights.items() if key.startswith("control_model.")}
    weights = prefixed or weights  # The first ControlNets were published in one file with the base model.
    if "input_hint_block.0.weight" in weights:
        weights = from_original_names(weights, unet.config)
    embedding = "controlnet_cond_embedding"
    require(f"{embedding}.conv_in.weight" in weights, "it is no ControlNet for a UNet (nor is a LoRA or an adapter)")

    widths = [len(weights[f"{embedding}.conv_in.weight"])]
    while (halving := f"{embedding}.blocks.{2 * len(widths) - 1}.weight") in weights:
        widths.append(len(weights[halving]))
    return config_like(unet, tuple(widths)), weights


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
