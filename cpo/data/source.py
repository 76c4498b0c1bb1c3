"""Rows from anywhere, behind one small interface."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from cpo.errors import require

Row = dict[str, Any]

# Columns are matched without regard to case, in this order.
IMAGE_COLUMNS = ("image", "file_name", "filename", "file", "path", "image_path", "jpg")
PROMPT_COLUMNS = ("prompt", "text", "caption", "captions", "description", "txt")
CONDITION_COLUMNS = ("condition", "conditions", "conditioning_image", "conditioning_images", "conditioning")
LABEL_COLUMNS = ("label_map", "label_maps", "labels", "panoptic_labels", "annotations", "mask", "masks")


@dataclass
class Source:
    row: Callable[[int], Row]  # Reads one row, and no other.
    count: int
    columns: list[str]
    fingerprint: str  # Changes when the rows do, but not with --limit.

    def column(self, candidates: Iterable[str], override: str = "") -> str | None:
        if override == "none":
            return None
        known = {name.strip().lower(): name for name in self.columns}
        found = next((known[name] for name in ([override.lower()] if override else candidates) if name in known), None)
        require(found or not override, f"The data has no column '{override}'. It has: {', '.join(self.columns)}.")
        return found


def fingerprint(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()[:16]
