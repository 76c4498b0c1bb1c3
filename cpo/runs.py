"""An output folder: one writer at a time, one set of settings, and files that appear whole."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from cpo.errors import UserError, require

if TYPE_CHECKING:
    from cpo.distributed import World
    from cpo.settings import Common

FORMAT = 1
ALWAYS_FREE = ("out", "device", "compile", "dry_run")
MAY_GROW = ("limit", "steps", "samples")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and move it to `path` once it is safely on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, content: str | bytes | memoryview) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: object) -> None:
    write(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_settings(folder: Path) -> dict[str, Any]:
    """What a stage recorded in this folder; empty if none did."""
    try:
        saved = json.loads((folder / "settings.json").read_bytes())
        version, _ = saved["format"], saved["stage"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}
    require(version <= FORMAT, f"{folder} has format {version}, from a newer release. Upgrade to read it.")
    return dict(saved)


def continues(key: str, old: Any, new: Any) -> bool:
    if key in MAY_GROW:
        return new is None or (old is not None and new >= old)
    return set(old) <= set(new) if isinstance(old, list) and isinstance(new, list) else old == new


class Run:
    """Holds `--out` while a stage writes to it.

    `work` has the patterns of the files that the stage must not mix with another run's; a folder
    without any may be taken over. `free` names the settings that may change on resuming.
    """

    def __init__(self, stage: str, s: "Common", world: "World", work: list[str], free: Collection[str]) -> None:
        self.folder, self.world, self.work, self.free = Path(s.out), world, work, {*ALWAYS_FREE, *free}
        self.settings = {"format": FORMAT, "stage": stage} | asdict(s)
        self.lock = filelock.FileLock(self.folder / ".lock", timeout=0)

    def __enter__(self) -> "Run":
        self.world.on_first(self.claim)
        return self

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def claim(self) -> None:
        require(not self.folder.is_file(), f"--out {self.folder} is a file. Name a folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.compare()
        try:
            self.lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another run is writing to {self.folder}. Wait for it, or choose another --out.") from None

    def compare(self) -> None:
        saved = read_settings(self.folder)
        stage = saved.get("stage", self.settings["stage"])
        require(stage == self.settings["stage"], f"{self.folder} belongs to {stage}.py. Choose another --out.")
        patterns = self.work if saved else [*self.work, "settings.json"]
        found = next((path for pattern in patterns for path in self.folder.glob(pattern)), None)
        if found is None:
            return
        require(saved, f"{found} was not written by this stage and would be overwritten. Choose another --out.")
        differences = [
            f"{key} was {saved[key]!r} and is now {new!r}"
            for key, new in self.settings.items()
            if key in saved and key not in self.free and not continues(key, saved[key], new)
        ]
        require(
            not differences,
            f"{self.folder} holds a run with other settings: {'; '.join(differences)}. "
            "Restore them to continue it, or choose another --out.",
        )

    def record(self, **fingerprints: object) -> None:
        """Write settings.json, with fingerprints of the inputs, which must not have changed either."""
        self.settings |= fingerprints
        self.world.on_first(self.compare)
        self.world.on_first(lambda: write_json(self.folder / "settings.json", self.settings))
