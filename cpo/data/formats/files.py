"""Files on disk: finding them and reading their text."""

import codecs
import hashlib
import json
import mmap
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from cpo.columns import Cell
from cpo.errors import UserError, require
from cpo.runtime import runs
from cpo.settings import Json

PATIENCE = 2.0  # Seconds.


def progress[A](items: Iterable[A], doing: str) -> Iterator[A]:
    """The items, with a progress bar on rank 0 once they have taken a while."""
    yield from tqdm(items, doing, delay=PATIENCE, leave=False, disable=os.environ.get("RANK", "0") != "0")


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX")) or name.lower() in ("thumbs.db", "desktop.ini")


def walk(root: Path) -> list[str]:
    """All files, relative to the root and in a fixed order, less hidden ones and our own outputs."""
    real_root = root.resolve()
    followed: list[Path] = []

    def is_new(folder: Path) -> bool:
        """A link is followed unless it leads to files that are listed anyway."""
        if not folder.is_symlink():
            return True
        target = folder.resolve()
        is_inside = target.is_relative_to(real_root) and not any(map(is_hidden, target.relative_to(real_root).parts))
        if is_inside or real_root.is_relative_to(target) or any(map(target.is_relative_to, followed)):
            return False
        followed.append(target)
        return True

    files = []
    for folder, subfolders, names in progress(os.walk(root, followlinks=True), "listing folders"):
        visible = [Path(folder, name) for name in sorted(subfolders) if not is_hidden(name)]
        subfolders[:] = [path.name for path in visible if not runs.read_settings(path) and is_new(path)]
        inside = Path(folder).relative_to(root).parts
        files += ["/".join([*inside, name]) for name in sorted(names) if not is_hidden(name)]
    return files


def absolute(path: str | Path) -> str:
    """With / on every system. Paths are compared in this form only."""
    return os.path.abspath(path).replace(os.sep, "/")


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def printable(name: str) -> str:
    """A file name that is not UTF-8 keeps its odd bytes as escapes."""
    return name.encode(errors="backslashreplace").decode()


def in_words(names: Sequence[str]) -> str:
    if len(names) <= 3:
        return printable(", ".join(names))
    return printable(f"{len(names):,} files ({names[0]}, ..., {names[-1]})")


@contextmanager
def as_utf8(where: object) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise UserError(f"{where} is not UTF-8 text. Save it as UTF-8.") from None


def to_text(content: bytes, where: object) -> str:
    with as_utf8(where):
        if b"\0" in content:
            raise UnicodeError
        return content.decode("utf-8-sig")


def parse_json(text: str, where: object) -> Cell:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{where} is not valid JSON ({error}). Correct it.") from None


def parse_object(text: str, where: object) -> Json:
    value = parse_json(text, where)
    require(isinstance(value, dict), f"{where} must be a JSON object, in braces.")
    return dict(value)


def read_object(path: Path) -> Json:
    return parse_object(to_text(path.read_bytes(), path), path)


def head(path: Path) -> bytes:
    if not path.is_file():  # A broken link.
        return b""
    with path.open("rb") as file:
        return file.read(1 << 20).removeprefix(codecs.BOM_UTF8)


def contains(path: Path, pattern: bytes) -> bool:
    if not size(path):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return re.search(pattern, content) is not None


def size(path: str | Path) -> int:
    """0 for a file that is not there."""
    return os.path.getsize(path) if os.path.exists(path) else 0


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
