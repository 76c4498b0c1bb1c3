"""Local data is made of parts, such as tables or shards, each of which lists rows. This joins them into one split."""

import bisect
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpo.columns import Row
from cpo.data.formats import files, splits
from cpo.data.formats.source import Request, Source, fingerprint

MOST_COUNTED = 64  # With more parts than this, filled cells are not counted.


@dataclass(kw_only=True)
class Listing:
    """The rows of one part."""

    count: int
    columns: list[str]
    row: Callable[[int], Row]
    has: Callable[[str], np.ndarray | None]  # For each row, whether the column is filled. None if slow to tell.
    files: Callable[[np.ndarray], Iterable[str]]  # The absolute paths that these rows are read from.
    table: Path | None = None  # The file that lists the rows, if they lie in others.
    splits: Sequence[str] = ()  # Each row's own, if they have any.
    is_whole: bool = True  # False if it stopped at the limit.
    labels: Sequence[str] = ()
    unpaired: dict[str, str] = field(default_factory=dict)


@dataclass
class Part:
    """A table, a shard or a folder's loose pictures, not yet opened."""

    split: str  # As its name says.
    read: Callable[[int | None], Listing]  # Given a limit, it may stop there, unless its rows have splits.


class Piece(NamedTuple):
    """The rows of a listing that are in the chosen split."""

    listing: Listing
    rows: np.ndarray
    names: dict[str, str]  # Parts may call their pictures and captions differently: theirs to the whole's.


class Joined:
    """Opens no more parts than it takes to know the splits and to fill the limit."""

    def __init__(self, parts: list[Part], request: Request) -> None:
        self.parts, self.request = parts, request
        self.opened: dict[int, Listing] = {}
        self.by_row: dict[int, list[str]] = {}  # For the parts whose rows have splits of their own.
        self.counts = self.survey()
        self.splits = splits.available(self.counts)
        self.split = splits.choose(request, self.splits)
        self.members = {self.split} if self.split else set(self.counts)
        if self.split == splits.home_of_the_rest(self.counts):
            self.members.add("")
        self.chosen = [i for i, part in enumerate(parts) if self.members & set(self.by_row.get(i, [part.split]))]
        self.pieces = list(self.take())
        self.columns = self.unify_columns()
        self.starts = [0, *accumulate(len(piece.rows) for piece in self.pieces)]

    def open(self, number: int) -> Listing:
        if number not in self.opened:
            self.opened[number] = self.parts[number].read(self.request.limit)
        return self.opened[number]

    def survey(self) -> dict[str, float]:
        """Each split's size. A part that is not read to its end counts as endless."""
        names_decide = len({part.split for part in self.parts} - {""}) > 1
        sizes: dict[str, float] = {}
        wanted = self.request.limit or math.inf
        for number, part in enumerate(files.progress(self.parts, "opening files")):
            found: dict[str, float] = {part.split: math.inf}
            if wanted > 0 and not (names_decide and part.split):
                listing = self.open(number)
                if any(listing.splits):
                    self.by_row[number] = [split or part.split for split in listing.splits]
                    found = dict(Counter(self.by_row[number]))
                else:
                    wanted -= listing.count
            for split, size in found.items():
                sizes[split] = sizes.get(split, 0) + size
        return sizes

    def take(self) -> Iterator[Piece]:
        wanted = self.request.limit or math.inf
        for number in files.progress(self.chosen, "opening files"):
            listing = self.open(number)
            rows = np.arange(listing.count)
            if number in self.by_row:
                rows = np.flatnonzero([split in self.members for split in self.by_row[number]])
            yield Piece(listing, rows, {})
            wanted -= len(rows)
            if wanted <= 0:
                return

    def unify_columns(self) -> list[str]:
        columns = dict.fromkeys(name for piece in self.pieces for name in piece.listing.columns)
        for find in (self.request.image_column, self.request.prompt_column):
            ours = find(columns)
            for piece in self.pieces:
                theirs = find(piece.listing.columns)
                if theirs and ours and theirs != ours:
                    piece.names[theirs] = ours
        renamed = (piece.names.get(name, name) for piece in self.pieces for name in piece.listing.columns)
        return list(dict.fromkeys(renamed))

    def row(self, index: int) -> Row:
        number = bisect.bisect_right(self.starts, index) - 1
        listing, rows, names = self.pieces[number]
        row = listing.row(int(rows[index - self.starts[number]]))
        return {names.get(name, name): cell for name, cell in row.items()}

    def filled(self, column: str, chosen: np.ndarray) -> int | None:
        if len(self.pieces) > MOST_COUNTED:
            return None
        found = []
        for listing, rows, names in self.pieces:
            theirs = next((name for name in names if names[name] == column), column)
            has = listing.has(theirs) if theirs in listing.columns else np.zeros(listing.count, bool)
            if has is None:
                return None
            found.append(has[rows])
        return int(np.concatenate(found)[chosen].sum())

    def sizes(self, count: int) -> Iterator[int | str]:
        """Those of the files that hold the first rows. A table is small beside its pictures, so it is hashed whole."""
        for (listing, rows, _), start in zip(self.pieces, self.starts, strict=False):
            if start >= count:
                return
            if listing.table:
                yield files.sha256(listing.table)
            yield from map(files.size, listing.files(rows[: count - start]))

    def stamp(self, count: int) -> str:
        """Changes when a file that holds one of the first rows is written, renamed or replaced."""
        parts: list[object] = [self.split]
        for (listing, rows, _), start in zip(self.pieces, self.starts, strict=False):
            paths = [listing.table, *listing.files(rows[: max(count - start, 0)])]
            for path in filter(os.path.exists, filter(None, paths)):
                status = os.stat(path)
                parts.append((os.path.abspath(path), status.st_size, status.st_mtime_ns))
        return fingerprint(parts)

    @property
    def is_whole(self) -> bool:
        """Whether all of the split's rows were listed."""
        return len(self.pieces) == len(self.chosen) and all(piece.listing.is_whole for piece in self.pieces)

    def source(self, unused: Sequence[str] = ()) -> Source:
        notes = [files.in_words(unused)] if unused else []
        if "" in self.counts and not splits.home_of_the_rest(self.counts):
            size = self.counts[""]
            notes.append("the files that name no split" if size == math.inf else f"{size:,.0f} in no split")
        notes += [f"split {name!r}" for name in self.splits if name != self.split and name not in splits.NAMES]
        labels = (piece.names.get(name, name) for piece in self.pieces for name in piece.listing.labels)
        return Source(
            row=self.row,
            count=self.starts[-1],
            columns=self.columns,
            split=self.split,
            splits=self.splits,
            sizes=lambda count: fingerprint([size] for size in files.progress(self.sizes(count), "measuring files")),
            stamp=self.stamp,
            filled=self.filled,
            unused=", ".join(notes),
            labels=tuple(dict.fromkeys(labels)),
            unpaired={column: why for piece in self.pieces for column, why in piece.listing.unpaired.items()},
        )
