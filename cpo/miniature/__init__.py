"""A laptop-sized latent-diffusion stack. `--tiny` swaps in the defaults below, and nothing else."""

from pathlib import Path
from typing import Any

from cpo.errors import require

FOLDER = Path(__file__).parent / "weights"

DETECTORS = {
    "pose": dict.fromkeys(("detector", "judge"), "miniature:pose-detector"),
    "ade20k": {"detector": "miniature:segmenter", "reward_model": "miniature:segmenter", "judge": "miniature:judge"},
    "canny": {},
}

TRAINING = {"steps": 200, "batch_size": 16, "lr": 1e-4, "warmup": 0, "ema": False, "save_every": 100, "val_every": 100}

# The best of the study's trials on the tuning split. The miniature's d is far larger than SD1.5's, hence beta and m.
TUNED: dict[tuple[str, str], dict[str, float]] = {
    ("pose", "cpo"): {"lr": 3e-4, "beta": 100},
    ("pose", "dpo"): {"beta": 500},
}


def preset(task: str, backbone: str, objective: str) -> dict[str, Any]:
    remedy = "Leave out --tiny for the full-size models"
    require(task in DETECTORS, f"--task {task} has no miniature. {remedy}, or choose from {', '.join(DETECTORS)}.")
    require(backbone != "flux", f"FLUX has no miniature. {remedy}.")
    return DETECTORS[task] | {
        "base_model": "miniature:stable-diffusion",
        "plain": f"miniature:controlnet-{task}",
        "start": f"miniature:controlnet-{task}",
        "released": "",
        "source_data": "scenes:train",
        "curation_data": f"scenes-{2048 if objective == 'cpo' else 102}:train",  # Equal generations.
        "evaluation_data": "scenes:test",
        "val_data": "scenes:validation",
        "triplets": f"miniature:pairs/{task}/cpo-0",
        "pairs": f"miniature:pairs/{task}/dpo-0",
        "clip_model": "miniature:clip",
        "fid_model": "miniature:clip",
        "quality_model": "none",
        "resolution": 64,
        "sampler_steps": 10,
        "guidance": 2.0,
        "sampling_batch": 64,
        "samples": 1,
        "overrides": TRAINING | TUNED.get((task, objective), {}),
    }
