"""WebDataset shards, read in place. A shard is presented as a folder, so that folders.py can pair its files."""

import posixpath
import tarfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from cpo import images
from cpo.columns import Cell
from cpo.data.formats import files
from cpo.data.formats.folders import Folder
from cpo.data.formats.listings import Listing, Part
from cpo.data.formats.source import Request
from cpo.errors import UserError


class Member(NamedTuple):
    """a/000.canny.png has the folder a, the key 000, the field canny and the suffix .png."""

    name: str
    folder: str
    key: str
    field: str
    suffix: str

    @property
    def sample(self) -> tuple[str, str]:
        """Members belong together if their names agree up to the first dot."""
        return self.folder, self.key


def parse(name: str) -> Member:
    folder, base = posixpath.split(name)
    stem, suffix = posixpath.splitext(base)
    key, _, field = stem.partition(".")
    return Member(name, folder, key, field, suffix)


def as_folder(names: list[str]) -> dict[str, str]:
    """Each member by its path in a folder with a subfolder for each field: 000.canny.png becomes canny/000.png."""
    members = list(map(parse, names))
    pictures: dict[tuple[str, str], list[Member]] = defaultdict(list)
    for member in members:
        if member.suffix.lower() in images.SUFFIXES:
            pictures[member.sample].append(member)
    has_fields = any(len(group) > 1 for group in pictures.values())
    has_rivals = any(Counter(picture.field for picture in group)[""] > 1 for group in pictures.values())

    def subfolder(member: Member) -> str:
        own = pictures[member.sample]
        if member not in own:
            is_caption = any(member.field in ("", picture.field, picture.suffix[1:]) for picture in own)
            return "captions" if is_caption else member.field
        if has_rivals and not member.field:  # 000.jpg and 000.png differ only in their suffixes.
            return member.suffix[1:]
        return (member.field or "image") if has_fields else ""

    paths: dict[str, str] = {}
    for member in members:
        path = member.name
        if member.sample in pictures:
            path = posixpath.join(member.folder, subfolder(member), member.key + member.suffix)
        paths[member.name if path in paths else path] = member.name
    return paths


class Tar:
    """The files of one shard, for a `Folder`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        try:
            with tarfile.open(root, "r:") as shard:
                found = {posixpath.normpath(member.name): member for member in shard if member.isfile()}
        except tarfile.TarError as error:
            raise UserError(f"{root} is not a plain tar file ({error}). Extract it, or fetch it again.") from None
        self.members = as_folder([name for name in found if not any(map(files.is_hidden, name.split("/")))])
        self.spans = {name: (found[member].offset_data, found[member].size) for name, member in self.members.items()}

    def cell(self, name: str) -> Cell:
        start, size = self.spans[name]
        with self.root.open("rb") as file:
            file.seek(start)
            return file.read(size)

    def size(self, name: str) -> int:
        return self.spans[name][1]

    def holder(self, name: str) -> str:
        return files.absolute(self.root)

    def own_name(self, name: str) -> str:
        return self.members[name]


def shard(path: Path, split: str, request: Request) -> Part:
    def read(limit: int | None) -> Listing:
        store = Tar(path)
        folder = Folder(store, list(store.members), request)
        everything = range(len(folder.pictures))
        folder.refuse_twins(everything)
        return folder.listing(everything)

    return Part(split, read)
