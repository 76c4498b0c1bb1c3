"""Stage 3: sample, detect, score, compare. All models get the same prompts and the same noise.

python evaluate.py --task pose --controlnet start runs/pose/cpo/controlnet
"""

import math
from dataclasses import dataclass, field

import numpy as np

from cpo import presets, report
from cpo.commands import cli
from cpo.data.dataset import chunks
from cpo.data.examples import Example
from cpo.errors import require
from cpo.evaluation import verdict
from cpo.evaluation.export import export
from cpo.evaluation.job import RESUME_POLICY, Evaluation
from cpo.evaluation.methods import Method, by_row, row_of, shift_between
from cpo.metrics import bootstrap, scoring
from cpo.metrics.quality import Quality, mean_colour
from cpo.metrics.scoring import Scores
from cpo.runtime import runs
from cpo.settings import EvaluationOptions, Json
from cpo.tasks import Task

Resampled = dict[str, np.ndarray]  # Each of a task's scores: on the prompts, then on each resample of them.
ORIGINAL_PIXELS = 2**24  # The most that are decoded at once: one photograph from a phone, or 64 images of 512 px.


@dataclass(frozen=True, kw_only=True)
class Settings(EvaluationOptions):
    """Score ControlNets, or any method's images, for controllability, FID and CLIP."""

    labels: list[str] = field(default_factory=list)
    """A name for each --controlnet, then each --generated. Several with one name are seeds, and share a row."""

    def check(self) -> None:
        super().check()
        for name in self.controlnet:
            presets.controlnet(self, name)
        count = len(self.controlnet) + len(self.generated)
        require(len(self.labels) in (0, count), f"Give --labels one name for each of the {count} models.")

    def unused(self) -> set[str]:
        return super().unused() | presets.unused(self)


def measure(method: Method, examples: list[Example], task: Task, quality: Quality, samples: int) -> None:
    """Add these examples to the method's scores."""
    # Sample. Pictures are saved as they are made, so a metric that fails below costs no generation.
    sampled = [method.pictures(examples, sample) for sample in range(samples)]
    for pictures in sampled:
        # Detect, and score each picture against the condition that it was asked to follow.
        control = scoring.control(task, examples, pictures)
        method.scores.add(examples, control, quality.measure(pictures, [example.prompt for example in examples]))
        for example, picture in zip(examples, pictures, strict=True):
            method.colours.setdefault(example.index, []).append(mean_colour(picture))


def measure_real(real: Scores, examples: list[Example], task: Task, quality: Quality) -> None:
    """The judge's score on the real images is the oracle. FID sees them at their own size."""
    largest = max(math.prod(example.size) for example in examples)
    at_once = max(1, ORIGINAL_PIXELS // largest)
    for part in map(list, chunks(examples, at_once)):
        originals = [np.array(task.framed(example.original)) for example in part]
        real.add(part, scoring.oracle(task, part), quality.measure(originals))


def error_reduction(score: np.ndarray, baseline: np.ndarray, oracle: np.ndarray, higher_is_better: bool) -> np.ndarray:
    """Section 4.1: the error rate is the distance to the oracle. In percent; NaN if the baseline has no error."""
    has_error = baseline < oracle if higher_is_better else baseline > oracle
    return 100 * (score - baseline) / np.where(has_error, oracle - baseline, np.nan)


def compare(task: Task, scores: Resampled, baseline: Resampled, oracle: Resampled, prompts: int) -> Json:
    """Each score, its difference from the baseline's, and the error reduction, with paired intervals."""
    row: Json = {}
    for key, score in scores.items():
        reduction = error_reduction(score, baseline[key], oracle[key], task.higher_is_better)
        row |= bootstrap.estimate(key, score, prompts, limit=task.perfect)
        row |= bootstrap.estimate(report.derived(key, "difference"), score - baseline[key], prompts)
        row |= bootstrap.estimate(report.derived(key, "error_reduction"), reduction, prompts)
    return row


def mean_over_seeds(seeds: list[Resampled]) -> Resampled:
    return {key: np.mean([scores[key] for scores in seeds], axis=0) for key in seeds[0]}


def summarise(task: Task, methods: list[Method], real: Scores, s: Settings) -> Json:
    """One row for each label and setting. The first row at each CFG scale is that scale's baseline."""
    prompts = len(real.control)
    weights = bootstrap.weights(prompts, s.seed)  # The same resamples for every method, so differences are paired.
    oracle = real.of_task(task, weights)

    baselines: dict[float | None, Resampled] = {}
    groups = by_row(methods)  # For each row, its seeds.
    first_row = groups[0]  # Colour shifts are measured from its images.
    rows, rankings = [], []
    for seeds in groups:
        each = [method.scores.of_task(task, weights) for method in seeds]
        scores = mean_over_seeds(each)
        cfg = seeds[0].setting.cfg
        if cfg is None:  # Another method's images have no CFG scale, and are held against the first row.
            cfg = methods[0].setting.cfg
        baseline = baselines.setdefault(cfg, scores)

        models = [
            method.describe(real, first_row) | compare(task, own, baseline, oracle, prompts)
            for method, own in zip(seeds, each, strict=True)
        ]
        row = row_of(models, compare(task, scores, baseline, oracle, prompts))
        rows.append(row | {"colour_shift": shift_between(seeds, first_row)})
        rankings.append(scores[task.ranking])

    # Ours: more control counts only if the images are no worse, and if no free setting gives as much.
    for row in rows:
        row["over_budget"] = verdict.over_budget(row, rows[0], s)
    verdicts = verdict.decide(task, rows, rankings, prompts)
    oracles = {key: float(values[0]) for key, values in oracle.items()}
    return {"oracle": oracles["score"], "oracles": oracles, "rows": rows, "verdicts": verdicts}


def main(s: Settings) -> Json:
    """Returns what results.json holds; with --export, the number of prompts."""
    if s.export:
        return export(s)
    with runs.start(RESUME_POLICY, s) as run, Evaluation(run, s, s.labels) as evaluation:
        task, real = evaluation.data.task, Scores()
        for examples in evaluation.batches():
            for method in evaluation.methods:
                measure(method, examples, task, evaluation.quality, s.samples)
            measure_real(real, examples, task, evaluation.quality)
        real = evaluation.gather(real)
        return run.world.on_first(lambda: evaluation.report(summarise(task, evaluation.methods, real, s)))


def defaults(choice: presets.Choice) -> Settings:
    return Settings(**presets.for_evaluation(choice))


STAGE = cli.Stage("evaluate", defaults, main)

if __name__ == "__main__":
    STAGE.command()
