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

# The miniature's d is far larger than SD1.5's, hence the margin and, below, beta.
TRAINING = {"steps": 200, "batch_size": 16, "margin": 0.1, "reg_weight": 0.05, "warmup": 0, "ema": False}
TRAINING |= {"save_every": 100, "val_every": 100}

# Each method's best of six trials on the tuning split: see benchmarks/study.py.
TUNED: dict[tuple[str, str], dict[str, float]] = {
    ("pose", "cpo"): {"lr": 3e-4, "beta": 100.0},
    ("pose", "dpo"): {"lr": 1e-4, "beta": 2500.0},
    ("pose", "diffusion"): {"lr": 3e-5},
    ("ade20k", "cpo"): {"lr": 1e-4, "beta": 100.0},
    ("ade20k", "dpo"): {"lr": 1e-4, "beta": 2500.0},
    ("ade20k", "reward"): {"lr": 3e-4, "reward_weight": 5.0},
    ("ade20k", "diffusion"): {"lr": 3e-4},
    ("canny", "cpo"): {"lr": 3e-4, "beta": 100.0},
    ("canny", "dpo"): {"lr": 1e-4, "beta": 500.0},
    ("canny", "reward"): {"lr": 3e-4, "reward_weight": 50.0},
    ("canny", "diffusion"): {"lr": 3e-5},
}


def preset(task: str, backbone: str, objective: str) -> dict[str, Any]:
    remedy = "Leave out --tiny for the full-size models"
    require(task in DETECTORS, f"--task {task} has no miniature. {remedy}, or choose from {', '.join(DETECTORS)}.")
    require(backbone != "flux", f"--backbone flux has no miniature. {remedy}.")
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
