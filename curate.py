"""Stage 1: turn images into preference data.

python curate.py --task pose
torchrun --nproc_per_node=8 curate.py --task canny --data my_photos
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from cpo import presets
from cpo.columns import Row
from cpo.commands import cli, hints
from cpo.curation import job
from cpo.curation.image_reward import ImageReward
from cpo.curation.job import Counts, Curated
from cpo.data import inputs
from cpo.data.dataset import Data, chunks
from cpo.data.examples import Example, with_usable_conditions
from cpo.data.formats.shards import Columns
from cpo.errors import require
from cpo.models import Model
from cpo.report import for_a_terminal
from cpo.runtime import hub, runs
from cpo.settings import Common, check_hold_out
from cpo.tasks import Task


@dataclass(frozen=True, kw_only=True)
class Settings(Common):
    """Make CPO triplets (one generation each) or DPO pairs (twenty)."""

    objective: str
    """cpo or dpo."""
    controlnet: str = "start"
    """G in the paper. Also: start, plain, released."""
    cfg: float
    batch_size: int
    """Images sampled at once, on one rank."""
    shard_size: int
    """Source rows in each Parquet file. The ranks take the files in turn."""
    hold_out: float
    """The share of your data that is kept for validation and scoring, if it has no validation split. 0 for none."""
    candidates: int = 20
    """DPO: images generated for each prompt."""
    quality_model: str
    """DPO: ImageReward's weights, or none for no quality filter."""
    quality_gap: float = 0.2
    """DPO: how much higher the winner's ImageReward must be."""

    def check(self) -> None:
        super().check()
        self.at_least(1, "batch_size", "shard_size")
        self.at_least(2, "candidates")
        self.at_least(0, "cfg")
        check_hold_out(self.hold_out)

    def resolved(self) -> Self:
        saved = {} if "hold_out" in self.given else runs.settings_of_work(Path(self.out), RESUME_POLICY)
        hold_out = 0.0 if presets.is_published(self.data) else saved.get("hold_out", self.hold_out)
        return replace(self, controlnet=presets.controlnet(self, self.controlnet), hold_out=hold_out)

    def unused(self) -> set[str]:
        idle = {"judge", *DPO_FLAGS} - set(METHODS[self.objective].reads)
        return idle | presets.unused(self)


class Models(NamedTuple):
    """The frozen networks that make the pairs."""

    generator: Model  # G
    task: Task  # task.detect is R.
    quality: ImageReward | None


def cpo_triplets(models: Models, s: Settings, examples: list[Example], counts: Counts) -> list[Row]:
    """Section 3.2 and Fig. 1(b): one image, its true condition, and the condition that the model produced."""
    task = models.task

    # The winner. c^w = c, or R(I) where the data has no condition. The paper numbers this step 3.
    examples = with_conditions(task, examples, counts, again=task.redetect_winners)
    if not examples:
        return []
    c_w = [example.label for example in examples]

    # Step 1: Î = G(c^w).
    generated = models.generator.generate(examples, 0, s.cfg)

    # Step 2: c^l = R(Î).
    c_l = task.detect(generated, s.detector)
    job.count_scores(counts, task, task.compare(c_w, c_l))

    # Step 4: store (I, c^w, c^l). The other two are only previewed.
    rows = []
    for i, example in enumerate(examples):
        winner = task.draw(c_w[i])
        loser = task.draw(task.loser(c_w[i], c_l[i]))
        counts.update(generations=1, empty_losers=loser.getbbox() is None, equal_losers=loser == winner)
        triplet = row(example, image=example.file, winner=winner, loser=loser)
        rows.append(triplet | {"real": example.image, "generated": generated[i]})
    return rows


def dpo_pairs(models: Models, s: Settings, examples: list[Example], counts: Counts) -> list[Row]:
    """Fig. 1(a): the most and the least controllable of many images, if the winner also looks better."""
    task = models.task
    examples = with_conditions(task, examples, counts)
    if not examples:
        return []
    c = [example.label for example in examples]

    candidates = [models.generator.generate(examples, sample, s.cfg) for sample in range(s.candidates)]
    detected = (task.detect(pictures, s.detector) for pictures in candidates)
    statistics = [task.compare(c, found) for found in detected]
    scores = np.array([[task.score_one(one) for one in sample] for sample in statistics])  # (candidates, examples)
    merit = scores if task.higher_is_better else -scores
    counts.update(generations=scores.size)
    job.count_scores(counts, task, statistics[0])

    rows = []
    for i, example in enumerate(examples):
        best, worst = merit[:, i].argmax(), merit[:, i].argmin()
        if best == worst:
            counts.update(dropped_as_ties=1)
            continue
        winner, loser = candidates[best][i], candidates[worst][i]
        pair = row(
            example,
            condition=task.draw(c[i]),
            winner_image=Image.fromarray(winner),
            loser_image=Image.fromarray(loser),
            winner_score=scores[best, i],
            loser_score=scores[worst, i],
        )
        if models.quality:
            pair["winner_quality"], pair["loser_quality"] = models.quality(example.prompt, [winner, loser])
            if pair["winner_quality"] - pair["loser_quality"] < s.quality_gap:
                counts.update(dropped_for_quality=1)
                continue
        rows.append(pair)
    return rows


def with_conditions(task: Task, examples: list[Example], counts: Counts, again: bool = False) -> list[Example]:
    """Detect the conditions that the data lacks, and keep the examples that have something to follow."""
    kept = with_usable_conditions(task, examples, again)
    counts.update(no_condition=len(examples) - len(kept))
    return kept


def row(example: Example, **cells: object) -> Row:
    return {"id": example.id, "prompt": example.prompt, "key": example.key} | cells


class Method(NamedTuple):
    """A way to make pairs: its function, its columns, and the counts and flags that are its own."""

    make: Callable[[Models, Settings, list[Example], Counts], list[Row]]
    generations: int  # For one pair, by default.
    stored: Columns
    previewed: list[str]
    counted: tuple[str, ...]
    reads: tuple[str, ...] = ()


DPO_FLAGS = ("candidates", "quality_model", "quality_gap")
METHODS = {
    "cpo": Method(
        cpo_triplets,
        generations=1,
        stored=Columns(["image", "winner", "loser"], []),
        previewed=["real", "winner", "generated", "loser"],
        counted=("empty_losers", "equal_losers"),
    ),
    "dpo": Method(
        dpo_pairs,
        generations=20,
        stored=Columns(
            ["condition", "winner_image", "loser_image"],
            ["winner_score", "loser_score", "winner_quality", "loser_quality"],
        ),
        previewed=["condition", "winner_image", "loser_image"],
        counted=("dropped_as_ties", "dropped_for_quality"),
        reads=DPO_FLAGS,
    ),
}


def load_models(s: Settings, data: Data, run: runs.Run) -> Models:
    method, device = METHODS[s.objective], run.world.device
    data.task.model(s.detector)
    quality = None
    if "quality_model" in method.reads and s.quality_model != "none":
        quality = ImageReward(s.quality_model, device)
    backbone = presets.backbone(s, device)
    inputs.count_cut_captions(run, data, backbone)
    controlnet = backbone.load_controlnet(s.controlnet)
    backbone.compile_for_sampling([controlnet], data.count * method.generations / run.world.size, s.batch_size)
    run.depend_on(controlnet_sha256=hub.sha256(s.controlnet), **inputs.of_models(s, backbone))
    return Models(Model(backbone, controlnet), data.task, quality)


def next_command(s: Settings) -> str:
    flags = {"objective": s.objective, "data": s.out}
    flags["out"] = hints.unused_folder(f"{s.out}-train" if "out" in s.given else f"{presets.of(s).runs}/{s.objective}")
    return hints.command("train", s, flags, ("controlnet", "cfg"))


RESUME_POLICY = runs.ResumePolicy("curate", ("*.parquet",), free=("batch_size", *inputs.DATA_NAMES), grows=("limit",))


def fill_shards(run: runs.Run, s: Settings, models: Models, data: Data) -> None:
    """The loop. Each shard holds the pairs of one stretch of rows, and the ranks take the shards in turn."""
    method = METHODS[s.objective]
    stretches = list(enumerate(chunks(range(data.count), s.shard_size)))
    ours = stretches[run.world.rank :: run.world.size]
    preview = job.Preview(run, method.previewed)

    with run.world.progress("curating", sum(len(stretch) for _, stretch in ours)) as bar:
        for number, stretch in ours:
            with job.open_shard(run, number, method.stored) as shard:
                bar.update(shard.done)
                batches = chunks(stretch[shard.done :], s.batch_size)  # An earlier run may have done some.
                readable = data.batches(batches)  # Each batch's examples, less its bad rows.
                for batch, examples in zip(batches, readable, strict=True):
                    counts = Counter(examples=len(batch), bad_rows=len(batch) - len(examples))
                    pairs = method.make(models, s, examples, counts)
                    shard.add(pairs, counts)
                    preview.add(pairs)
                    bar.update(len(batch))


def main(s: Settings) -> Curated:
    method = METHODS[s.objective]
    with runs.start(RESUME_POLICY, s) as run:
        job.hide_folders(run, s)
        data = inputs.open_images(run, s, presets.task(s, run.world.device), "Curating", "train", s.hold_out)
        models = load_models(s, data, run)
        run.record()

        fill_shards(run, s, models, data)

        run.world.gather(None)  # Waits for every rank.
        curated = run.world.on_first(lambda: job.finish(run.folder, data, method.stored, method.counted))
        run.world.say(for_a_terminal(f"Next: {next_command(s)}"))
        return curated


def defaults(choice: presets.Choice) -> Settings:
    require(choice.objective in METHODS, "--objective is cpo or dpo here. The others train on these, or on images.")
    return Settings(**presets.for_curation(choice, METHODS[choice.objective].generations))


STAGE = cli.Stage("curate", defaults, main)

if __name__ == "__main__":
    STAGE.command()
