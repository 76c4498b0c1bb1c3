"""The names under which data keeps its pictures, captions and conditions. Matched in any case, in this order."""

from collections.abc import Iterable
from typing import Any

from cpo.errors import require

type Cell = Any  # Whatever a file format stores: a path, bytes, a `datasets` image, text, nested lists.
type Row = dict[str, Cell]

IMAGE_COLUMNS = (
    *("image", "file_name", "filename", "file", "path", "image_path", "jpg", "winner_image"),
    *("img", "image_file", "image_name", "file_path", "filepath"),
    *("target", "source"),  # Where data has both, the source is the condition.
)
PROMPT_COLUMNS = ("prompt", "text", "caption", "captions", "description", "txt")
SPLIT_COLUMNS = ("split", "subset", "partition", "set")

CONDITION_COLUMNS = (
    *("condition", "conditions", "conditioning_image", "conditioning_images", "conditioning"),
    *("control_image", "control_images", "hint", "hints"),
)
LABEL_COLUMNS = (
    *("label_map", "label_maps", "labels", "panoptic_labels", "annotations", "mask", "masks"),
    *("seg", "seg_maps", "segmentationclass"),
)
POSE_COLUMNS = ("pose", "keypoints", "poses", "openpose")
CANNY_COLUMNS = ("control_canny", "canny", "edges", "edge")
HED_COLUMNS = ("control_hed", "hed", "softedge")
LINEART_COLUMNS = ("control_lineart", "lineart", "line_art")
DEPTH_COLUMNS = ("control_depth", "depth", "depths", "depth_map", "depth_maps")
ALL_CONDITIONS = frozenset(
    (*CONDITION_COLUMNS, *LABEL_COLUMNS, *POSE_COLUMNS, *CANNY_COLUMNS, *HED_COLUMNS, *LINEART_COLUMNS, *DEPTH_COLUMNS)
) | {"seg_map", "panoptic_seg_map", "control_seg", "control_pose"}


def first_of(columns: Iterable[str], candidates: Iterable[str]) -> str | None:
    """The first candidate that the data has, as the data spells it."""
    known = {name.strip().lower(): name for name in columns}
    return next((known[name.lower()] for name in candidates if name and name.lower() in known), None)


def find_column(columns: list[str], candidates: Iterable[str], override: str = "") -> str | None:
    """As `first_of`, unless a flag names another column, or `none`."""
    if override == "none":
        return None
    if not override:
        return first_of(columns, candidates)
    found = first_of(columns, [override])
    require(found, f"The data has no column '{override}'. It has: {', '.join(columns)}.")
    return found


def is_empty(cell: Cell) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, list) and not cell)
