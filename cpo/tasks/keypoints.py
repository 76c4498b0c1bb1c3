"""Stored keypoints, as COCO's 17 joints: checking them, and fitting them to the run's square."""

from typing import NamedTuple

import numpy as np

from cpo import images
from cpo.columns import Cell
from cpo.errors import BadLabel
from cpo.settings import Json
from cpo.tasks.keypoint_scores import People

PARTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
NAMES = ("nose", *(f"{side}_{part}" for part in PARTS for side in ("left", "right")))
VISIBLE = 0.5  # The confidence above which a joint counts as seen.
MARGIN = 0.1  # Of the picture's side: a joint this far outside it still counts.
NOT_KEYPOINTS = (
    "its pose is not N x 17 x 3 keypoints, nor OpenPose's or YOLO's, and a drawn skeleton can be neither "
    "redrawn nor scored. Give keypoints, or --condition-column none to detect them"
)


class Stored(NamedTuple):
    """The people in one picture, in the pixels that their file uses."""

    joints: np.ndarray  # (N, 17, 3)
    frame: tuple[int, int]  # The width and height that they refer to.
    records: list[Json] | None = None  # COCO's, with areas and crowds.


def as_joints(values: Cell) -> np.ndarray:
    """(N, 17, 3), from nested or flat lists. Without a third value, a joint is hidden at (0, 0)."""
    array = np.array(values, float)
    if array.ndim > 1 and array.shape[-1] in (2, 3):
        if array.shape[-2] != 17 and (array.ndim > 2 or len(array) % 17):
            raise ValueError
        width = array.shape[-1]
    else:
        width = 2 if array.shape[-1] % 51 else 3
    array = array.reshape(-1, 17, width)
    return array if width == 3 else np.dstack([array, (array > 0).any(2)])


def inside(joints: np.ndarray, frame: tuple[int, int], margin: float = 0.0) -> np.ndarray:
    fractions = joints[..., :2] / frame
    return np.asarray(((fractions >= -margin) & (fractions <= 1 + margin)).all(2))


def hide(joints: np.ndarray, kept: np.ndarray) -> None:
    joints[~kept] = 0
    joints[kept, 2] = 1


def read(cell: Cell, shape: tuple[int, int]) -> Stored:
    """From `Stored` or plain numbers. A visible joint gets a third value of 1, and a hidden one becomes (0, 0, 0)."""
    try:
        stored = cell if isinstance(cell, Stored) else Stored(as_joints(cell), shape)
    except (ValueError, TypeError, LookupError):
        raise BadLabel(NOT_KEYPOINTS) from None
    joints, frame, _ = stored
    images.check_shape(frame, shape)
    hide(joints, joints[..., 2] > VISIBLE)  # COCO's flags 1 and 2 pass too.
    if not np.isfinite(joints).all() or 0 < joints[..., :2].max(initial=0) <= 1:
        raise BadLabel("its keypoints are not in pixels. Give x and y in the upright picture's own pixels")
    seen, is_near = joints[..., 2] > 0, inside(joints, frame, MARGIN)
    if 3 * (seen & ~is_near).sum() > seen.sum():
        raise BadLabel(
            f"{(seen & ~is_near).sum()} of its {seen.sum()} joints lie outside the picture, which is {frame[0]} x "
            f"{frame[1]}. Give x and y in the upright picture's own pixels"
        )
    hide(joints, seen & is_near)
    return stored


def cropped(stored: Stored, box: tuple[int, int, int, int]) -> Stored:
    """Joints outside the box are hidden. A person's area shrinks as their own box does."""
    corner, frame = np.array(box[:2]), (box[2] - box[0], box[3] - box[1])
    joints = stored.joints - [*corner, 0]
    hide(joints, (joints[..., 2] > 0) & inside(joints, frame))
    if not stored.records or not has_areas(stored.records):
        return Stored(joints, frame)
    records, kept = [], []
    for index, record in enumerate(stored.records):
        start, size = np.array(record["bbox"][:2]) - corner, np.array(record["bbox"][2:])
        low, high = start.clip(0, frame), (start + size).clip(0, frame)
        share = (high - low).prod() / max(size.prod(), 1e-9)
        if share > 0:
            records.append(record | {"bbox": [*low, *(high - low)], "area": record["area"] * share})
            kept.append(index)
    return Stored(joints[kept], frame, records)


def has_areas(records: list[Json]) -> bool:
    return all("area" in person and "bbox" in person for person in records)


def scaled(stored: Stored, size: int) -> People:
    joints, frame, records = stored
    scale = size / np.array(frame)
    joints[..., :2] *= scale
    if records is None or not has_areas(records):
        return People(joints[joints[..., 2].any(1)])
    return People(
        joints,
        areas=[person["area"] * scale.prod() for person in records],
        boxes=[person["bbox"] * np.tile(scale, 2) for person in records],
        crowds=[person.get("iscrowd", 0) for person in records],
    )
