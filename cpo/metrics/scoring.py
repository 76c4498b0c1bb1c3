"""What is measured on images, kept by prompt and sample."""

from dataclasses import dataclass, field

import numpy as np

from cpo.data.examples import Example
from cpo.metrics.quality import Measured, frechet_distance
from cpo.runtime.distributed import World
from cpo.tasks import Task
from cpo.tasks.base import Statistics


def control(task: Task, examples: list[Example], pictures: list[np.ndarray]) -> list[Statistics]:
    """Detect the condition in each picture with the judge, and hold it against the one that was asked for."""
    return task.compare([example.target for example in examples], task.detect(pictures, task.judge))


def oracle(task: Task, examples: list[Example]) -> list[Statistics]:
    """The same for the real images. A condition that the judge itself found there need not be found again."""
    if task.judge == task.s.detector and all(example.is_detected for example in examples):
        return task.compare([example.target for example in examples], [example.label for example in examples])
    return control(task, examples, [example.image for example in examples])


@dataclass
class Scores:
    """One method's measurements: for each example's index, one entry a sample."""

    control: dict[int, list[Statistics]] = field(default_factory=dict)
    features: dict[int, list[np.ndarray]] = field(default_factory=dict)
    clip: dict[int, list[float]] = field(default_factory=dict)  # Only of examples with a caption.

    def add(self, examples: list[Example], control: list[Statistics], quality: Measured) -> None:
        """One more sample of each example."""
        for i, example in enumerate(examples):
            self.control.setdefault(example.index, []).append(control[i])
            if quality.features is not None:
                self.features.setdefault(example.index, []).append(quality.features[i])
            if quality.clip is not None and example.prompt:
                self.clip.setdefault(example.index, []).append(quality.clip[i])

    def gathered(self, world: World) -> "Scores":
        return Scores(world.merge(self.control), world.merge(self.features), world.merge(self.clip))

    def of_task(self, task: Task, weights: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """The task's scores, for each row of the bootstrap's weights."""
        return task.score(list(self.control.values()), np.ones((1, len(self.control))) if weights is None else weights)

    def by_example(self, task: Task) -> dict[int, float]:
        """Each example's own score, on its first sample."""
        return {index: task.score_one(samples[0]) for index, samples in self.control.items()}

    def fid(self, real: "Scores") -> float | None:
        """As in the paper: the mean of one FID for each sample index."""
        if len(self.features) < 2:
            return None
        reference = np.array([samples[0] for samples in real.features.values()])
        by_sample = np.array(list(self.features.values())).swapaxes(0, 1)
        return float(np.mean([frechet_distance(reference, features) for features in by_sample]))

    def clip_score(self) -> float | None:
        return float(np.mean(list(self.clip.values()))) if self.clip else None
