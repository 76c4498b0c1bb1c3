"""The pictures that a miniature is trained on: drawn scenes, or augmented views of any photographs."""

from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

from cpo.miniature import scenes

COUNT = 60_000  # Pictures held in memory.


@dataclass
class Corpus:
    """The images and prompts that a miniature is pretrained on."""

    pictures: Tensor  # uint8 (N, 64, 64, 3)
    prompts: list[str]
    labels: dict[str, Tensor] = field(default_factory=dict)  # Only the scenes have any.

    def __len__(self) -> int:
        return len(self.prompts)

    def pixels(self, indices: Tensor) -> Tensor:
        """(B, 3, 64, 64) in [0, 1]."""
        return self.pictures[indices].permute(0, 3, 1, 2) / 255


def of_scenes() -> Corpus:
    rows = [scenes.scene("train", index) for index in range(COUNT)]

    def column(name: str) -> Tensor:
        return torch.from_numpy(np.stack([row[name] for row in rows]))

    labels = {"keypoints": column("keypoints"), "seg_map": column("seg_map")}
    return Corpus(column("image"), [row["prompt"] for row in rows], labels)


def view(photograph: Image.Image, rng: np.random.Generator) -> Image.Image:
    """A random square crop, mirrored half of the time, in a slightly different light."""
    side = rng.uniform(0.67, 1.0) * min(photograph.size)
    left = rng.uniform(0, photograph.width - side)
    top = rng.uniform(0, photograph.height - side)
    box = (left, top, left + side, top + side)
    picture = photograph.resize((scenes.SIZE, scenes.SIZE), Image.Resampling.BICUBIC, box)
    if rng.random() < 0.5:
        picture = ImageOps.mirror(picture)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        picture = enhancer(picture).enhance(rng.uniform(0.9, 1.1))
    return picture


def of_photographs(photographs: list[Image.Image], prompts: list[str]) -> Corpus:
    rng = np.random.default_rng(0)
    chosen = rng.permutation(COUNT) % len(photographs)
    views = np.stack([np.asarray(view(photographs[index], rng)) for index in chosen])
    return Corpus(torch.from_numpy(views), [prompts[index] for index in chosen])
