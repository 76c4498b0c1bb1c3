"""The one reader of Parquet rows, for users' files and curated shards alike."""

import bisect
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cpo.columns import Row
from cpo.errors import BadRow, UserError

KEPT_BYTES = 512 << 20
KEPT_FOOTERS = 32


def read_metadata(path: Path) -> pq.FileMetaData:
    try:
        return pq.read_metadata(path)
    except (OSError, pa.ArrowException):
        raise UserError(f"{path} is not a whole Parquet file. Fetch or write it again.") from None


def read_footer(path: Path) -> tuple[pq.FileMetaData, Sequence[int]]:
    """A file's metadata, and the row at which each of its groups starts."""
    metadata = read_metadata(path)
    sizes = (metadata.row_group(number).num_rows for number in range(metadata.num_row_groups))
    return metadata, [0, *accumulate(sizes)]


class RowGroups:
    """Reads whole row groups and keeps the latest, so that rows taken in order cost one reading of each group."""

    def __init__(self) -> None:
        self.footer = lru_cache(KEPT_FOOTERS)(read_footer)  # Parsing one takes longer than reading a small group.
        self.kept: OrderedDict[tuple[Path, int], pa.Table] = OrderedDict()
        self.size = 0
        self.lock = threading.Lock()  # Held while reading, or threads that want one group would each read it.

    def row(self, path: Path, index: int) -> Row:
        _, starts = self.footer(path)
        number = bisect.bisect_right(starts, index) - 1
        is_alone = starts[number + 1] - starts[number] == 1  # As in curated data: there is nothing to keep it for.
        group = self.read(path, number) if is_alone else self.read_and_keep(path, number)
        return dict(group.slice(index - starts[number], 1).to_pylist()[0])

    def read(self, path: Path, number: int) -> pa.Table:
        metadata, _ = self.footer(path)
        try:
            with pq.ParquetFile(path, metadata=metadata, buffer_size=1 << 20, pre_buffer=False) as file:
                return file.read_row_group(number, use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise BadRow(f"{path.name} is damaged or gone ({type(error).__name__})") from error

    def read_and_keep(self, path: Path, number: int) -> pa.Table:
        with self.lock:
            if (path, number) not in self.kept:
                self.kept[path, number] = self.read(path, number)
                self.size += self.kept[path, number].nbytes
            self.kept.move_to_end((path, number))
            group = self.kept[path, number]
            while self.size > KEPT_BYTES:
                self.size -= self.kept.popitem(last=False)[1].nbytes
        return group
