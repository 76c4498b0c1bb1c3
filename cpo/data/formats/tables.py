"""Tables whose cells name picture files: CSV, JSON lines and JSON lists. A row is read again when it is wanted."""

import codecs
import csv
import io
import json
import os
import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from cpo import images
from cpo.columns import ALL_CONDITIONS, IMAGE_COLUMNS, SPLIT_COLUMNS, Cell, Row, first_of, is_empty
from cpo.data.formats import files, paths, splits
from cpo.data.formats.listings import Listing, Part
from cpo.data.formats.source import Request
from cpo.errors import UserError, require

SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv", ".json")
FILE_SUFFIXES = (*images.SUFFIXES, *images.RAW_SUFFIXES, ".json")
SAMPLED = 1000  # The first rows, which show where each column's files lie.
TRIED = 20  # Of a column's files, those that are looked for.

type Records = Generator[tuple[int, Row], None, None]  # Rows, each with the position to read it from again.


class NoHeader(UserError):
    """A CSV file names no image column. Met in a folder, it is then just some other file."""


def usual_spelling(column: str) -> str:
    """`File Name` is file_name. A name that means nothing to us keeps its spaces."""
    joined = "_".join(column.lower().split())
    return joined if joined in IMAGE_COLUMNS or joined in ALL_CONDITIONS else column.strip().lower()


class Format(ABC):
    """One way of writing rows into a text file."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def records(self, start: int = 0) -> Records:
        """From this position on."""

    def lines(self, start: int) -> Iterator[tuple[int, str]]:
        """With their offsets in bytes."""
        with files.as_utf8(self.path), self.path.open("rb") as file:
            if not start and file.read(3) == codecs.BOM_UTF8:
                start = 3
            file.seek(start)
            for line in io.TextIOWrapper(file, "utf-8", newline=""):
                if "\0" in line:
                    raise UnicodeError
                yield start, line
                start += len(line.encode())


class JsonLines(Format):
    """One JSON object a line."""

    def records(self, start: int = 0) -> Records:
        for number, (offset, line) in enumerate(self.lines(start), 1):
            if line.strip():
                yield offset, files.parse_object(line, f"{self.path}, line {number},")


class JsonList(Format):
    """A list of rows, or an object from file names to rows or captions."""

    @cached_property
    def rows(self) -> list[Row]:
        content = files.parse_json(files.to_text(self.path.read_bytes(), self.path), self.path)
        if isinstance(content, dict):
            cells = (value if isinstance(value, dict) else {"caption": value} for value in content.values())
            content = [{"file_name": name} | row for name, row in zip(content, cells, strict=True)]
        is_table = isinstance(content, list) and all(isinstance(row, dict) for row in content)
        require(is_table, f"{self.path} is neither a COCO file nor a list of objects. docs/data.md has the formats.")
        return list(content)

    def records(self, start: int = 0) -> Records:
        return ((index, self.rows[index]) for index in range(start, len(self.rows)))


class Csv(Format):
    """The header is the first line that names an image column; that also settles the separator."""

    def __init__(self, path: Path, image_column: str) -> None:
        super().__init__(path)
        wanted = {usual_spelling(image_column)} if image_column else {*IMAGE_COLUMNS, "image_file_name"}
        for number, (offset, line) in enumerate(islice(self.lines(0), 20), 1):
            for separator in ",;\t|":
                if wanted & {usual_spelling(cell.strip(' "\r\n')) for cell in line.split(separator)}:
                    self.separator, self.header_line, self.body = separator, number, offset + len(line.encode())
                    self.header = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                    return
        raise NoHeader(f"{path} has no header that names the pictures. Call it file_name, or give --image-column.")

    def records(self, start: int = 0) -> Records:
        offsets: list[int] = []  # Of the lines of the row that is being read.

        def lines() -> Iterator[str]:
            for offset, line in self.lines(start or self.body):
                offsets.append(offset)
                yield line.rstrip("\r\n") + "\n"

        reader = csv.reader(lines(), delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                if "".join(cells[len(self.header) :]).strip():
                    remedy = f"put text that holds '{self.separator}' in double quotes"
                    raise csv.Error(f"more cells than the header has; {remedy}")
                row = {name: cell.strip() for name, cell in zip(self.header, cells, strict=False) if name.strip()}
                if any(row.values()):
                    yield offsets[0], row
                offsets.clear()
        except csv.Error as error:
            raise UserError(f"{self.path}, line {self.header_line + reader.line_num}: {error}.") from None


def is_json_lines(path: Path) -> bool:
    """Whether a .json file's first line is a whole row."""
    try:
        first = json.loads(files.head(path).lstrip().splitlines()[0])
    except (ValueError, IndexError):
        return False
    return isinstance(first, dict) and any(map(names_a_file, first.values())) and not any(map(names_a_file, first))


def names_a_file(cell: Cell) -> bool:
    return isinstance(cell, str) and cell.lower().endswith(FILE_SUFFIXES)


class Paths:
    """Where the files that a table's cells name lie: beside the table, or in the usual folders near it."""

    def __init__(self, table: Path, sample: list[Row], request: Request) -> None:
        self.table, self.request = Path(files.absolute(table)), request
        self.default = paths.Home(files.absolute(request.s.image_dir or table.parent))
        columns = list(dict.fromkeys(name for row in sample for name in row))
        self.image = request.image_column(columns) or ""
        self.known = {*ALL_CONDITIONS, *request.labels, request.s.condition_column.lower(), self.image.lower()}
        self.homes: dict[str, paths.Home] = {}
        for column in set(columns) - {"id", request.prompt_column(columns)}:
            names = [row[column] for row in sample if names_a_file(row.get(column))][:TRIED]
            # By its bare name, a missing condition would be found as the photograph.
            fewest_kept = 1 if column == self.image else 2
            if names and (home := paths.find_home(names, self.candidates(column), fewest_kept)):
                self.homes[column] = home

    def candidates(self, column: str) -> list[str]:
        if column == self.image and self.request.s.image_dir:
            return [self.default.folder]
        stem = self.table.stem
        inside = (
            ["", "images", stem, f"images/{stem}"] if column == self.image else ["", column, "conditions", "labels"]
        )
        near = [files.absolute(folder / name) for folder in self.table.parents[:2] for name in inside]
        return [self.default.folder, *near]

    def lie_within(self) -> bool:
        """Whether the pictures are in the table's own folder."""
        return Path(self.homes.get(self.image, self.default).folder).is_relative_to(self.table.parent)

    def of(self, row: Row) -> dict[str, str]:
        """The absolute paths that a row names, by column."""
        found = {}
        for column, cell in row.items():
            is_known = column in self.homes or column.lower() in self.known or column.startswith(("winner", "loser"))
            if is_known and names_a_file(cell):
                found[column] = self.homes.get(column, self.default).path(cell)
        return found

    def resolve(self, row: Row) -> Row:
        found = self.of(row)
        named = {"id": images.public_name(row[self.image])} if self.image in found else {}
        return named | row | {column: Path(path) for column, path in found.items()}

    def folders_of(self, picture: str) -> list[str]:
        """Those in a picture's written path, less those that also hold the table, which say nothing of one row."""
        folders = paths.with_slashes(picture).split("/")[:-1]
        if not paths.is_absolute(picture):
            return folders
        folders = self.homes.get(self.image, self.default).path(picture).split("/")[:-1]
        return folders[len(os.path.commonprefix([folders, self.default.folder.split("/")])) :]


class Table:
    """A table in any format, with its column names tidied and its cells turned into paths."""

    def __init__(self, path: Path, request: Request) -> None:
        self.path, self.request = path, request
        self.names: dict[str, str] = {}
        self.format: Format
        if path.suffix.lower() in (".csv", ".tsv"):
            self.format = Csv(path, request.s.image_column)
        elif path.suffix.lower() != ".json" or is_json_lines(path):
            self.format = JsonLines(path)
        else:
            self.format = JsonList(path)
        sample = [row for _, row in islice(self.records(), SAMPLED)]
        self.columns = list(dict.fromkeys(name for row in sample for name in row))
        self.paths = Paths(path, sample, request)
        self.split_column = first_of(self.columns, SPLIT_COLUMNS)

    def column_name(self, written: str) -> str:
        """`depth_file_name` is the `datasets` library's way to name the files of `depth`."""
        if written not in self.names:
            name, s = written.strip().lower(), self.request.s
            is_chosen = name in (s.image_column.lower(), s.condition_column.lower())
            self.names[written] = name if is_chosen else usual_spelling(name).removesuffix("_file_name")
        return self.names[written]

    def records(self, start: int = 0) -> Records:
        for position, row in self.format.records(start):
            yield position, {self.column_name(name): cell for name, cell in row.items()}

    def split_of(self, row: Row) -> str:
        """By its column, or else by its picture's folder."""
        cell = row.get(self.split_column or "")
        if isinstance(cell, str) and (self.split_column == "split" or splits.canonical(cell) in splits.NAMES):
            return splits.canonical(cell)
        name = row.get(self.paths.image)
        return splits.of_folders(self.paths.folders_of(name)) if isinstance(name, str) else ""

    def read(self, limit: int | None) -> Listing:
        positions, shapes = array("q"), array("i")
        known_shapes: dict[tuple[str, ...], int] = {}  # Which columns a row fills. Few rows differ in that.
        columns = dict.fromkeys(self.columns)
        known_splits: dict[str, str] = {}
        row_splits = []
        is_whole = True
        for position, row in files.progress(self.records(), f"reading {self.path.name}"):
            filled = tuple(name for name, cell in row.items() if not is_empty(cell))
            if filled not in known_shapes:
                known_shapes[filled] = len(known_shapes)
                columns |= dict.fromkeys(row)
            positions.append(position)
            shapes.append(known_shapes[filled])
            split = self.split_of(row)
            row_splits.append(known_splits.setdefault(split, split))
            if limit and len(positions) >= max(limit, SAMPLED) and not any(known_splits):
                is_whole = False
                break

        def row_at(index: int) -> Row:
            with closing(self.records(positions[index])) as records:
                return self.paths.resolve(next(records)[1])

        def named_files(rows: np.ndarray) -> Iterator[str]:
            wanted = np.zeros(rows.max(initial=-1) + 1, bool)
            wanted[rows] = True
            for is_wanted, (_, row) in zip(wanted, self.records(), strict=False):
                if is_wanted:
                    yield from self.paths.of(row).values()

        return Listing(
            count=len(positions),
            columns=list(columns | {"id": None}) if self.paths.image else list(columns),
            row=row_at,
            is_whole=is_whole,
            has=lambda column: np.array([column in shape for shape in known_shapes], bool)[np.array(shapes, int)],
            files=named_files,
            table=self.path,
            splits=row_splits if splits.of_cells(known_splits) else (),
            labels=[name for name in columns if name in self.paths.homes or name in ALL_CONDITIONS],
        )

    def part(self, split: str) -> Part:
        return Part(split, self.read)

    def says_more_than_names(self) -> bool:
        """A list of licences or of scores does not make a table the data."""
        has_labels = len(self.paths.homes) > 1 or ALL_CONDITIONS & set(self.columns)
        has_split = self.split_column or splits.in_name(self.path.name)
        return bool(has_labels or has_split or self.request.prompt_column(self.columns))


def if_it_lists_pictures(path: Path, request: Request) -> Table | None:
    """For a file that was met in a folder, and may be anything."""
    if path.stem.lower() == "metadata" and path.suffix.lower() != ".json":
        return Table(path, request)
    if not re.search("|".join(map(re.escape, images.SUFFIXES)).encode(), files.head(path).replace(b"\0", b"").lower()):
        return None
    try:
        table = Table(path, request)
    except UserError as error:
        if isinstance(error, NoHeader) or path.suffix.lower() == ".json":
            return None
        raise
    return table if table.paths.image in table.paths.homes and table.says_more_than_names() else None
