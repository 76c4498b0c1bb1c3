"""held-out.zip in curated data: rows of its source that were not curated, for validation and scoring.

Each split is a JSON list of rows, SPLIT.json, whose pictures lie in the folder SPLIT/.
"""

import io
import json
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from cpo import images
from cpo.columns import Cell, Row
from cpo.data.formats.source import Source, fingerprint
from cpo.errors import UserError, require
from cpo.runtime import runs
from cpo.runtime.writing import atomic
from cpo.settings import READING_FLAGS

FILE = "held-out.zip"
HELD_OUT = "held-out"
MEMBER = "zip member"  # The key of a cell that stands for a picture in the archive.


def is_picture(cell: Cell) -> bool:
    if isinstance(cell, dict):
        return cell.keys() == {"bytes", "path"}  # As `datasets` stores one.
    return isinstance(cell, Path | bytes | Image.Image) or (isinstance(cell, str) and cell.startswith("hf://"))


def stored(cell: Cell, archive: zipfile.ZipFile, split: str) -> Cell:
    """The cell as JSON can hold it. Pictures go into the archive, without their names and metadata."""
    if isinstance(cell, Path) and cell.suffix.lower() == ".json":
        return images.file_bytes(cell).decode("utf-8-sig")
    if is_picture(cell):
        content = images.for_sharing(cell)
        member = f"{split}/{len(archive.filelist):06}.{Image.open(io.BytesIO(content)).format}".lower()
        archive.writestr(zipfile.ZipInfo(member), content)  # With no date, so the same rows give the same file.
        return {MEMBER: member}
    if isinstance(cell, dict):
        return {name: stored(part, archive, split) for name, part in cell.items()}
    return cell


def plain(value: object) -> object:
    """For what JSON has no form of its own."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def write(folder: Path, splits: dict[str, Iterable[Row]]) -> None:
    with atomic(folder / FILE) as partial, zipfile.ZipFile(partial, "w") as archive:
        for split, rows in splits.items():
            listed = [stored(row, archive, split) for row in rows]
            if listed:
                archive.writestr(zipfile.ZipInfo(f"{split}.json"), json.dumps(listed, default=plain))


def open_archive(folder: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(folder / FILE)
    except zipfile.BadZipFile:
        raise UserError(f"{folder / FILE} is damaged. Copy it again, or run its curate.py command again.") from None


def splits(folder: Path) -> list[str]:
    if not (folder / FILE).exists():
        return []
    with open_archive(folder) as archive:
        return [name.removesuffix(".json") for name in archive.namelist() if name.endswith(".json")]


def read(folder: Path, split: str) -> Source:
    require(split in splits(folder), f"The curated data in {folder} carries no {split} pictures. Name other data.")
    archive = open_archive(folder)
    origin = runs.read_settings(folder)
    rows = json.loads(archive.read(f"{split}.json"))

    def loaded(cell: Cell) -> Cell:
        if not isinstance(cell, dict):
            return cell
        return archive.read(cell[MEMBER]) if MEMBER in cell else {name: loaded(part) for name, part in cell.items()}

    return Source(
        row=lambda index: loaded(rows[index]),
        count=len(rows),
        columns=list(rows[0]),
        sizes=lambda count: fingerprint(member.CRC for member in archive.filelist),
        stamp=lambda count: fingerprint([split, *(member.CRC for member in archive.filelist)]),
        origin=origin,
        reading={name: origin[name] for name in READING_FLAGS},
    )
