"""Files that appear whole, or not at all."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor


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
    if isinstance(content, str):  # A file name that is not UTF-8 keeps its odd bytes as escapes.
        content = content.encode(errors="backslashreplace")
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: object) -> None:
    write(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_safetensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Straight from the tensors, with no copy of the file in memory. A full disk raises OSError."""
    for left_by_a_kill in path.parent.glob(".tmp??????"):  # safetensors' own temporary files.
        left_by_a_kill.unlink()
    with atomic(path) as partial:
        partial.touch()
        usual_mode = partial.stat().st_mode
        try:
            save_file(tensors, partial, {"format": "pt"})
        except SafetensorError as error:
            if number := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from None
            raise
        partial.chmod(usual_mode)  # safetensors lets only the owner read its files.


def write_torch(path: Path, value: object) -> None:
    """torch.save, which takes one storage at a time from the GPU. A full disk raises OSError."""
    with atomic(path) as partial, partial.open("wb") as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:  # torch closes its archive after a failed write, and reports only that.
            raise error.__context__ or error from None
