"""A square condition may be its oblong picture squashed, or its centre. Their outlines tell which."""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from cpo import images

SIDE = 128
CHANCE = 0.2  # One picture's correlation may differ by this much for no reason.


class Fit(NamedTuple):
    """How well a condition's outlines follow the picture's, as a correlation, under each reading."""

    squashed: float
    cropped: float


def pixels(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BOX), float)


def detail(strength: np.ndarray) -> np.ndarray:
    band = ndimage.gaussian_filter(strength, 1.5) - ndimage.gaussian_filter(strength, 6)
    return np.asarray(band / max(np.linalg.norm(band), 1e-9))


def outlines(image: Image.Image) -> np.ndarray:
    return detail(np.sqrt(np.square(np.gradient(pixels(image), axis=(0, 1))).sum((0, 3))))


def fit(condition: np.ndarray, picture: Image.Image) -> Fit:
    """A condition of regions has outlines; one of lines is its own."""
    drawn = Image.fromarray(condition)
    forms = outlines(drawn), detail(pixels(drawn).mean(2))
    squashed, cropped = outlines(picture), outlines(images.centre(picture))
    return max((Fit(float((form * squashed).sum()), float((form * cropped).sum())) for form in forms), key=max)


def objection(fits: list[Fit], crop: bool) -> str:
    """Empty unless the other reading fits, and clearly better than ours. Of two that do not fit, neither wins."""
    if not fits:
        return ""
    squashed, cropped = np.mean(fits, 0)
    ours, other = (cropped, squashed) if crop else (squashed, cropped)
    if other - max(ours, 0) < max(0.05, CHANCE / len(fits) ** 0.5):
        return ""
    if crop:
        return "are whole pictures squashed to a square. Drop --crop, or resize them to their pictures' shape"
    return "are the central squares of their pictures. Give --crop"
