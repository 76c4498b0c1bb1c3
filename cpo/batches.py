"""Training batches. Every draw is keyed by (seed, step, position), so neither the number of
processes, the micro-batch size nor a restart changes what is learned."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpo.backbones.base import Backbone, Noisy
from cpo.backbones.cache import Caches
from cpo.data.dataset import Data, prefetch
from cpo.data.examples import Example, detect_conditions
from cpo.images import to_tensor
from cpo.tasks.base import Label

ORDER, STEP, NOISE, REPLACEMENT = 1, 2, 3, 4  # Separate random streams.


class Draw(NamedTuple):
    """The random inputs of Eq. 1."""

    epsilon: Tensor  # (B, ...), shaped like the latents.
    t: Tensor  # (B,)


@dataclass
class Batch:
    """A micro-batch on the device.

    Pictures are (B, 3, H, W) in [0, 1]. Where the data has no loser of a kind, it is the winner again.
    """

    image: Tensor  # I; in DPO's pairs, the winner.
    losing_image: Tensor
    condition: Tensor  # c; in CPO's triplets, c^w.
    losing_condition: Tensor
    prompts: list[str]
    text: list[Tensor]  # The prompts, encoded.
    vae_noise: Tensor
    draw: Draw  # ε and t.
    fresh_draw: Draw  # Eq. 11's ε' and t'.
    labels: list[Label]
    keys: list[int]  # The images' keys, for the list of what a ControlNet has seen.
    indices: list[int]  # The rows of the data.
    step: int
    step_t: Tensor  # t of the whole step, over all processes, on the CPU.
    positions: range  # Where this batch lies in it.
    frozen: list[Any] | None = field(default=None, init=False)  # The objective's frozen passes, if they ran ahead.

    def at_small_t(self, limit: int) -> tuple[list[int], float]:
        """Which examples have t ≤ limit, and the share of the whole step's that do, over all ranks."""
        is_small = self.step_t <= limit
        return [i for i, position in enumerate(self.positions) if is_small[position]], is_small.float().mean().item()

    def noisy(self, backbone: Backbone) -> Noisy:
        """Eq. 1 for the image: x_t, at this batch's ε and t."""
        return backbone.noisy(backbone.encode(self.image, self.vae_noise), *self.draw, self.text)

    def noisy_loser(self, backbone: Backbone) -> Noisy:
        """The same for DPO's losing image."""
        return replace(self, image=self.losing_image).noisy(backbone)

    def noisy_twice(self, backbone: Backbone) -> tuple[Noisy, Noisy]:
        """Eq. 1 for the image at ε and t, and also at ε' and t', in one pass of the backbone."""
        x_0, size = backbone.encode(self.image, self.vae_noise), len(self.image)
        epsilon, t = (torch.cat(pair) for pair in zip(self.draw, self.fresh_draw, strict=True))
        both = backbone.noisy(torch.cat([x_0, x_0]), epsilon, t, [torch.cat([part, part]) for part in self.text])
        return both.rows(slice(size)), both.rows(slice(size, None))


class MicroBatch(NamedTuple):
    """Which examples go through the models together: some positions of one step's global batch."""

    step: int
    positions: range
    batch_size: int


@lru_cache(maxsize=4)
def order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, ORDER, epoch]).permutation(count)


def example_at(data: Data, seed: int, position: int) -> Example:
    """The run's `position`-th example. Another takes a bad row's place, so every batch is full."""
    epoch, offset = divmod(position, data.count)
    example = data.read_for_training(int(order(seed, epoch, data.count)[offset]))
    replacements = np.random.default_rng([seed, REPLACEMENT, position])
    while example is None:
        example = data.read_for_training(int(replacements.integers(data.count)))
    return example


def draw_noise(seed: int, part: MicroBatch, shape: tuple[int, ...]) -> Tensor:
    """(3, B, *shape): for the VAE, then ε and ε'."""
    streams = (np.random.default_rng([seed, NOISE, part.step, position]) for position in part.positions)
    return torch.from_numpy(np.stack([rng.standard_normal((3, *shape), np.float32) for rng in streams], 1))


def collate(
    examples: list[Example],
    backbone: Backbone,
    part: MicroBatch,
    prompt_dropout: float = 0.0,
    caches: Caches | None = None,
) -> Batch:
    """The examples on the device, with the noise and timesteps of their positions."""
    device, seed = backbone.device, backbone.s.seed
    uniform = torch.from_numpy(np.random.default_rng([seed, STEP, part.step]).random((3, part.batch_size)))
    step_t = backbone.timesteps(uniform[:2])
    t, fresh_t = step_t[:, part.positions].to(device, non_blocking=True)
    vae_noise, epsilon, fresh_epsilon = draw_noise(seed, part, backbone.latent_shape).to(device, non_blocking=True)
    dropped = (uniform[2, part.positions] < prompt_dropout).tolist()
    prompts = ["" if drop else example.prompt for example, drop in zip(examples, dropped, strict=True)]

    def loser(pictures: list[np.ndarray | None], winner: Tensor) -> Tensor:
        present = [picture for picture in pictures if picture is not None]
        return to_tensor(present, device) if present else winner

    image = to_tensor([example.image for example in examples], device)
    condition = to_tensor([example.c for example in examples], device)
    losing_image = loser([example.losing_image for example in examples], image)
    indices = [example.index for example in examples]
    if caches:
        caches.assign(backbone, indices, image, losing_image)
        text = caches.text(backbone, indices, prompts)
    else:
        text = backbone.text(prompts)
    return Batch(
        image=image,
        losing_image=losing_image,
        condition=condition,
        losing_condition=loser([example.losing_condition for example in examples], condition),
        prompts=prompts,
        text=text,
        vae_noise=vae_noise,
        draw=Draw(epsilon, t),
        fresh_draw=Draw(fresh_epsilon, fresh_t),
        labels=[example.label for example in examples],
        keys=[example.key for example in examples],
        indices=indices,
        step=part.step,
        step_t=step_t[0],
        positions=part.positions,
    )


def stream(
    data: Data,
    backbone: Backbone,
    parts: Iterable[MicroBatch],
    prompt_dropout: float = 0.0,
    caches: Caches | None = None,
) -> Generator[Batch, None, None]:
    """The tensors of each micro-batch. Steps count from 1; step 0 serves measurements before training."""

    def read(part: MicroBatch) -> tuple[MicroBatch, list[Example]]:
        first = max(part.step - 1, 0) * part.batch_size
        return part, [example_at(data, backbone.s.seed, first + position) for position in part.positions]

    for part, examples in prefetch(read, parts):
        detect_conditions(data.task, examples)
        batch = collate(examples, backbone, part, prompt_dropout, caches)
        if caches:
            caches.write()
        yield batch
