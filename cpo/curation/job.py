"""All that happens around curate.py's method: shards, counts, the preview and the report."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from cpo import images, plots
from cpo.columns import Row
from cpo.data.dataset import Data, chunks
from cpo.data.examples import Example
from cpo.data.formats import shards
from cpo.runtime import hub
from cpo.runtime.runs import Run
from cpo.tasks import Task
from cpo.tasks.base import Statistics

Counts: TypeAlias = Counter[str]
Make: TypeAlias = Callable[[list[Example], Counts], list[Row]]  # Examples to pairs. It counts what it meets.
PREVIEWED = 8
SCORE_UNIT = 10**6  # Scores are summed as integers, like every other count.


@dataclass
class Curated:
    folder: Path
    pairs: int
    counts: Counts
    score: float | None  # The starting model's, as the mean over images.


def count_scores(counts: Counts, task: Task, statistics: list[Statistics]) -> None:
    counts.update(scored=len(statistics), score_sum=sum(round(SCORE_UNIT * task.score_one(one)) for one in statistics))


class Preview:
    """preview.png, written as soon as there is something to see. Rows may hold pictures that are not stored."""

    def __init__(self, run: Run, columns: list[str]) -> None:
        self.path, self.columns = run.folder / "preview.png", columns
        self.rows: list[Row] = []
        self.is_wanted = run.world.rank == 0 and not (run.saved and self.path.exists())

    def add(self, rows: list[Row]) -> None:
        if self.is_wanted and rows and len(self.rows) < PREVIEWED:
            self.rows = (self.rows + rows)[:PREVIEWED]
            pictures = [[images.rgb(images.decode(row[name])) for name in self.columns] for row in self.rows]
            plots.save(plots.grid(pictures, self.columns, [row["prompt"] for row in self.rows]), self.path)


def fill_shards(
    run: Run, data: Data, make: Make, columns: shards.Columns, preview: Preview, shard_size: int, batch_size: int
) -> None:
    """Fill this process's shards, each from where it was left."""
    origin = {name: run.settings[name] for name in shards.ORIGIN}
    origin |= {name: hub.public(origin[name]) for name in ("detector", "base_model")}
    stretches = run.world.share(list(enumerate(data.groups(shard_size))))
    with run.world.progress("curating", sum(len(rows) for _, rows in stretches)) as bar, ThreadPoolExecutor(4) as pool:
        for number, stretch in stretches:
            shard = shards.Shard(run.folder / f"train-{number:06}.parquet", columns, origin, pool)
            bar.update(shard.counts["examples"])
            groups = chunks(stretch[shard.counts["examples"] :], batch_size)
            try:
                started = time.perf_counter()
                for group, examples in zip(groups, data.batches(groups), strict=True):
                    counts = Counter(examples=len(group), bad_rows=len(group) - len(examples))
                    rows = make(examples, counts)
                    counts.update(pairs=len(rows), captions=sum(bool(row["prompt"]) for row in rows))
                    counts.update(milliseconds=round(1000 * (time.perf_counter() - started)))
                    shard.add(rows, counts)
                    preview.add(rows)
                    bar.update(len(group))
                    started = time.perf_counter()
            finally:  # Also when stopped: finished batches are kept.
                shard.write()
    run.world.gather(None)


def report(folder: Path, task: Task, columns: shards.Columns, notes: tuple[str, ...]) -> Curated:
    """Mark the data as complete, and say what it holds. `notes` names the method's own counts."""
    counts = shards.finish(folder, columns)
    pairs = counts["pairs"]
    print(f"{pairs:,} pairs from {counts['examples']:,} rows, in {folder}. Look at {folder / 'preview.png'}.")
    print("; ".join(f"{name.replace('_', ' ')}: {counts[name]:,}" for name in ("bad_rows", "no_condition", *notes)))
    print(
        f"Per pair: {counts['generations'] / pairs:.1f} generations, "
        f"{counts['milliseconds'] / 1000 / pairs:.3g} seconds, {counts['bytes'] / pairs:,.0f} bytes"
    )
    score = counts["score_sum"] / SCORE_UNIT / counts["scored"] if counts["scored"] else None
    if score is not None:
        room = "" if task.perfect is None else f"; a perfect score is {task.perfect:g}"
        print(f"The starting model's score: {task.name_of(task.ranking)} {score:.4g} an image, by --detector{room}.")
    return Curated(folder, pairs, counts, score)
