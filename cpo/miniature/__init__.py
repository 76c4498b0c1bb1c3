"""A laptop-sized latent-diffusion stack, and the values that cpo.presets gives it under `--tiny`."""

from pathlib import Path
from typing import TypedDict

FOLDER = Path(__file__).parent / "weights"
SCENES, PHOTOS = "miniature:stable-diffusion", "miniature:photos"  # The two base models.


class Detectors(TypedDict, total=False):
    """The small models that replace a task's detectors."""

    detector: str
    judge: str
    reward_model: str


class Rates(TypedDict, total=False):
    """The learning rate and loss weights that suit the miniature."""

    lr: float
    beta: float
    reward_weight: float


DETECTORS = {
    "pose": Detectors(detector="miniature:pose-detector", judge="miniature:pose-detector"),
    "ade20k": Detectors(detector="miniature:segmenter", judge="miniature:judge", reward_model="miniature:segmenter"),
    "canny": Detectors(),
}

# For each task and objective, chosen on the scenes' tuning split for 200 steps of 16.
RATES = {
    ("pose", "cpo"): Rates(lr=3e-4, beta=100.0),
    ("pose", "dpo"): Rates(lr=1e-4, beta=2500.0),
    ("pose", "diffusion"): Rates(lr=3e-5),
    ("ade20k", "cpo"): Rates(lr=1e-4, beta=100.0),
    ("ade20k", "dpo"): Rates(lr=1e-4, beta=2500.0),
    ("ade20k", "reward"): Rates(lr=3e-4, reward_weight=5.0),
    ("ade20k", "diffusion"): Rates(lr=3e-4),
    ("canny", "cpo"): Rates(lr=3e-4, beta=100.0),
    ("canny", "dpo"): Rates(lr=1e-4, beta=500.0),
    ("canny", "reward"): Rates(lr=3e-4, reward_weight=50.0),
    ("canny", "diffusion"): Rates(lr=3e-5),
}
