"""The pictures that a ControlNet has been trained or chosen on, as 64-bit keys of their pixels.

The keys tell anyone who has a picture whether it was used. So the list of the folder `controlnet` is
`controlnet.seen.npz` beside it, and is not uploaded with it. Format 2 kept it inside, as `seen.npz`.
"""

import io
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cpo.runtime import hub
from cpo.runtime.writing import write

FILE = "seen.npz"


@dataclass
class Seen:
    """One such list. Curated data has one too, of the pictures that its pairs were made from."""

    trained: set[int] = field(default_factory=set)
    chosen: set[int] = field(default_factory=set)  # Validation pictures, by which these weights were picked.
    by_row: bool = False  # Whether any of its data was split by row number, as in format 2.

    def __contains__(self, key: int) -> bool:
        return key in self.trained or key in self.chosen

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(self.trained | other.trained, self.chosen | other.chosen, self.by_row or other.by_row)

    def write(self, path: Path) -> None:
        buffer = io.BytesIO()
        trained, chosen = (np.sort(np.fromiter(keys, np.uint64)) for keys in (self.trained, self.chosen))
        np.savez(buffer, trained=trained, chosen=chosen, by_row=self.by_row)
        write(path, buffer.getvalue())

    def save(self, folder: Path) -> None:
        """As the list of the ControlNet in `folder`."""
        self.write(beside(folder))
        (folder / FILE).unlink(missing_ok=True)


def beside(folder: Path) -> Path:
    folder = folder.resolve()
    return folder.parent / f"{folder.name}.{FILE}"


def read(path: Path) -> Seen:
    if not path.is_file():
        return Seen()
    with np.load(path) as lists:
        return Seen(set(lists["trained"].tolist()), set(lists["chosen"].tolist()), bool(lists.get("by_row", True)))


def load(folder: Path) -> Seen:
    return read(beside(folder)) | read(folder / FILE)


def by(controlnet: str) -> Seen:
    """Nothing is known of a ControlNet from elsewhere. A weights file takes the list of its folder."""
    if controlnet == hub.NEW:
        return Seen()
    path = hub.locate(controlnet)
    return load(path if path.is_dir() else path.parent)
