"""A data set opened for a run: which rows it has, and reading them ahead, past the bad ones."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np

from cpo import images
from cpo.columns import Row, is_empty
from cpo.data import alignment, hold_out
from cpo.data.examples import Example, Reader
from cpo.data.formats import carried
from cpo.data.formats.source import Request, Source
from cpo.data.formats.sources import open_source
from cpo.data.hold_out import Rule
from cpo.errors import BadLabel, BadRow, UserError, require
from cpo.settings import DataOptions
from cpo.tasks import Task

Indices = Sequence[int]
PROBED = 32  # The first rows, whose labels must read.
COUNTED = 128  # The rows that are read for the first line, where a source cannot count without reading.
KEPT_GIB = 1  # The most main memory that a process gives to decoded pictures.


def prefetch[A, B](work: Callable[[A], B], items: Iterable[A], ahead: int = 4) -> Iterator[B]:
    """map(work, items), computed ahead in threads. Decoding and resizing release the GIL."""
    with ThreadPoolExecutor(ahead) as pool:
        waiting: deque[Future[B]] = deque()
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def chunks[A](items: Sequence[A], size: int) -> list[Sequence[A]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class Data:
    """`s.data`, at `split` unless its name says otherwise. Without a validation split it gives up `share`."""

    def __init__(self, s: DataOptions, task: Task, split: str, share: float = 0.0, rule: Rule | None = None) -> None:
        self.s, self.name = s, hold_out.parse(s.data)
        self.rule: Rule = rule or ("first" if s.limit else "darkest")
        name, for_scoring = self.name, split != "train"
        if name.held_out:
            split, share = "train", name.held_out
        self.divide(task, split, share)
        source = self.source
        require(source.count, f"{s.data} holds no images. docs/data.md lists the formats.")
        require(self.count, f"{name.location} has too few pictures to hold any out. Name other data.")

        self.reader = Reader(replace(s, **source.reading), task, source.columns, for_scoring)
        if name.held_out and self.reader.kind == "triplets":
            self.reader.kind = "images"  # To be scored: their drawn conditions cannot be, so they are detected.
        self.task, self.kind = self.reader.task, self.reader.kind
        for column, flag in ((self.task.column, "--condition-column"), (self.reader.prompt, "--prompt-column")):
            reason = source.unpaired.get(column or "")
            require(not reason, f"In {name.location}, {reason}, or do without them: {flag} none.")
        self.twin_keys: set[int] = set()  # In validation data: of all the rows that show its pictures.
        self.bad: dict[int, str] = {}
        self.reads = 0
        self.kept: dict[int, Example] = {}  # Decoded rows, for training's later epochs,
        self.room = 0.0  # and the bytes that more of them may take.

    @property
    def count(self) -> int:
        return len(self.rows)

    def open(self, task: Task, split: str, limit: int | None) -> Source:
        name, named = self.name.location, self.name.split
        request = Request(name, named or split, bool(named), limit, self.s, task.columns, is_old_run=self.rule == "row")
        return open_source(request)

    def divide(self, task: Task, split: str, share: float) -> None:
        """Open the source, and take the rows on our side of the line. With --limit, only enough of it is read."""
        name, limit = self.name, self.s.limit
        needs_all = share and self.rule == "darkest"
        wanted = hold_out.rows_needed(limit, share, bool(name.held_out)) if limit and not needs_all else None
        self.source = self.open(task, split, wanted)
        if self.source.origin and name.held_out:
            self.source = carried.read(self.folder, carried.HELD_OUT)
        if self.source.origin or (self.has_split("validation") and not name.held_out):
            share = 0.0  # Curated data gave up its share when it was made.

        held = np.zeros(self.source.count, bool)
        is_held_side = bool(share and name.held_out)
        while share:
            column = Reader(self.s, task, self.source.columns).image or ""
            held = hold_out.mask(self.source, column, wanted, share, self.rule)
            if not limit or not wanted or len(held) != wanted or (held.any() and sum(held == is_held_side) >= limit):
                break
            wanted *= 2  # Twins or chance left too few.
            self.source = self.open(task, split, wanted)
        self.share = share if held.any() else 0.0
        self.held_count = int(held.sum())
        self.rows = np.flatnonzero(held == is_held_side)[:limit]  # The source's, in order.

    def has_split(self, split: str) -> bool:
        """Whether the data has this split, besides the one that was opened."""
        return split in self.source.splits and self.source.split != split

    @property
    def folder(self) -> Path:
        """Of curated data, which may also be named by one of its files, or by a pattern."""
        path = Path(self.name.location).expanduser()
        return path if path.is_dir() else path.parent

    def describe(self) -> str:
        """The split, and what the rows have."""
        place = self.s.data
        if self.source.split and not self.name.split:
            place += f", split {self.source.split}"
        condition = self.task.column if self.kind == "images" else self.reader.winner
        parts = [
            f"{place}: {self.count:,} {self.kind}",
            f"{self.filled(self.reader.prompt)} with a caption",
            f"{self.filled(condition)} with a condition",
        ]
        if condition:
            parts[-1] += f" (from {condition!r})"
        else:
            parts[-1] += " (all are detected)"
        if self.share and not self.name.held_out:
            parts.append(f"{self.share:.0%} held out" if self.s.limit else f"{self.held_count:,} more held out")
        idle = [f"column {name!r}" for name in self.source.labels if name not in self.reader.columns_read()]
        if unused := ", ".join(filter(None, [*idle, self.source.unused])):
            parts.append(f"not used: {unused}")
        return "; ".join(parts)

    def filled(self, column: str | None) -> str:
        if not column:
            return "0"
        count = self.source.filled(column, self.rows)
        if count is not None:
            return f"{count:,}"
        first = range(min(self.count, COUNTED))
        count = sum(self.has(index, column) for index in first)
        return f"{count:,}" if len(first) == self.count else f"{count} of the first {len(first)}"

    def has(self, index: int, column: str) -> bool:
        try:
            return not is_empty(self.row(index).get(column))
        except BadRow:
            return False

    def probe(self) -> str:
        """Stop now if the first labels do not read: under a wrong numbering, some others would by chance.

        Returns the task's warning about them, if it has one.
        """
        first = range(min(self.count, PROBED))
        failures, fits, pictures, labels = [], [], [], []
        for index in first:
            try:
                example = self.parse(index)
            except BadLabel as error:
                raise UserError(f"{self.s.data}, {error}.") from None
            except BadRow as error:
                failures.append(error)  # Named when its turn comes.
                continue
            pictures.append(example.image)
            labels.append(example.label)
            if self.has_square_condition(example):
                fits.append(alignment.fit(example.c, example.original))
        if len(failures) == len(first):
            raise UserError(f"None of the first {len(first)} rows of {self.s.data} can be read. In {failures[0]}.")
        objection = alignment.objection(fits, self.s.crop)
        require(not objection, f"The conditions in {self.s.data} {objection}.")
        return self.task.disagreement(pictures, labels)

    def has_square_condition(self, example: Example) -> bool:
        """With an oblong picture, and of unknown making."""
        width, height = example.size
        if example.condition is None or self.source.origin or max(width, height) < 1.1 * min(width, height):
            return False
        column = self.task.column if self.kind == "images" else self.reader.winner
        with suppress(BadRow):  # Keypoints are no picture.
            stored = images.decode(self.row(example.index).get(column or ""))
            return stored.width == stored.height
        return False

    def row(self, index: int) -> Row:
        return self.source.row(int(self.rows[index]))

    def parse(self, index: int) -> Example:
        row: Row = {}
        try:
            row = self.row(index)
            example = self.reader.example(index, row)
        except BadRow as error:
            name = images.public_name(str(row.get(self.reader.id or "", self.rows[index])))
            raise type(error)(f"row {name}: {error}") from error
        if not self.reader.id:
            example.id = str(self.rows[index])
        return example

    def read(self, index: int) -> Example | None:
        """None for a bad row, which is named once. Too many of them stop the run."""
        self.reads += 1
        try:
            return self.parse(index)
        except BadRow as error:
            if index not in self.bad:
                self.bad[index] = str(error)
                print(f"Skipping {error}", file=sys.stderr)
            few = len(self.bad) <= min(max(20, 0.1 * self.reads), self.count / 2)
            require(few, f"{len(self.bad)} rows of {self.s.data} are bad, the last being {error}. Repair the data.")
            return None

    def keep_decoded(self, cache_gib: float) -> None:
        self.room = min(cache_gib, KEPT_GIB) * 2**30

    def read_for_training(self, index: int) -> Example | None:
        """As `read`, without the stored file and the judge's target. While there is room, the row is kept."""
        if example := self.kept.get(index):
            self.reads += 1
        elif example := self.read(index):
            example = replace(example, file=None, target=None)
            size = sum(part.nbytes for part in vars(example).values() if isinstance(part, np.ndarray))
            if size <= self.room:
                self.room -= size
                self.kept[index] = example
        else:
            return None
        return replace(example, label=deepcopy(example.label))  # A copy, since detectors and objectives may change it.

    def examples(self, indices: Iterable[int]) -> list[Example]:
        """Those that are readable."""
        return [example for example in map(self.read, indices) if example]

    def batches(self, groups: Iterable[Indices]) -> Iterator[list[Example]]:
        return prefetch(self.examples, groups, ahead=2)

    def groups(self, size: int) -> list[Indices]:
        return chunks(range(self.count), size)
