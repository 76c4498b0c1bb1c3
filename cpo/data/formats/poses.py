"""Poses as OpenPose, YOLO and COCO store them, turned into the one form that the pose task reads."""

import json
from pathlib import Path

import numpy as np

from cpo import images
from cpo.columns import Cell
from cpo.errors import BadLabel
from cpo.settings import Json
from cpo.tasks.keypoints import MARGIN, NOT_KEYPOINTS, Stored, as_joints

# Where COCO's joints are in OpenPose's two bodies.
OPENPOSE = {
    18: [0, 15, 14, 17, 16, 5, 2, 6, 3, 7, 4, 11, 8, 12, 9, 13, 10],
    25: [0, 16, 15, 18, 17, 5, 2, 6, 3, 7, 4, 12, 9, 13, 10, 14, 11],
}
OPENPOSE_VISIBLE = 0.05  # OpenPose draws the joints above this confidence. Its scores run lower than YOLO's.


def from_openpose(record: Json, shape: tuple[int, int]) -> Stored:
    frame = record.get("canvas_width") or shape[0], record.get("canvas_height") or shape[1]
    bodies = [np.reshape(person.get("pose_keypoints_2d") or [], (-1, 3)) for person in record["people"]]
    joints = np.array([body[OPENPOSE[len(body)]] for body in bodies if len(body)], float).reshape(-1, 17, 3)
    joints[..., 2] = joints[..., 2] > OPENPOSE_VISIBLE
    if joints[..., :2].max(initial=0) <= 1 + MARGIN:  # Fractions of the canvas.
        joints[..., :2] *= frame
    return Stored(joints, frame)


def from_yolo(text: str, shape: tuple[int, int]) -> Stored:
    """A line is a class, a box and the joints, in fractions of the picture."""
    joints = as_joints([line.split()[5:] for line in text.splitlines() if line.strip()])
    joints[..., :2] *= shape
    return Stored(joints, shape)


def from_coco(cell: Json, shape: tuple[int, int]) -> Stored:
    """The cell that coco.py makes: a picture's records, and its size if the file gives one."""
    joints = as_joints([np.ravel(person["keypoints"]) for person in cell["people"]])
    return Stored(joints, tuple(cell["size"]) if all(cell["size"]) else shape, cell["people"])


def unpack(cell: Cell, shape: tuple[int, int]) -> Cell:
    """`shape` is the picture's width and height. A cell that is in none of these forms is left to the task."""
    try:
        if isinstance(cell, Path) and cell.suffix.lower() == ".json":
            cell = images.file_bytes(cell).decode("utf-8-sig")
        if isinstance(cell, str) and cell:
            cell = json.loads(cell)
        if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], dict):
            cell = cell[0]  # ComfyUI saves a list of video frames, even for one picture.
        if not isinstance(cell, dict):
            return cell
        if "yolo" in cell:
            return from_yolo(cell["yolo"], shape)
        return from_coco(cell, shape) if "size" in cell else from_openpose(cell, shape)
    except (ValueError, TypeError, LookupError, AttributeError):
        raise BadLabel(NOT_KEYPOINTS) from None
