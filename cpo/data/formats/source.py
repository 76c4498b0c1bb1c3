"""Rows from anywhere, behind one small interface."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from cpo.columns import CONDITION_COLUMNS, IMAGE_COLUMNS, PROMPT_COLUMNS, Row, first_of
from cpo.settings import DataOptions, Json


@dataclass(frozen=True)
class Request:
    """What a reader is asked for."""

    name: str
    split: str
    named: bool  # Whether the user chose the split.
    limit: int | None  # At least this many rows are wanted; None for all.
    s: DataOptions
    labels: tuple[str, ...] = ()  # The columns in which the task looks for its labels.
    is_old_run: bool = False  # Of format 1 or 2. It must continue as it began, so no new flag can be asked of it.

    def image_column(self, columns: Iterable[str]) -> str | None:
        return first_of(columns, [self.s.image_column, *IMAGE_COLUMNS])

    def prompt_column(self, columns: Iterable[str]) -> str | None:
        return first_of(columns, [self.s.prompt_column, *PROMPT_COLUMNS])

    def condition_column(self, columns: Iterable[str]) -> str | None:
        chosen = self.s.condition_column
        return first_of(columns, [chosen] if chosen else [*self.labels, *CONDITION_COLUMNS])


def not_counted(column: str, rows: np.ndarray) -> int | None:
    return None


@dataclass
class Source:
    """One split of a data set."""

    row: Callable[[int], Row]  # Reads one row, and no other.
    count: int
    columns: list[str]
    split: str = ""  # The split that this is, if the data has any: train, validation, test, or a name of its own.
    splits: tuple[str, ...] = ()  # All that the data has.
    sizes: Callable[[int], str] = lambda count: ""  # A hash of the sizes of the files that hold the first rows.
    stamp: Callable[[int], str] = lambda count: ""  # Of those files' paths, sizes and times, as a cache's key.
    filled: Callable[[str, np.ndarray], int | None] = not_counted  # How many have a value, if quick to tell.
    unused: str = ""  # What lies there but was not read, in words.
    labels: tuple[str, ...] = ()  # The columns that hold pictures or labels, of which a task reads only some.
    unpaired: dict[str, str] = field(default_factory=dict)  # Columns whose files match no picture, and why.
    origin: Json = field(default_factory=dict)  # For curated data, the settings that it was made with.
    reading: Json = field(default_factory=dict)  # The flags that its rows need, if it knows them.
    fixed: bool = False  # Whether it is part of the package, and so cannot change.


def fingerprint(parts: Iterable[object]) -> str:
    """A short hash of plain values."""
    found = hashlib.sha256()
    for part in parts:
        found.update(ascii(part).encode())
    return found.hexdigest()[:16]
