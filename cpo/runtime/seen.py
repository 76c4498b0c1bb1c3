"""The pictures that a ControlNet has been trained or chosen on. The list lies in its folder, as 64-bit keys."""

import io
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cpo.runtime import hub
from cpo.runtime.writing import write

FILE = "seen.npz"


@dataclass
class Seen:
    trained: set[int] = field(default_factory=set)
    chosen: set[int] = field(default_factory=set)  # Validation pictures, by which these weights were picked.

    def __contains__(self, key: int) -> bool:
        return key in self.trained or key in self.chosen

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(self.trained | other.trained, self.chosen | other.chosen)

    def save(self, folder: Path) -> None:
        buffer = io.BytesIO()
        trained, chosen = (np.sort(np.fromiter(keys, np.uint64)) for keys in (self.trained, self.chosen))
        np.savez(buffer, trained=trained, chosen=chosen)
        write(folder / FILE, buffer.getvalue())


def load(folder: Path) -> Seen:
    if not (folder / FILE).is_file():
        return Seen()
    with np.load(folder / FILE) as lists:
        return Seen(set(lists["trained"].tolist()), set(lists["chosen"].tolist()))


def by(controlnet: str) -> Seen:
    """Nothing is known of a ControlNet from elsewhere. A weights file takes the list that lies beside it."""
    if controlnet == hub.NEW:
        return Seen()
    path = hub.locate(controlnet)
    return load(path if path.is_dir() else path.parent)
