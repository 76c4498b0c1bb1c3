"""Stage 1: turn images into preference data.

python curate.py --task pose
torchrun --nproc_per_node=8 curate.py --task canny --data my_photos
"""

import shlex
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from cpo import cli, distributed, hub, images, plots, runs
from cpo.backbones import BACKBONES
from cpo.data import shards
from cpo.data.examples import Data, Example
from cpo.data.source import Row
from cpo.distributed import World
from cpo.errors import require
from cpo.image_reward import ImageReward
from cpo.settings import Common
from cpo.tasks import Task


@dataclass(kw_only=True)
class Settings(Common):
    """Make CPO triplets (one generation each) or DPO pairs (twenty)."""

    objective: Literal["cpo", "dpo"]
    controlnet: str
    """G in the paper. Also: start, plain, released."""
    cfg: float
    batch_size: int
    """Images sampled at once, on one process."""
    shard_size: int
    """Source rows a Parquet file. Processes take files in turn."""
    candidates: int = 20
    """DPO: images generated for each prompt."""
    quality_model: str = "THUDM/ImageReward"
    """DPO: ImageReward's weights, or none for no quality filter."""
    quality_gap: float = 0.2
    """DPO: how much higher the winner's ImageReward must be."""

    def check(self) -> None:
        super().check()
        self.at_least(1, "batch_size", "shard_size")
        self.at_least(2, "candidates")
        self.at_least(0, "cfg")
        self.controlnet = self.locate_controlnet(self.controlnet)


class Models(NamedTuple):
    generate: Callable[[list[Example], int], list[np.ndarray]]  # G
    task: Task  # task.detect is R.
    quality: ImageReward | None


def cpo_triplets(examples: list[Example], models: Models, s: Settings, counts: Counter[str]) -> list[Row]:
    """Section 3.2. Step 3, c^w = R(I) where the data has no condition, was taken when the examples were read."""
    task = models.task
    generated = models.generate(examples, 0)  # Step 1: Î = G(c^w).
    detected = task.detect(generated, s.detector)  # Step 2: c^l = R(Î).
    rows = []
    for example, found in zip(examples, detected, strict=True):
        winner, loser = task.draw(example.label), task.draw(task.loser(example.label, found))
        counts.update(generations=1, empty_losers=loser.getbbox() is None, equal_losers=loser == winner)
        image = example.file if isinstance(example.file, Image.Image) else images.file_bytes(example.file)
        rows.append({"id": example.id, "image": image, "prompt": example.prompt, "winner": winner, "loser": loser})
    return rows  # Step 4: store (I, c^w, c^l).


def dpo_pairs(examples: list[Example], models: Models, s: Settings, counts: Counter[str]) -> list[Row]:
    """Fig. 1(a): the most and the least controllable of many images, if the winner also looks better."""
    task, labels = models.task, [example.label for example in examples]
    candidates = [models.generate(examples, sample) for sample in range(s.candidates)]
    statistics = [task.compare(labels, task.detect(pictures, s.detector)) for pictures in candidates]
    scores = np.array([[task.score_one(one) for one in row] for row in statistics])
    merit = scores if task.higher_is_better else -scores
    counts.update(generations=scores.size)
    rows = []
    for i, example in enumerate(examples):
        best, worst = merit[:, i].argmax(), merit[:, i].argmin()
        winner, loser = candidates[best][i], candidates[worst][i]
        quality = models.quality(example.prompt, [winner, loser]) if models.quality else None
        if best == worst:
            counts.update(dropped_as_ties=1)
        elif quality and quality[0] - quality[1] < s.quality_gap:
            counts.update(dropped_for_quality=1)
        else:
            rows.append(
                {"id": example.id, "prompt": example.prompt, "condition": task.draw(example.label)}
                | {"winner_image": Image.fromarray(winner), "loser_image": Image.fromarray(loser)}
                | {"winner_score": scores[best, i], "loser_score": scores[worst, i]}
                | dict(zip(("winner_quality", "loser_quality"), quality or (None, None), strict=True))
            )
    return rows


class Objective(NamedTuple):
    make: Callable[[list[Example], Models, Settings, Counter[str]], list[Row]]
    pictures: list[str]  # Its columns, after id and prompt.
    numbers: list[str]


OBJECTIVES = {
    "cpo": Objective(cpo_triplets, ["image", "winner", "loser"], []),
    "dpo": Objective(
        dpo_pairs,
        ["condition", "winner_image", "loser_image"],
        ["winner_score", "loser_score", "winner_quality", "loser_quality"],
    ),
}


def load_models(s: Settings, data: Data, world: World) -> Models:
    data.task.model(s.detector)
    is_dpo = s.objective == "dpo"
    quality = ImageReward(s.quality_model, world.device) if is_dpo and s.quality_model != "none" else None
    if is_dpo and not quality:
        world.say("No quality filter: pairs are chosen by controllability alone.")
    backbone = BACKBONES[s.backbone](s, world.device)
    controlnet = backbone.load_controlnet(s.controlnet)
    backbone.compile_for_sampling([controlnet], data.count * (s.candidates if is_dpo else 1) / world.size, s.batch_size)
    return Models(lambda examples, sample: backbone.generate(controlnet, examples, sample, s.cfg), data.task, quality)


def curate(s: Settings, data: Data, models: Models, world: World) -> None:
    """Fill this process's shards, each from where it was left."""
    objective = OBJECTIVES[s.objective]
    stretches = list(enumerate(data.groups(s.shard_size)))[world.rank :: world.size]
    redetect = data.task.redetect_winners and s.objective == "cpo"
    if redetect and data.task.column:
        world.say("The stored conditions are replaced by the detector's, so that winners and losers look alike.")
    bar = tqdm(desc="curating", total=sum(len(rows) for _, rows in stretches), disable=world.rank > 0, mininterval=2)
    with bar, ThreadPoolExecutor(4) as pool:
        for number, stretch in stretches:
            shard = shards.Shard(Path(s.out), number, pool)
            left = stretch[shard.counts["examples"] :]
            bar.update(len(stretch) - len(left))
            groups = [left[i : i + s.batch_size] for i in range(0, len(left), s.batch_size)]
            try:
                started = time.perf_counter()
                for group, examples in data.batches(groups, redetect):
                    bad = sum(index in data.bad for index in group)
                    counts = Counter(examples=len(group), bad_rows=bad, no_condition=len(group) - len(examples) - bad)
                    rows = objective.make(examples, models, s, counts) if examples else []
                    counts.update(pairs=len(rows), milliseconds=round(1000 * (time.perf_counter() - started)))
                    started = time.perf_counter()
                    shard.add(rows, counts)
                    bar.update(len(group))
            finally:  # Also when stopped: finished batches are kept.
                shard.write(objective.pictures, objective.numbers)


def report(s: Settings) -> None:
    out, objective = Path(s.out), OBJECTIVES[s.objective]
    counts = shards.finish(out, ["id", "prompt", *objective.pictures, *objective.numbers])
    source, pairs = shards.read_curated(out), counts["pairs"]
    rows = [source.row(index) for index in range(min(pairs, 8))]
    pictures = [[images.rgb(images.decode(row[column])) for column in objective.pictures] for row in rows]
    plots.save(plots.grid(pictures, objective.pictures, [row["prompt"] for row in rows]), out / "preview.png")

    notes = ["bad_rows", "no_condition"]
    notes += ["empty_losers", "equal_losers"] if s.objective == "cpo" else ["dropped_as_ties", "dropped_for_quality"]
    print(f"{pairs:,} pairs from {counts['examples']:,} rows, in {out}. Look at {out / 'preview.png'}.")
    print("; ".join(f"{key.replace('_', ' ')}: {counts[key]:,}" for key in notes))
    print(
        f"Per pair: {counts['generations'] / pairs:.1f} generations, "
        f"{counts['milliseconds'] / 1000 / pairs:.3g} seconds, {counts['bytes'] / pairs:,.0f} bytes"
    )
    carried = s.changed_flags("base_model", "controlnet", "resolution", "device")
    flags = f"{s.data_flags()} --objective {s.objective} --data {shlex.quote(s.out)}{carried}"
    print(f"Next: {cli.command('train')} {flags}")


def main(s: Settings) -> None:
    free = ("batch_size", "precision")
    with distributed.start(s) as world, runs.Run("curate", s, world, work=["*.parquet"], free=free) as run:
        data = Data(s, world.device, "train")
        world.say(f"Curating {data.describe()}")
        data.probe()
        models = load_models(s, data, world)
        run.record(data_fingerprint=data.source.fingerprint, controlnet_sha256=hub.sha256(s.controlnet))
        curate(s, data, models, world)
        world.gather(None)
        world.on_first(lambda: report(s))


def defaults(row: dict[str, Any]) -> dict[str, Any]:
    require(row["objective"] in OBJECTIVES, "--objective is cpo or dpo here. The others train on source data directly.")
    return {
        "controlnet": "start",
        "data": row.get("curation_data", row["source_data"]),
        "out": f"{row['runs']}/curate-{row['objective']}",
        "cfg": row["guidance"],
        "batch_size": row["sampling_batch"],
        "shard_size": row["sampling_batch"] * (16 if row["objective"] == "cpo" else 2),
    }


def read_flags(argv: list[str] | None = None) -> Settings:
    return cli.parse(Settings, defaults, argv)


if __name__ == "__main__":
    cli.run(main, read_flags)
