"""Open any data, and turn its rows into examples for one task."""

import glob
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image

from cpo import hub, images, runs
from cpo.data import arrow, files, shards
from cpo.data.source import IMAGE_COLUMNS, PROMPT_COLUMNS, Row, Source
from cpo.errors import BadLabel, BadRow, UserError, require
from cpo.miniature import scenes
from cpo.settings import Common
from cpo.tasks import TASKS

A = TypeVar("A")
B = TypeVar("B")
Indices = Sequence[int]

# The three kinds of data, and how each is come by.
KINDS = {
    "images": "source images. Give --data the data that curate.py would read",
    "triplets": "CPO triplets. Make them with: python curate.py {flags} --objective cpo",
    "pairs": "DPO pairs. Make them with: python curate.py {flags} --objective dpo",
}


@dataclass
class Example:
    """Pictures are uint8 (H, W, 3) at the run's resolution; in a list of two, the winner is first."""

    index: int
    id: str
    prompt: str
    images: list[np.ndarray]
    conditions: list[np.ndarray]
    label: Any = None  # What the condition is drawn from: keypoints, class ids or a map.
    target: Any = None  # What the judge is held against; usually the label.
    file: Any = None  # The image as it was stored.
    original: Image.Image | None = None  # The image at its own size.


def open_source(name: str, split: str, limit: int | None, s: Common) -> Source:
    named = re.fullmatch(r"(.+):(\w+)", name)
    if named and not Path(name).exists():
        name, split = named.groups()
    if named and (drawn := re.fullmatch(r"scenes(?:-(\d+))?", name)):
        require(split in scenes.SPLITS, f"The scenes have no split '{split}'. Choose from {', '.join(scenes.SPLITS)}.")
        count = int(drawn[1] or scenes.SPLITS[split])
        return Source(lambda index: scenes.scene(split, index), count, list(scenes.scene(split, 0)), split)
    if "*" in name and (matches := sorted(glob.glob(name))):
        return arrow.read_dataset(name, split, limit, [Path(match) for match in matches])
    remedy = f"Make it with: python curate.py {s.data_flags()} --objective {name[-3:]}"
    require(
        Path(name).exists() or not name.endswith(("/curate-cpo", "/curate-dpo")), f"{name} does not exist. {remedy}"
    )
    path = hub.local(name)
    if path is None:
        return arrow.read_dataset(name, split, limit, [])
    if path.is_file():
        suffix = path.suffix.lower()
        if suffix == ".parquet":
            return arrow.read_dataset(str(path), split, limit, [path])
        require(suffix in (".json", *files.TABLES), f"Cannot read {path}. Give a folder, Parquet, JSON, JSONL or CSV.")
        return files.read_coco(path, s) if suffix == ".json" else files.read_tables([path], s)
    if saved := runs.read_settings(path):
        require(saved["stage"] == "curate", f"{path} is the output of {saved['stage']}.py. Give --data some data.")
        require(saved["task"] == s.task, f"{path} was curated for --task {saved['task']}. Use that task or other data.")
        return shards.read_curated(path)
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        return arrow.read_saved(path, split)
    if parquet := [file for file in files.walk(path) if file.suffix == ".parquet"]:
        return arrow.read_dataset(str(path), split, limit, parquet)
    return files.read_folder(path, split, s)


def prefetch(work: Callable[[A], B], items: Iterable[A], ahead: int = 4) -> Iterator[B]:
    """map(work, items), computed ahead in threads. Decoding and resizing release the GIL."""
    with ThreadPoolExecutor(ahead) as pool:
        waiting: deque[Future[B]] = deque()
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


class Data:
    """`s.data` opened for `s.task`. `kinds` are those of KINDS that the caller can use."""

    def __init__(self, s: Common, device: torch.device, split: str, kinds: Sequence[str] = ("images",)) -> None:
        self.s, self.device = s, device
        self.source = source = open_source(s.data, split, s.limit, s)
        self.count = min(source.count, s.limit or source.count)
        require(self.count, f"{s.data} holds no images. docs/data.md lists the formats.")
        self.task = TASKS[s.task].kind(s, source, device)
        self.prompt_column = source.column(PROMPT_COLUMNS, s.prompt_column)
        self.id_column = source.column(["id"])

        sides = [source.column([f"{side}_{s.task}", side]) for side in ("winner", "loser")]
        image_columns, condition_columns = [source.column(IMAGE_COLUMNS, s.image_column)], []
        self.kind = "pairs" if "winner_image" in source.columns else "triplets" if all(sides) else "images"
        if self.kind == "pairs":
            image_columns, condition_columns = ["winner_image", "loser_image"], ["condition"]
        elif self.kind == "triplets":
            condition_columns = [str(side) for side in sides]
        remedy = KINDS[kinds[0]].format(flags=s.data_flags())
        require(self.kind in kinds, f"{s.data} holds {self.kind}, but this needs {remedy}")
        require(all(image_columns), f"No image column among {', '.join(source.columns)}. Name it with --image-column.")
        self.image_columns, self.condition_columns = [str(column) for column in image_columns], condition_columns

        self.bad: dict[int, str] = {}
        self.reads = 0

    def describe(self) -> str:
        conditions = self.condition_columns or ([self.task.column] if self.task.column else [])
        return (
            f"{self.s.data}: {self.count:,} {self.kind}; "
            f"{f'captions from {self.prompt_column!r}' if self.prompt_column else 'no captions'}; "
            f"conditions {'from ' + ' and '.join(map(repr, conditions)) if conditions else 'detected in the images'}"
        )

    def probe(self) -> None:
        """Stop now if the first labels do not read: under a wrong numbering, some others would by chance."""
        for index in range(min(self.count, 32)):
            try:
                self.parse(index)
            except BadLabel as error:
                raise UserError(f"{self.s.data}, {error}.") from None
            except BadRow:
                pass  # Named when its turn comes.

    def parse(self, index: int) -> Example:
        row: Row = {}
        try:
            row = self.source.row(index)
            return self.from_row(index, row)
        except BadRow as error:
            raise type(error)(f"row {row.get(self.id_column or '', index)}: {error}") from error

    def from_row(self, index: int, row: Row) -> Example:
        prompt = row.get(self.prompt_column or "")
        prompt = next(iter(prompt), None) if isinstance(prompt, list) else prompt
        prompt = "" if prompt is None else str(prompt).strip()
        cells = [row.get(column) for column in self.image_columns]
        pictures = [images.rgb(images.decode(cell)) for cell in cells]
        squashed = [images.squash(picture, self.s.resolution) for picture in pictures]
        example = Example(index, str(row.get(self.id_column or "", index)), prompt, squashed, [])
        for column in self.condition_columns:
            drawn = images.rgb(images.decode(row.get(column)), "black")
            example.conditions.append(images.squash(drawn, self.s.resolution, self.task.discrete))
        if self.kind == "images":
            example.file, example.original = cells[0], pictures[0]
            label, example.target = self.task.read(row, pictures[0].size)
            if label is not None:
                self.set_label(example, label)
        return example

    def set_label(self, example: Example, label: Any) -> None:
        example.label, example.conditions = label, [np.asarray(self.task.draw(label).convert("RGB"))]
        example.target = label if example.target is None else example.target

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

    def detect_missing(self, examples: list[Example], everywhere: bool = False) -> None:
        """Step 3 of the paper's curation: c^w = R(I) where the data has no condition."""
        if missing := [example for example in examples if everywhere or not example.conditions]:
            found = self.task.detect([example.images[0] for example in missing], self.s.detector)
            for example, label in zip(missing, found, strict=True):
                self.set_label(example, label)

    def batches(self, groups: Iterable[Indices], redetect: bool = False) -> Iterator[tuple[Indices, list[Example]]]:
        """For each group of indices, the examples that are readable and have a condition to follow."""
        for group, read in prefetch(lambda group: (group, [self.read(index) for index in group]), groups, 2):
            examples = [example for example in read if example]
            self.detect_missing(examples, redetect)
            yield group, [example for example in examples if self.task.usable(example.label, example.target)]

    def groups(self, size: int) -> list[range]:
        return [range(start, min(start + size, self.count)) for start in range(0, self.count, size)]

    def held_out(self, name: str, limit: int) -> "Data":
        """Validation images, read with those of our column names that they have."""
        s = replace(self.s, data=name, limit=limit, image_dir="", caption_file="")
        try:
            columns = ["none", *(column.lower() for column in open_source(name, "validation", limit, s).columns)]
            flags = ("image_column", "prompt_column", "condition_column")
            absent: dict[str, Any] = {flag: "" for flag in flags if getattr(s, flag).lower() not in columns}
            data = Data(replace(s, **absent), self.device, "validation")
            data.probe()
        except UserError as error:
            raise UserError(f"{error} This is --val-data; `--val-data none` trains without it.") from None
        return data
