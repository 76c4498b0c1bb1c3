"""Stable Diffusion 1.5 and its ControlNet with random weights: in their exact shapes, or narrow.

    python benchmarks/random_stack.py runs/random-sd15

The narrow model has every layer of the real one, but few channels. At 64 px it does next to no arithmetic, so its
time is the host's: Python, and the calls that would launch a GPU's kernels.
"""

import sys
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

TOKENIZER = Path(__file__).resolve().parents[1] / "cpo/miniature/weights/clip"
WEIGHTED = ("unet", "vae", "text_encoder")


def make(name: str, narrow: bool = False) -> Any:
    """One of WEIGHTED."""
    groups, text_width = (2, 8) if narrow else (32, 768)
    if name == "unet":
        return diffusers.UNet2DConditionModel(
            sample_size=64,
            block_out_channels=(8, 8, 16, 16) if narrow else (320, 640, 1280, 1280),
            attention_head_dim=1 if narrow else 8,  # In fact the number of heads.
            cross_attention_dim=text_width,
            norm_num_groups=groups,
        )
    if name == "vae":
        return diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(4, 4, 8, 8) if narrow else (128, 256, 512, 512),
            layers_per_block=2,
            norm_num_groups=groups,
            sample_size=512,
        )
    sizes = {"hidden_size": text_width, "intermediate_size": 4 * text_width, "num_attention_heads": 1 if narrow else 12}
    return transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes))


def tokenizer() -> transformers.CLIPTokenizer:
    return transformers.CLIPTokenizer.from_pretrained(TOKENIZER, model_max_length=77)


def scheduler() -> diffusers.PNDMScheduler:
    return diffusers.PNDMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", skip_prk_steps=True, steps_offset=1
    )


def save_sd15(folder: Path, narrow: bool = False) -> tuple[str, str]:
    """Returns the values for --base-model and --controlnet."""
    torch.manual_seed(0)
    models = {name: make(name, narrow) for name in WEIGHTED}
    stages = (4, 4, 4, 4) if narrow else (16, 32, 96, 256)
    controlnet = diffusers.ControlNetModel.from_unet(models["unet"], conditioning_embedding_out_channels=stages)
    for p in controlnet.parameters():  # Its zero layers would stop every gradient.
        if not p.any():
            torch.nn.init.normal_(p, std=0.01)
    controlnet.save_pretrained(folder / "control")
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    pipeline = diffusers.StableDiffusionPipeline(**models, tokenizer=tokenizer(), scheduler=scheduler(), **unchecked)
    pipeline.save_pretrained(folder)
    return str(folder), str(folder / "control")


if __name__ == "__main__":
    print("--base-model {} --controlnet {}".format(*save_sd15(Path(sys.argv[1]))))
