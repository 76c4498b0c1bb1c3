"""What a task must know: how to read, detect, draw, score and differentiate its condition."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cpo import hub, images
from cpo.data.source import CONDITION_COLUMNS, Row, Source

if TYPE_CHECKING:
    from cpo.settings import Common


class Task(ABC):
    """A label is the task's own form of a condition, at the run's resolution. `draw` makes it a picture."""

    metric: str  # The name of "score".
    ranking = "score"  # Which of the scores orders DPO's candidates.
    higher_is_better = True
    columns: tuple[str, ...] = ()  # Where data keeps this task's labels.
    libraries: tuple[str, ...] = ()  # Whose versions move the score, beyond the usual ones.
    discrete = False  # Whether resizing must not blend values.
    redetect_winners = False  # Whether stored conditions would look different from detected ones.

    def __init__(self, s: "Common", source: Source, device: torch.device) -> None:
        self.s, self.device, self.size, self.judge = s, device, s.resolution, s.judge
        self.column = source.column([*self.columns, *CONDITION_COLUMNS], s.condition_column)
        self.models: dict[str, Any] = {}

    def model(self, name: str) -> Any:
        if name not in self.models:
            self.models[name] = self.load(name)
        return self.models[name]

    def read(self, row: Row, shape: tuple[int, int]) -> tuple[Any, Any]:
        """A row's label, and the judge's target if that differs. None for what the row lacks."""
        cell = row.get(self.column or "")
        return (None, None) if cell is None or (isinstance(cell, str) and not cell) else self.parse(cell, shape)

    @torch.no_grad()
    def detect(self, pictures: list[np.ndarray], model: str) -> list[Any]:
        """R in the paper: uint8 pictures to labels."""
        return self.find(images.to_tensor(pictures, self.device), self.model(model))

    @abstractmethod
    def load(self, name: str) -> Any:
        """A detector, on the device."""

    @abstractmethod
    def parse(self, cell: Any, shape: tuple[int, int]) -> tuple[Any, Any]:
        """As `read`, for a cell that is there. `shape` is the picture's own width and height."""

    @abstractmethod
    def find(self, pictures: Tensor, model: Any) -> list[Any]:
        """(B, 3, H, W) in [0, 1] to labels."""

    @abstractmethod
    def draw(self, label: Any) -> Image.Image:
        """The one renderer of winners and losers, in the smallest exact mode."""

    @abstractmethod
    def compare(self, targets: list[Any], found: list[Any]) -> list[Any]:
        """For each image, the statistics that `score` needs."""

    def score(self, statistics: list[list[Any]], weights: np.ndarray) -> dict[str, np.ndarray]:
        """statistics[prompt][sample] to one score per row of weights (R, prompts): the bootstrap's counts."""
        return {"score": weighted_mean([np.mean(samples) for samples in statistics], weights)}

    def score_one(self, statistics: Any) -> float:
        """One image's `ranking` score."""
        return float(self.score([[statistics]], np.ones((1, 1)))[self.ranking][0])

    def reward(self, model: Any, estimates: Tensor, real: Tensor, labels: list[Any]) -> tuple[Tensor, Tensor]:
        """For ControlNet++: the reward model's differentiable output on the estimates, and its target."""
        raise NotImplementedError

    def usable(self, label: Any, target: Any) -> bool:
        """Whether there is anything to follow."""
        return True

    def loser(self, winner: Any, found: Any) -> Any:
        return found

    def misses(self, target: Any, found: Any) -> np.ndarray:
        """White where both agree, red where the target was missed, blue where something else was found."""
        wanted, got = (np.asarray(self.draw(label).convert("RGB")).max(2) for label in (target, found))
        both = np.minimum(wanted, got)
        return np.stack([wanted, both + (got - both) // 2, got], 2)

    def hashes(self) -> dict[str, str]:
        return {name: hub.sha256(name) for name in self.models}

    def protocol(self) -> dict[str, Any]:
        """Constants that move the score."""
        return {}

    def caveats(self) -> list[str]:
        """Why this task's score may not be comparable with the paper's."""
        return []


def weighted_mean(values: list[Any], weights: np.ndarray) -> np.ndarray:
    return np.asarray(weights @ np.array(values, float) / weights.sum(1))
