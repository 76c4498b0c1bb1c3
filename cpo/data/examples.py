"""One row of any data, as an example for one task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from PIL import Image

from cpo import images
from cpo.columns import IMAGE_COLUMNS, POSE_COLUMNS, PROMPT_COLUMNS, Cell, Row, find_column, first_of, is_empty
from cpo.data.formats import poses
from cpo.data.formats.files import printable
from cpo.errors import require
from cpo.settings import DataOptions
from cpo.tasks.base import Label, Task

Kind = Literal["images", "triplets", "pairs"]  # Source data, CPO's curated data, and DPO's.


@dataclass(kw_only=True)
class Example:
    """Pictures are uint8 (H, W, 3) at the run's resolution. In a pair, `image` and `condition` are the winner."""

    index: int
    id: str
    prompt: str
    image: np.ndarray
    file: Cell  # The image as it was stored.
    size: tuple[int, int] = (0, 0)  # The original's width and height.
    to_rgb: Callable[[Image.Image], Image.Image] = images.rgb  # With or without its colour profile.
    key: int = 0  # Stands for the stored pixels.
    condition: np.ndarray | None = None
    losing_image: np.ndarray | None = None  # In DPO's pairs.
    losing_condition: np.ndarray | None = None  # In CPO's triplets.
    label: Label = None  # What the condition is drawn from.
    target: Label = None  # What the judge is held against; usually the label.
    is_detected: bool = False  # Whether the label is the detector's.

    @property
    def original(self) -> Image.Image:
        """The whole image at its own size, also with --crop. It is decoded anew, since it may take 50 MB to keep."""
        return self.to_rgb(images.decode(self.file))

    @property
    def c(self) -> np.ndarray:
        """The condition, once the example has one."""
        assert self.condition is not None, "detect_conditions comes first"
        return self.condition

    def set_label(self, task: Task, label: Label) -> None:
        self.label = label
        self.condition = np.asarray(task.draw(label).convert("RGB"))
        if self.target is None:
            self.target = label


def detect_conditions(task: Task, examples: list[Example], again: bool = False) -> None:
    """c^w = R(I) where the data has no condition, or `again` for every example."""
    chosen = [example for example in examples if again or example.condition is None]
    if chosen:
        found = task.detect([example.image for example in chosen], task.s.detector)
        for example, label in zip(chosen, found, strict=True):
            example.set_label(task, label)
            example.is_detected = True


def with_usable_conditions(task: Task, examples: list[Example], again: bool = False) -> list[Example]:
    """Detect the conditions, then keep the examples whose condition holds something to follow."""
    detect_conditions(task, examples, again)
    return [example for example in examples if task.usable(example.label, example.target)]


class Reader:
    """Finds the columns that matter in a data set, and makes examples of its rows."""

    def __init__(self, s: DataOptions, task: Task, columns: list[str], for_scoring: bool = False) -> None:
        self.s, self.task = s, task.reading(s, columns)
        self.to_rgb = images.in_srgb if s.colour_profiles else images.rgb
        self.id = find_column(columns, ["id"])
        self.prompt = find_column(columns, PROMPT_COLUMNS, s.prompt_column)
        self.image = find_column(columns, IMAGE_COLUMNS, s.image_column)
        is_source_and_target = self.image == first_of(columns, ["target"]) and first_of(columns, ["source"])
        if is_source_and_target and not (self.task.column or s.condition_column):
            self.task = task.reading(replace(s, condition_column="source"), columns)
        # Models are scored on the published drawing, as in the paper. Curation and training draw their own, so
        # that a winner is what the model was given, and differs from its loser in nothing but the label.
        self.drawn = first_of(columns, [task.drawn_column]) if for_scoring and self.task.column else None
        self.winner = find_column(columns, [f"winner_{s.task}", "winner"])
        self.loser = find_column(columns, [f"loser_{s.task}", "loser"])
        require(self.image, f"No image column among {', '.join(columns)}. Name it with --image-column.")

        self.kind: Kind = "images"
        if "winner_image" in columns:
            self.kind, self.winner = "pairs", "condition"
        elif self.winner and self.loser:
            self.kind = "triplets"

    def caption(self, row: Row) -> str:
        cell = row.get(self.prompt or "")
        if isinstance(cell, list):
            cell = next(iter(cell), None)
        return "" if cell is None else printable(str(cell).strip())

    def columns_read(self) -> set[str | None]:
        conditions = self.task.columns_read() if self.kind == "images" else [self.winner, self.loser, "loser_image"]
        return {self.image, self.drawn, *conditions}

    def square(self, picture: Image.Image, nearest: bool = False) -> np.ndarray:
        return images.squash(self.task.framed(picture), self.s.resolution, nearest)

    def drawn_condition(self, cell: Cell) -> np.ndarray:
        return self.square(images.rgb(images.decode(cell), "black"), self.task.discrete)

    def with_keypoints(self, row: Row, size: tuple[int, int]) -> Row:
        """A task that reads poses gets them in one form, whichever program wrote them."""
        column = self.task.column
        if self.task.columns != POSE_COLUMNS or not column or column not in row:
            return row
        return row | {column: poses.unpack(row[column], size)}

    def example(self, index: int, row: Row) -> Example:
        file = row.get(self.image or "")
        stored = images.decode(file)
        example = Example(
            index=index,
            id=images.public_name(str(row.get(self.id or "", index))),
            prompt=self.caption(row),
            image=self.square(self.to_rgb(stored)),
            file=file,
            size=stored.size,
            to_rgb=self.to_rgb,
            key=images.key(images.rgb(stored)),
        )
        if self.kind == "images":
            label, example.target = self.task.read(self.with_keypoints(row, stored.size), stored.size)
            if label is not None:
                example.set_label(self.task, label)
                if self.drawn and not is_empty(row.get(self.drawn)):
                    example.condition = self.drawn_condition(row[self.drawn])
            return example
        example.condition = self.drawn_condition(row.get(self.winner or ""))
        if self.kind == "triplets":
            example.losing_condition = self.drawn_condition(row.get(self.loser or ""))
        else:
            example.losing_image = self.square(self.to_rgb(images.decode(row.get("loser_image"))))
        return example
