"""Matching the paths that tables and lists have written, perhaps on another machine, to the files that are here."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

from cpo import images
from cpo.data.formats import files


def with_slashes(written: str) -> str:
    return written.replace("\\", "/")


def is_absolute(written: str) -> bool:
    """On any system."""
    return bool(PureWindowsPath(written).root)


class Home(NamedTuple):
    """Where one column's files lie."""

    folder: str
    prefix: str = ""  # What their paths start with that does not exist here, such as D:/sets/kites/.

    def path(self, written: str) -> str:
        name = with_slashes(written).removeprefix(self.prefix)
        return files.absolute(name if is_absolute(name) else f"{self.folder}/{name}")


def prefixes(names: Sequence[str], fewest_kept: int) -> Iterator[str]:
    """What may be cut from the paths that lead out of the data, shortest first."""
    outside = [name.split("/") for name in map(with_slashes, names) if is_absolute(name) or name.startswith("../")]
    cuts = {tuple(parts[:depth]) for parts in outside for depth in range(1, len(parts) - fewest_kept + 1)}
    return ("/".join(cut) + "/" for cut in sorted(sorted(cuts), key=len))


def find_home(names: Sequence[str], folders: Sequence[str], fewest_kept: int = 1) -> Home | None:
    """The first folder that has one of the named files, by as much of its path as any folder has."""
    for prefix in ["", *prefixes(names, fewest_kept)]:
        for folder in folders:
            home = Home(folder, prefix)
            if any(os.path.exists(home.path(name)) for name in names):
                return home
    return None


def parts_of(path: str) -> tuple[str, ...]:
    """Without a picture's suffix, which a list may leave out."""
    stem = posixpath.splitext(path)[0] if files.suffix(path) in images.SUFFIXES else path
    return tuple(posixpath.normpath(with_slashes(stem)).split("/"))


class Finder:
    """Finds the pictures that a line of a list means. A line may have fewer or more leading folders than they do."""

    def __init__(self, pictures: Iterable[tuple[str, str]]) -> None:
        """Each picture comes as its path, and that path without folders such as images/."""
        self.by_tail: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self.by_whole: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name, short_name in pictures:
            parts = parts_of(name)
            for start in range(len(parts)):
                self.by_tail[parts[start:]].append(name)
            for whole in {parts, parts_of(short_name)}:
                self.by_whole[whole].append(name)

    def find(self, line: str) -> list[str]:
        parts = parts_of(line)
        found = self.by_whole.get(parts) or self.by_tail.get(parts)
        for start in range(1, len(parts)):
            found = found or self.by_whole.get(parts[start:])
        return found or []
