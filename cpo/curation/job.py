"""What surrounds curate.py's loop: the settings that are shared, the shards, the preview and the report."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cpo import images, plots, presets
from cpo.columns import Row
from cpo.data import held_out_data, hold_out
from cpo.data.dataset import Data
from cpo.data.formats import origin, shards
from cpo.runtime.runs import Run
from cpo.settings import PATH_FLAGS, Common, Json
from cpo.tasks import Task
from cpo.tasks.base import Statistics

type Counts = Counter[str]
# Besides --data and --plugin, the flags that may name a local file or folder.
NAMING_FLAGS = ("out", "base_model", "controlnet", "adapter", "detector", "judge", "quality_model", *PATH_FLAGS)
PREVIEWED = 8
SCORE_UNIT = 10**6  # Scores are summed as integers, like every other count.


@dataclass
class Curated:
    """What `cpo.curate` returns."""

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


def hide_folders(run: Run, s: Common) -> None:
    """People share curated data, so its settings name no local folder. Resuming compares contents instead."""

    def shareable(settings: Json) -> Json:
        names = {flag: origin.shareable(settings[flag]) for flag in NAMING_FLAGS}
        return names | {"plugin": [origin.shareable(file) for file in settings.get("plugin", [])]}

    if run.saved:
        run.saved |= shareable(run.saved)
    location = hold_out.parse(s.data).location
    is_local = "*" in location or Path(location).expanduser().exists()
    run.inputs |= shareable(s.values()) | {"data": "local" if is_local else s.data}


@contextmanager
def open_shard(run: Run, number: int, columns: shards.Columns) -> Iterator[shards.Shard]:
    """It is written on leaving, also when the run is stopped, so finished batches are kept."""
    made_with = {name: run.settings[name] for name in origin.RECORDED}
    with ThreadPoolExecutor(4) as pool:
        shard = shards.Shard(run.folder / f"train-{number:06}.parquet", columns, made_with, pool)
        try:
            yield shard
        finally:
            shard.write()


def finish(folder: Path, data: Data, columns: shards.Columns, notes: tuple[str, ...]) -> Curated:
    """Add the held-out pictures, mark the data as complete, and say what it holds, with the counts in `notes`."""
    if not presets.is_published(data.s.data):
        held_out_data.carry(data, folder)
    task, counts = data.task, shards.finish(folder, columns)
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
