"""Base models as people have them: diffusers folders, or single files with the original key names."""

import json
import re
from pathlib import Path

import torch
from safetensors import safe_open

from cpo.backbones import files
from cpo.backbones.files import Weights
from cpo.errors import UserError, require
from cpo.runtime import hub
from cpo.runtime.hub import Network

PREDICT_NOISE = "Choose a model that predicts noise on Stable Diffusion's schedule."

# What a single file's keys start with, for each component. SDXL has the second name for its first text encoder.
PREFIXES = {
    "unet": ("model.diffusion_model.",),
    "vae": ("first_stage_model.",),
    "text_encoder": ("cond_stage_model.transformer.", "conditioner.embedders.0.transformer."),
    "text_encoder_2": ("conditioner.embedders.1.model.",),
}
OPEN_CLIP_FIRST = ("cond_stage_model.model.", "conditioner.embedders.0.model.")  # In SD2 and SDXL's refiner.
FIRST_LAYER = "model.diffusion_model.input_blocks.0.0.weight"

# A single file has no config, so makers mark a model that is sampled in another way. Each row is a pattern for a key,
# or for a NAME=VALUE entry in the file's header or in the YAML beside it, and what that mark means.
MARKS = {
    r"v_pred|parameterization=v|target=.*\.VScaling.*": "predicts velocity",
    r"ss_v_parameterization=true|modelspec\.prediction_type=v.*": "predicts velocity",
    r"parameterization=x0|modelspec\.prediction_type=(?!eps).+": "does not predict noise",
    r"edm_mean|edm_vpred\.sigma_max|target=.*\.EDMScaling": "has an EDM noise schedule, as Playground 2.5 and CosXL do",
    r"ztsnr|ss_zero_terminal_snr=true": "has a noise schedule with zero terminal SNR",
}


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

    def sha256(self) -> dict[str, str]:
        return {component: hub.sha256(f"{self.name}/{component}") for component in self.components}


class SingleFile:
    """A base model as one file. Its configs and tokenizers are those beside it, or else those of the `usual` model."""

    def __init__(self, name: str, components: tuple[str, ...], usual: str) -> None:
        base = f"--base-model {name}"
        require(
            set(components) <= PREFIXES.keys(),
            f"{base} is a single file, but this --backbone needs a diffusers folder. Name one.",
        )
        self.name, path = name, hub.local(name)
        self.configs = str(path.parent.absolute()) if path and (path.parent / "unet/config.json").exists() else usual

        self.check_marks()
        keys = self.weights().keys()
        require(
            not any(key.startswith(OPEN_CLIP_FIRST) for key in keys),
            f"{base} is Stable Diffusion 2 or SDXL's refiner, whose single files do not say what they predict. "
            "Name a diffusers folder.",
        )
        missing = [part for part in components if not any(key.startswith(PREFIXES[part]) for key in keys)]
        require(not missing, f"{base} lacks {missing}. Name a whole checkpoint, and check --backbone.")
        is_sdxl = any(key.startswith(PREFIXES["text_encoder_2"]) for key in keys)
        require("text_encoder_2" in components or not is_sdxl, f"{base} is SDXL. Use --backbone sdxl.")

    def check_marks(self) -> None:
        file, base = hub.locate(self.name), f"--base-model {self.name}"
        header = safe_open(file, "pt").metadata() if file.suffix == ".safetensors" else None
        entries = [*files.yaml_beside(file), *(header or {}).items()]
        found = [*hub.read_weights(self.name, skip_objects=True), *self.weights(), *map("=".join, entries)]
        for pattern, meaning in MARKS.items():
            mark = next(filter(re.compile(pattern, re.IGNORECASE).fullmatch, found), None)
            require(not mark, f"{base} {meaning} (it is marked {mark}). {PREDICT_NOISE}")

        for entry, value in entries:
            if entry in ("linear_start", "linear_end"):
                schedule = json.loads(self.folder("scheduler/scheduler_config.json").read_bytes())
                require(
                    float(value) == schedule.get(entry.replace("linear", "beta")),
                    f"{base} has its own noise schedule: its YAML sets {entry} to {value}. "
                    "Put its config folders (scheduler/, unet/config.json and so on) beside it.",
                )

    def weights(self) -> Weights:
        """Under the one spelling of their keys that diffusers reads."""
        weights = files.unwrapped(self.name, hub.read_weights(self.name, skip_objects=True), FIRST_LAYER)
        projection = "conditioner.embedders.1.model.text_projection"
        if f"{projection}.weight" in weights:  # As a linear layer holds it.
            weights[projection] = weights.pop(f"{projection}.weight").T
        old_clip = re.compile(r"^((cond_stage_model|conditioner\.embedders\.0)\.transformer\.)(?!text_model\.)")
        return {old_clip.sub(r"\1text_model.", key): tensor for key, tensor in weights.items()}

    def load(self, kind: Network, component: str, dtype: torch.dtype) -> Network:
        from diffusers.loaders.single_file_utils import create_diffusers_clip_model_from_ldm

        config = str(self.folder(f"{component}/config.json").parent)
        weights = {key: tensor for key, tensor in self.weights().items() if key.startswith(PREFIXES[component])}
        try:
            if component == "unet":
                model = kind.from_single_file(
                    weights, config=config, dtype=dtype, in_channels=weights[FIRST_LAYER].shape[1]
                )
                unused = sum(tensor.numel() for tensor in weights.values()) - model.num_parameters()
                require(not unused, f"it has {unused:,} more parameters")
            elif component == "vae":
                model = kind.from_single_file(weights, config=config, dtype=dtype)
            else:  # transformers has no from_single_file. This is what diffusers' pipelines call instead.
                model = create_diffusers_clip_model_from_ldm(kind, weights, config=config, torch_dtype=dtype)
                require(not any(parameter.is_meta for parameter in model.parameters()), "it lacks some layers")
        except (UserError, KeyError, ValueError, RuntimeError) as error:
            # diffusers leaves a layer that the file lacks on the meta device, and then fails to move it.
            cause = "it lacks some layers" if "meta tensor" in str(error) else hub.short(error).partition(". If")[0]
            raise UserError(
                f"The {component} in --base-model {self.name} is not built like that of {self.configs}: {cause}. "
                "Check --backbone, or put the model's own config folders (unet/config.json and so on) beside it."
            ) from None
        return model.requires_grad_(False)

    def folder(self, component: str) -> Path:
        return hub.locate(f"{self.configs}/{component}")

    def sha256(self) -> dict[str, str]:
        return {"checkpoint": hub.sha256(self.name)}


def find(name: str, components: tuple[str, ...], usual: str) -> Folder | SingleFile:
    return SingleFile(name, components, usual) if hub.is_file(name) else Folder(name, components)
