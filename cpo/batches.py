"""Training batches. Every draw is keyed by (seed, step, position), so neither the number of
processes, the micro-batch size nor a restart changes what is learned."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpo.backbones import Backbone
from cpo.data.examples import Data, Example, prefetch
from cpo.images import to_tensor

ORDER, STEP, NOISE, REPLACEMENT = 1, 2, 3, 4  # Separate random streams.


@dataclass
class Batch:
    """In a list of two, the winner is first."""

    images: list[Tensor]  # (B, 3, H, W) in [0, 1]
    conditions: list[Tensor]
    labels: list[Any]
    text: list[Tensor]
    vae_noise: Tensor
    noise: Tensor  # (2, B, ...): ε, and the ε' of Eq. 11
    t: Tensor  # (2, B): t and t'
    step_t: Tensor  # t of the whole step, over all processes, on the CPU
    positions: range  # where this batch lies in it


@lru_cache(maxsize=4)
def order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, ORDER, epoch]).permutation(count)


def example_at(data: Data, seed: int, position: int) -> Example:
    """The run's `position`-th example. Another takes a bad row's place, so every batch is full."""
    epoch, offset = divmod(position, data.count)
    example = data.read(int(order(seed, epoch, data.count)[offset]))
    replacements = np.random.default_rng([seed, REPLACEMENT, position])
    while example is None:
        example = data.read(int(replacements.integers(data.count)))
    return example


def draw_noise(seed: int, step: int, positions: range, shape: tuple[int, ...]) -> Tensor:
    """(3, B, *shape): for the VAE, then ε and ε'."""
    streams = (np.random.default_rng([seed, NOISE, step, position]) for position in positions)
    return torch.from_numpy(np.stack([rng.standard_normal((3, *shape), np.float32) for rng in streams], 1))


def collate(
    examples: list[Example], backbone: Backbone, step: int, positions: range, size: int, dropout: float
) -> Batch:
    """The examples at `positions` of a step of `size`, on the device."""
    device, seed = backbone.device, backbone.s.seed
    uniform = torch.from_numpy(np.random.default_rng([seed, STEP, step]).random((3, size)))
    t = backbone.timesteps(uniform[:2])
    prompts = [e.prompt if u >= dropout else "" for e, u in zip(examples, uniform[2, positions].tolist(), strict=True)]
    noise = draw_noise(seed, step, positions, backbone.latent_shape).to(device, non_blocking=True)
    return Batch(
        images=[to_tensor(same, device) for same in zip(*(e.images for e in examples), strict=True)],
        conditions=[to_tensor(same, device) for same in zip(*(e.conditions for e in examples), strict=True)],
        labels=[example.label for example in examples],
        text=backbone.text(prompts),
        vae_noise=noise[0],
        noise=noise[1:],
        t=t[:, positions].to(device, non_blocking=True),
        step_t=t[0],
        positions=positions,
    )


def stream(
    data: Data, backbone: Backbone, steps: Iterable[int], parts: list[range], size: int, dropout: float
) -> Generator[Batch, None, None]:
    """For each step (counted from 1), this process's `parts` of the global batch."""

    def read(work: tuple[int, range]) -> tuple[int, range, list[Example]]:
        step, positions = work
        return step, positions, [example_at(data, backbone.s.seed, (step - 1) * size + i) for i in positions]

    for step, positions, examples in prefetch(read, ((step, part) for step in steps for part in parts)):
        data.detect_missing(examples)
        yield collate(examples, backbone, step, positions, size, dropout)
