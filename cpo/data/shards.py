"""Curated data: Parquet shards that can be extended, and read a row at a time."""

import bisect
import json
from collections import Counter
from concurrent.futures import Executor, Future
from itertools import accumulate
from pathlib import Path

from PIL import Image

from cpo import images, runs
from cpo.data.source import Row, Source, fingerprint
from cpo.errors import require


def encode(row: Row) -> Row:
    """Pictures in the form that `datasets` calls an Image."""
    pictures = {key: cell for key, cell in row.items() if isinstance(cell, Image.Image | bytes)}
    return row | {key: {"bytes": images.file_bytes(cell), "path": None} for key, cell in pictures.items()}


def read_counts(path: Path) -> Counter[str]:
    import pyarrow.parquet as pq

    return Counter(json.loads(pq.read_schema(path).metadata[b"counts"]) if path.exists() else {})


class Shard:
    """The pairs made from one stretch of the source. counts["examples"] says how much of it is done."""

    def __init__(self, folder: Path, number: int, pool: Executor) -> None:
        self.path, self.pool = folder / f"train-{number:06}.parquet", pool
        self.counts = read_counts(self.path)
        self.batches: list[tuple[list[Future[Row]], Counter[str]]] = []

    def add(self, rows: list[Row], counts: Counter[str]) -> None:
        """PNG encoding runs in the pool, while the next batch is sampled."""
        self.batches.append(([self.pool.submit(encode, row) for row in rows], counts))

    def write(self, pictures: list[str], numbers: list[str]) -> None:
        import datasets
        import pyarrow as pa
        import pyarrow.parquet as pq

        if not self.batches:
            return
        rows = pq.read_table(self.path).to_pylist() if self.path.exists() else []
        for futures, counts in self.batches:
            rows += [future.result() for future in futures]
            self.counts.update(counts)
        features = dict.fromkeys(("id", "prompt"), datasets.Value("string"))
        features |= dict.fromkeys(pictures, datasets.Image()) | dict.fromkeys(numbers, datasets.Value("float64"))
        schema = datasets.Features(features).arrow_schema
        table = pa.Table.from_pylist(rows, schema.with_metadata(schema.metadata | {"counts": json.dumps(self.counts)}))
        with runs.atomic(self.path) as partial:  # One row a group, so that training can read any row alone.
            pq.write_table(table, partial, row_group_size=1, write_statistics=False, use_dictionary=False)


def finish(folder: Path, columns: list[str]) -> Counter[str]:
    """Write summary.json, which marks the data as complete and is its index."""
    total: Counter[str] = Counter()
    shards = {}
    for path in sorted(folder.glob("train-*.parquet")):
        counts = read_counts(path)
        total.update(counts, bytes=path.stat().st_size)
        shards[path.name] = counts["pairs"]
    require(total["pairs"], f"No pair could be made ({dict(total)}). Check the data and the detector.")
    limit = runs.read_settings(folder)["limit"]
    runs.write_json(folder / "summary.json", {"limit": limit, "counts": total, "columns": columns, "shards": shards})
    return total


def is_complete(folder: Path) -> bool:
    """Raising --limit makes finished data unfinished again."""
    path = folder / "summary.json"
    return path.exists() and json.loads(path.read_bytes())["limit"] == runs.read_settings(folder)["limit"]


def read_curated(folder: Path) -> Source:
    import pyarrow.parquet as pq

    require(is_complete(folder), f"The curation in {folder} is unfinished. Run its curate.py command again.")
    summary = json.loads((folder / "summary.json").read_bytes())
    names, starts = list(summary["shards"]), [0, *accumulate(summary["shards"].values())]

    def row(index: int) -> Row:
        shard = bisect.bisect_right(starts, index) - 1
        require((folder / names[shard]).exists(), f"{folder / names[shard]} is gone. Run curate.py again to remake it.")
        with pq.ParquetFile(folder / names[shard]) as file:
            return dict(file.read_row_group(index - starts[shard], use_threads=False).to_pylist()[0])

    return Source(row, starts[-1], summary["columns"], fingerprint([summary["shards"], summary["counts"]["bytes"]]))
