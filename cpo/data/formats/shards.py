"""Curated data: Parquet shards that can be extended, and read a row at a time."""

import bisect
import json
import time
from collections import Counter
from concurrent.futures import Executor, Future
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cpo import images
from cpo.columns import Row
from cpo.data.formats.origin import shareable_id
from cpo.data.formats.row_groups import RowGroups
from cpo.data.formats.source import Source, fingerprint
from cpo.errors import require
from cpo.runtime import runs, seen
from cpo.runtime.writing import atomic, write_json
from cpo.settings import Json


class Columns(NamedTuple):
    """The columns that a method stores, after id and prompt."""

    pictures: list[str]
    numbers: list[str]


def encode(row: Row, columns: Columns) -> Row:
    """With pictures in the form that `datasets` calls an Image."""
    stored = {"id": shareable_id(row["id"])} | {name: row.get(name) for name in ("prompt", *columns.numbers)}
    for name in columns.pictures:
        cell = row[name]
        content = images.png(cell) if isinstance(cell, Image.Image) else images.for_sharing(cell)
        stored[name] = {"bytes": content, "path": None}
    return stored


def read_note(path: Path, name: str) -> Json:
    """One of the notes in a shard's metadata."""
    import pyarrow.parquet as pq

    metadata = pq.read_schema(path).metadata if path.exists() else None
    return dict(json.loads((metadata or {}).get(name.encode(), "{}")))


def origin(path: Path) -> Json:
    """How a Parquet file was curated. Empty if it was not, by curate.py."""
    return runs.read_settings(path.parent) or read_note(path, "origin")


class Finished(NamedTuple):
    """A batch whose pairs are made, and which waits to be written."""

    rows: list[Future[Row]]
    keys: list[int]
    counts: Counter[str]


class Shard:
    """The pairs made from one stretch of the source's rows."""

    def __init__(self, path: Path, columns: Columns, origin: Json, pool: Executor) -> None:
        self.path, self.columns, self.origin, self.pool = path, columns, origin, pool
        self.counts = Counter(read_note(path, "counts"))
        self.keys: list[int] = read_note(path, "seen").get("keys", [])
        self.batches: list[Finished] = []
        self.clock = time.perf_counter()

    @property
    def done(self) -> int:
        """How many rows of the stretch have been written."""
        return self.counts["examples"]

    def add(self, rows: list[Row], counts: Counter[str]) -> None:
        """Take a batch's pairs. PNG encoding runs in the pool, while the next batch is sampled."""
        began, self.clock = self.clock, time.perf_counter()
        counts.update(pairs=len(rows), captions=sum(bool(row["prompt"]) for row in rows))
        counts.update(milliseconds=round(1000 * (self.clock - began)))
        encoded = [self.pool.submit(encode, row, self.columns) for row in rows]
        self.batches.append(Finished(encoded, [row["key"] for row in rows], counts))

    def write(self) -> None:
        import datasets
        import pyarrow as pa
        import pyarrow.parquet as pq

        if not self.batches:
            return
        rows = []
        for batch in self.batches:
            rows += [future.result() for future in batch.rows]
            self.keys += batch.keys
            self.counts.update(batch.counts)
        features = dict.fromkeys(("id", "prompt"), datasets.Value("string"))
        features |= dict.fromkeys(self.columns.pictures, datasets.Image())
        features |= dict.fromkeys(self.columns.numbers, datasets.Value("float64"))
        schema = datasets.Features(features).arrow_schema
        notes = {"counts": self.counts, "seen": {"keys": self.keys}, "origin": self.origin}
        metadata = schema.metadata | {name: json.dumps(note) for name, note in notes.items()}
        schema = schema.with_metadata(metadata)
        groups = RowGroups()
        earlier = range(pq.read_metadata(self.path).num_rows if self.path.exists() else 0)
        with (
            atomic(self.path) as partial,
            pq.ParquetWriter(partial, schema, write_statistics=False, use_dictionary=False) as writer,
        ):
            # One row a group, so that training can read any row alone, and no copy of the whole shard is made.
            for row in chain((groups.row(self.path, index) for index in earlier), rows):
                writer.write_table(pa.Table.from_pylist([row], schema))


def finish(folder: Path, columns: Columns) -> Counter[str]:
    """Write summary.json, which marks the data as complete and is its index. Returns the counts."""
    total: Counter[str] = Counter()
    settings = runs.read_settings(folder)
    shards, used = {}, seen.Seen(by_row=settings["split_rule"] == "row")
    for path in sorted(folder.glob("train-*.parquet")):
        counts = Counter(read_note(path, "counts"))
        total.update(counts, bytes=path.stat().st_size)
        shards[path.name] = counts["pairs"]
        used.trained.update(read_note(path, "seen").get("keys", []))
    require(total["pairs"], f"No pair could be made ({dict(total)}). Check the data and the detector.")
    used.write(folder / seen.FILE)
    summary = {
        "limit": settings["limit"],
        "counts": total,
        "columns": ["id", "prompt", *columns.pictures, *columns.numbers],
        "shards": shards,
    }
    write_json(folder / "summary.json", summary)
    return total


def is_complete(folder: Path) -> bool:
    """Raising --limit makes finished data unfinished again."""
    path = folder / "summary.json"
    return path.exists() and json.loads(path.read_bytes())["limit"] == runs.read_settings(folder)["limit"]


def read_curated(folder: Path) -> Source:
    require(is_complete(folder), f"The curation in {folder} is unfinished. Run its curate.py command again.")
    summary = json.loads((folder / "summary.json").read_bytes())
    paths = [folder / name for name in summary["shards"]]
    starts = [0, *accumulate(summary["shards"].values())]
    groups = RowGroups()

    def row(index: int) -> Row:
        shard = bisect.bisect_right(starts, index) - 1
        require(paths[shard].exists(), f"{paths[shard]} is gone. Run curate.py again to remake it.")
        return groups.row(paths[shard], index - starts[shard])

    def filled(column: str, rows: np.ndarray) -> int | None:
        if column != "prompt":
            return len(rows)
        captions = summary["counts"].get("captions")
        if captions in (0, starts[-1]) or len(rows) == starts[-1] and captions:
            return min(int(captions), len(rows))
        return None

    return Source(
        row=row,
        count=starts[-1],
        columns=summary["columns"],
        sizes=lambda count: fingerprint([list(summary["shards"].values()), summary["counts"]["bytes"]]),
        filled=filled,
        origin=runs.read_settings(folder),
    )
