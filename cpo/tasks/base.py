"""What a task must know: how to read, detect, draw, score and differentiate its condition."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from cpo import images
from cpo.columns import CONDITION_COLUMNS, Cell, Row, find_column
from cpo.errors import BadLabel
from cpo.runtime import hub, memory
from cpo.runtime.hub import Network
from cpo.settings import Json, TaskOptions

# Each task chooses these two types for itself.
type Label = Any  # Its form of a condition, at the run's resolution: keypoints, class ids or a map.
type Statistics = Any  # What `compare` finds for one image.

# Detectors that plug-ins add, by the name that --detector and --judge take. Given the device, each
# returns a function from pictures, (B, 3, H, W) in [0, 1], to the task's labels.
DETECTORS: dict[str, Callable[[torch.device], Callable[[Tensor], list[Label]]]] = {}


class Task(ABC):
    """One kind of condition: how it is read, detected, drawn and scored."""

    metric: str  # The name of "score".
    ranking = "score"  # Which of the scores tells one image from another.
    names: dict[str, str] = {}  # Of any further scores.
    higher_is_better = True
    perfect: float | None = None  # The score that nothing can beat, if there is one.
    reads: tuple[str, ...] = ()  # Of --label-ids and --snap-colours.
    columns: tuple[str, ...] = ()  # Where data keeps this task's labels.
    drawn_column = ""  # Where published data keeps the condition as its authors drew it.
    libraries: tuple[str, ...] = ()  # Whose versions move the score, beyond the usual ones.
    discrete = False  # Whether resizing must not blend values.
    redetect_winners = False  # Whether stored conditions would look different from detected ones.

    def __init__(self, s: TaskOptions, device: torch.device) -> None:
        self.s, self.device, self.size, self.judge = s, device, s.resolution, s.judge
        self.column: str | None = None
        self.models: dict[str, Network] = {}
        self.parts = memory.for_detection(device, s.resolution)

    def reading(self, s: TaskOptions, columns: list[str]) -> Self:
        """This task, with the same detectors, for data that has these columns."""
        task = copy.copy(self)
        task.s = s
        task.find_columns(columns)
        return task

    def find_columns(self, columns: list[str]) -> None:
        self.column = find_column(columns, [*self.columns, *CONDITION_COLUMNS], self.s.condition_column)

    def columns_read(self) -> list[str | None]:
        return [self.column]

    def model(self, name: str) -> Network:
        if name not in self.models:
            self.models[name] = DETECTORS[name](self.device) if name in DETECTORS else self.load(name)
        return self.models[name]

    def read(self, row: Row, shape: tuple[int, int]) -> tuple[Label, Label]:
        """A row's label, and the judge's target if that differs. None for what the row lacks."""
        cell = row.get(self.column or "")
        if cell is None or (isinstance(cell, str) and not cell):
            return None, None
        return self.parse(cell, shape)

    def framed(self, picture: Image.Image) -> Image.Image:
        """What the run sees of a picture, at its own scale."""
        return images.centre(picture) if self.s.crop else picture

    def picture(self, cell: Cell, shape: tuple[int, int]) -> Image.Image:
        """For `parse`: a label that is stored as a picture, at its own scale, and cropped as its image is."""
        if isinstance(cell, Path) and cell.suffix.lower() in images.RAW_SUFFIXES:
            raise BadLabel(
                f"its condition is a {cell.suffix} file, whose range is unknown. Save conditions as 8-bit PNG (for "
                "depth, with white for near), or give --condition-column none to detect them"
            )
        image = images.decode(cell)
        images.check_shape(image.size, shape)
        self.check(image)
        return images.centre(image, shape) if self.s.crop else image

    def check(self, image: Image.Image) -> None:  # noqa: B027
        """Raise BadLabel for a stored picture that would be misread."""

    @torch.no_grad()
    def detect(self, pictures: list[np.ndarray], model: str) -> list[Label]:
        """R in the paper: uint8 pictures to labels."""
        detector = self.model(model)

        def at_once(part: list[np.ndarray]) -> list[Label]:
            batch = images.to_tensor(part, self.device)
            return detector(batch) if model in DETECTORS else self.find(batch, detector)

        return self.parts.map(at_once, pictures)

    @abstractmethod
    def load(self, name: str) -> Network:
        """A detector, on the device."""

    @abstractmethod
    def parse(self, cell: Cell, shape: tuple[int, int]) -> tuple[Label, Label]:
        """As `read`, for a cell that is there. `shape` is the picture's own width and height."""

    @abstractmethod
    def find(self, pictures: Tensor, model: Network) -> list[Label]:
        """(B, 3, H, W) in [0, 1] to labels."""

    @abstractmethod
    def draw(self, label: Label) -> Image.Image:
        """The one renderer of winners and losers, in the smallest exact mode."""

    @abstractmethod
    def compare(self, targets: list[Label], found: list[Label]) -> list[Statistics]:
        """For each image, the statistics that `score` needs."""

    def score(self, statistics: list[list[Statistics]], weights: np.ndarray) -> dict[str, np.ndarray]:
        """statistics[prompt][sample] to one score per row of weights (R, prompts): the bootstrap's counts."""
        return {"score": weighted_mean([np.mean(samples) for samples in statistics], weights)}

    def name_of(self, key: str) -> str:
        """What to print for one of the scores."""
        return self.metric if key == "score" else self.names.get(key, key)

    def score_one(self, statistics: Statistics) -> float:
        """One image's `ranking` score."""
        return float(self.score([[statistics]], np.ones((1, 1)))[self.ranking][0])

    def reward(self, model: Network, estimates: Tensor, real: Tensor, labels: list[Label]) -> tuple[Tensor, Tensor]:
        """For ControlNet++: the reward model's differentiable output on the estimates, and its target."""
        raise NotImplementedError

    def sample_reward(
        self, model: Network, samples: Tensor, real: Tensor, labels: list[Label]
    ) -> tuple[Tensor, Tensor]:
        """The same for generated images, which share only their labels with the real ones."""
        return self.reward(model, samples, real, labels)

    def usable(self, label: Label, target: Label) -> bool:
        """Whether there is anything to follow."""
        return True

    def loser(self, winner: Label, found: Label) -> Label:
        return found

    def misses(self, target: Label, found: Label) -> np.ndarray:
        """White where both agree, red where the target was missed, blue where something else was found."""
        wanted, got = (np.asarray(self.draw(label).convert("RGB")).max(2) for label in (target, found))
        both = np.minimum(wanted, got)
        return np.stack([wanted, both + (got - both) // 2, got], 2)

    def hashes(self) -> dict[str, str]:
        """Of the detectors' weights."""
        return {name: hub.sha256(name) for name in self.models if name not in DETECTORS}

    def protocol(self) -> Json:
        """Constants that move the score."""
        return {}

    def disagreement(self, pictures: list[np.ndarray], labels: list[Label]) -> str:
        """A warning if the judge does not find these real pictures' labels in them. A label is None if not stored."""
        return ""

    def caveats(self) -> list[str]:
        """Why this task's score may not be comparable with the paper's."""
        return []


def weighted_mean(values: ArrayLike, weights: np.ndarray) -> np.ndarray:
    return np.asarray(weights @ np.array(values, float) / weights.sum(1))
