"""The fingerprint of a data set. It is of what the rows hold, so a copy under any name has the same one."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from cpo import images
from cpo.columns import Cell
from cpo.data.dataset import Data
from cpo.data.formats.files import progress
from cpo.errors import BadRow, require
from cpo.settings import Json

KEY = "data_sha256"  # In settings.json: for each number of rows that the run has had, their fingerprint.
STRETCHES = 8  # Rows are read in stretches, since a row of Parquet costs its whole row group.
MOST_ROWS, MOST_BYTES = 625, 32 << 20  # What is read of each stretch at most.


def cell_bytes(cell: Cell) -> bytes:
    if isinstance(cell, Path | bytes):
        return images.file_bytes(cell)
    if isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes):
        return bytes(cell["bytes"]) + ascii(cell.get("classes")).encode()
    return ascii(cell).encode()


def row_hashes(data: Data, stretch: np.ndarray) -> Iterator[bytes]:
    """One for each of the stretch's first rows."""
    bytes_read = 0
    for index in stretch[:MOST_ROWS]:
        found = hashlib.sha256()
        with suppress(BadRow):
            for column, cell in sorted(data.row(index).items()):
                content = cell_bytes(cell)
                found.update(ascii([column, len(content)]).encode())
                found.update(content)
                bytes_read += len(content)
        yield found.digest()
        if bytes_read > MOST_BYTES:
            return


def digest(data: Data, count: int) -> str:
    """Of the first `count` rows. Small data is read whole. In larger data, the files' sizes stand for unread rows."""
    if data.source.fixed:
        return f"scenes:{data.source.split}"
    count = min(count, data.count)
    stretches = progress(np.array_split(np.arange(count), STRETCHES), "fingerprinting the data")
    hashes = [found for stretch in stretches for found in row_hashes(data, stretch)]
    if len(hashes) < count:
        hashes.append(data.source.sizes(int(data.rows[count - 1]) + 1).encode())
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]


def fingerprints(data: Data, saved: Json) -> Json:
    """For settings.json, given the `saved` one. A run whose --limit was raised also checks the rows that it had."""
    if saved and KEY not in saved and not data.source.fixed:
        print("An earlier release began this run, so it is unchecked whether the data has changed since.")
    counts = [int(count) for count in saved.get(KEY, ())]
    had = max(map(int, saved.get(KEY) or saved.get("data_contents") or [data.count]))  # The second is format 2's.
    require(
        had == data.count or saved.get("limit") != data.s.limit,
        f"{data.s.data} has {data.count:,} rows to use, but had {had:,} when this run began. Restore them to continue "
        "it, or choose another --out.",
    )
    return {KEY: {str(count): digest(data, count) for count in sorted({*counts, data.count})}}
