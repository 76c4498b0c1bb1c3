"""Scores of generated images during training. Preference losses look flat while they work; these do not."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F

from cpo import images
from cpo.backbones import Backbone
from cpo.data.dataset import Data, chunks
from cpo.data.examples import Example, with_usable_conditions
from cpo.errors import UserError, require
from cpo.metrics import bootstrap, scoring
from cpo.metrics.quality import Quality, frechet_distance, mean_colour
from cpo.models import Model
from cpo.runtime.distributed import World
from cpo.settings import TrainingOptions
from cpo.tasks import Task
from cpo.tasks.base import Statistics

BATCH = 32
SHOWN = 4  # Examples in the picture.
NEGLIGIBLE = 0.005  # A loss of less than this share of the score is never clear,
GROSS = 0.05  # and one of more than this always is.


@dataclass
class Candidate:
    """One set of weights, and how it validated."""

    step: int
    blend: float  # The share of the way from the start's weights to those of the step.
    values: dict[str, float]  # The task's scores, FID where it is measured, and patch_fid.
    by_example: dict[str, float]  # Signed so that higher is better.
    colour: list[float]  # The images' mean L, a and b.

    def merit(self, task: Task) -> float:
        return self.values[task.ranking] if task.higher_is_better else -self.values[task.ranking]

    def gain_over(self, other: "Candidate") -> tuple[float, float, float]:
        """The mean gain an example, and the ends of its 95% interval."""
        shared = self.by_example.keys() & other.by_example.keys()
        gains = np.array([self.by_example[name] - other.by_example[name] for name in sorted(shared)])
        if len(gains) < 2:
            return float(gains.sum()), -np.inf, np.inf
        weights = bootstrap.weights(len(gains), seed=0)
        return float(gains.mean()), *bootstrap.interval(weights @ gains / weights.sum(1), len(gains))

    def is_clearly_worse(self, other: "Candidate") -> bool:
        """A gross loss counts whatever its interval, which is wide on few images."""
        gain, _, high = self.gain_over(other)
        score = abs(np.mean(list(other.by_example.values())))
        return bool(-gain > np.clip(high - gain, NEGLIGIBLE * score, GROSS * score))


class Look(NamedTuple):
    """What the measures of quality need of one image."""

    features: np.ndarray  # For FID; empty where it is not measured.
    patches: np.ndarray
    colour: np.ndarray


class Generation(NamedTuple):
    """What is kept of one generated image."""

    example: int
    control: Statistics
    look: Look


def latent_patches(backbone: Backbone, pictures: list[np.ndarray]) -> list[np.ndarray]:
    """For each picture, about 256 patches of 3 x 3 latent pixels, one a row.

    Their Fréchet distance between real and generated images is `patch_fid`: a measure of colour and
    texture that needs few images, and no model but the VAE.
    """

    def encode(part: list[np.ndarray]) -> list[np.ndarray]:
        latents = backbone.encode(images.to_tensor(part, backbone.device), 0.0)
        return list(F.unfold(latents, 3, stride=max(1, latents.shape[-1] // 16)).mT.cpu().numpy())

    return backbone.decoding.map(encode, pictures)


class Validation:
    """Generates from the first rows of `data`, always with the same noise, and scores the images."""

    def __init__(self, data: Data, s: TrainingOptions, world: World, is_held_out: bool) -> None:
        self.data, self.s, self.world, self.task, self.is_held_out = data, s, world, data.task, is_held_out
        self.task.model(self.task.judge)
        self.count = min(data.count, s.val_limit)
        self.keys = set(data.twin_keys)  # Of the pictures scored, and of their twins.
        try:
            self.quality = Quality(s.fid_model if s.publish == "best" else "none", "none", world.device, s.resolution)
        except UserError as error:
            raise UserError(f"{error} This is validation's --fid-model; `--fid-model none` does without.") from None
        self.real: dict[int, Look] = {}

        examples = data.examples(world.for_this_rank(range(self.count)))
        if data.kind != "images":  # A drawn condition cannot be scored against, so it is detected again.
            examples = [replace(example, condition=None) for example in examples]
        self.examples = with_usable_conditions(self.task, examples)

    def requests(self, trained_on: Collection[int]) -> list[Example]:
        """What this rank generates. To choose a model on few pictures, each is repeated with other noise."""
        examples = [example for example in self.examples if not (self.is_held_out and example.key in trained_on)]
        repeats = self.s.val_limit // self.count if self.s.publish == "best" else 1
        return [replace(one, index=repeat * self.count + one.index) for repeat in range(repeats) for one in examples]

    def looks(self, backbone: Backbone, pictures: list[np.ndarray]) -> list[Look]:
        features = self.quality.measure(pictures).features or [np.empty(0)] * len(pictures)
        return list(map(Look, features, latent_patches(backbone, pictures), map(mean_colour, pictures)))

    def score(
        self, model: Model, step: int, blend: float, trained_on: Collection[int]
    ) -> tuple[Candidate, list[list[np.ndarray]]]:
        """Also returns the first examples' real image, condition and generated image."""
        made: dict[int, Generation] = {}
        shown: dict[int, list[np.ndarray]] = {}
        if not self.real:
            for examples in map(list, chunks(self.examples, BATCH)):
                looks = self.looks(model.backbone, [example.image.copy() for example in examples])
                self.real |= {example.index: look for example, look in zip(examples, looks, strict=True)}
            self.real = self.world.merge(self.real)
        for examples in map(list, chunks(self.requests(trained_on), BATCH)):
            pictures = model.generate(examples, 0, self.s.cfg)
            control, looks = scoring.control(self.task, examples, pictures), self.looks(model.backbone, pictures)
            for i, (example, picture) in enumerate(zip(examples, pictures, strict=True)):
                made[example.index] = Generation(example.index % self.count, control[i], looks[i])
                self.keys.add(example.key)
                if len(shown) < SHOWN:
                    shown[example.index] = [example.image, example.c, picture]
        self.keys = set().union(*self.world.gather(self.keys))
        generations = list(self.world.merge(made).values())
        return self.summarise(generations, step, blend), list(self.world.merge(shown).values())[:SHOWN]

    def summarise(self, generations: list[Generation], step: int, blend: float) -> Candidate:
        require(
            generations,
            f"Every row of the validation data, {self.data.s.data}, is trained on or has no condition. "
            "Give --val-data other pictures, or none.",
        )
        task, control = self.task, dict[int, list[Statistics]]()
        for one in generations:
            control.setdefault(one.example, []).append(one.control)
        values = {name: float(value[0]) for name, value in scoring.Scores(control).of_task(task).items()}
        real_features, real_patches, _ = zip(*(self.real[index] for index in control), strict=True)
        features, patches, colours = zip(*(one.look for one in generations), strict=True)
        if self.quality.fid and len(control) > 1:
            values["fid"] = frechet_distance(np.array(real_features), np.array(features))
        values["patch_fid"] = frechet_distance(np.concatenate(real_patches), np.concatenate(patches))

        sign = 1 if task.higher_is_better else -1
        by_example = {str(i): sign * float(np.mean(list(map(task.score_one, own)))) for i, own in control.items()}
        return Candidate(step, blend, values, by_example, np.mean(colours, axis=0).tolist())
