"""Pictures with their captions and labels as files of their own, paired by name."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from cpo import images
from cpo.columns import ALL_CONDITIONS, POSE_COLUMNS, PROMPT_COLUMNS, Cell, Row
from cpo.data.formats import files, paths, splits
from cpo.data.formats.listings import Listing, Part
from cpo.data.formats.source import Request
from cpo.errors import BadRow, UserError, require

CAPTION_FOLDERS = (*PROMPT_COLUMNS, "prompts", "texts")
TEXTS = (".txt", ".caption", ".json")  # Of two captions for one picture, the first is read.
NEVER_PAIRED = ("readme", "license", "classes")
# With the columns' own names, the words that mark a twin of the photographs, as in normal_maps/ or 0_scribble.png.
TWIN_WORDS = (
    *("label", "control", "cond", "guide", "segmentation", "normal", "normals", "scribble", "sketch"),
    *("rendered", "overlay"),
)
# Up to three folders with nearly the same names may be photographs and conditions. More are taken for numbered frames.
MOST_TWINS, TWIN_OVERLAP = 3, 0.8
PEEKED = 20  # Text files that are read to tell what their kind holds.
MOST_READ = 5000  # Captions that are read to count the empty ones.
YOLO_POSE_LENGTHS = ({5 + 17 * 2}, {5 + 17 * 3})

type Parent = tuple[str, tuple[str, ...]]  # A split, and a folder within it.


class Store(Protocol):
    """Where a `Folder`'s files are kept: on disk, or in a tar shard."""

    root: Path

    def cell(self, name: str) -> Cell: ...

    def size(self, name: str) -> int: ...

    def holder(self, name: str) -> str:
        """The absolute path of the file on disk that holds this one."""

    def own_name(self, name: str) -> str:
        """What its owner calls it."""


class Disk:
    """The files under one folder."""

    def __init__(self, root: Path) -> None:
        self.root, self.absolute = root, files.absolute(root).rstrip("/")

    def cell(self, name: str) -> Cell:
        return self.root / name

    def size(self, name: str) -> int:
        return files.size(self.root / name)

    def holder(self, name: str) -> str:
        return f"{self.absolute}/{name}"

    def own_name(self, name: str) -> str:
        return name


@dataclass(slots=True)
class File:
    """One file, and what its path says about it."""

    name: str  # Its path from the root.
    split: str
    role: str  # What its folder or its name says that it is, such as depth or captions. Empty if they do not.
    folder: tuple[str, ...]  # Less the folders that name a split or a role.
    stem: str
    suffix: str
    column: str = ""  # Empty if it is not read.

    @property
    def key(self) -> tuple[str, tuple[str, ...], str]:
        return self.split, self.folder, self.stem


class Folder:
    """Sorts files into photographs and their captions and labels, and finds each photograph's split."""

    def __init__(self, store: Store, names: Sequence[str], request: Request) -> None:
        self.store, self.request = store, request
        self.chosen = request.s.condition_column.lower()
        self.chosen_prompt = request.s.prompt_column.lower()
        self.roles = {*ALL_CONDITIONS, *CAPTION_FOLDERS, *request.labels, self.chosen, self.chosen_prompt}
        self.roles -= {"", "none"}
        self.image_column = "image"  # Or the folder that --image-column names.
        self.files = self.place(names)
        self.find_roles_in_names()
        self.pictures = [file for file in self.files if file.suffix in images.SUFFIXES and not file.role]
        self.find_columns()
        self.sides: list[dict[str, File]] = [{} for _ in self.pictures]
        self.unpaired = self.pair()
        self.paired = sorted({column for sides in self.sides for column in sides})
        self.columns = sorted({*self.paired, *self.unpaired})
        self.lists: list[str] = []  # Files such as val.txt, which name a split's pictures.
        self.splits = self.find_splits()
        self.is_divided = len(splits.available(Counter(self.splits))) > 1

    # What each file is

    def place(self, names: Sequence[str]) -> list[File]:
        holders = defaultdict(set)  # The stems of each folder's pictures.
        for name in names:
            if files.suffix(name) in images.SUFFIXES:
                *path, base = name.split("/")
                holders[tuple(path)].add(os.path.splitext(base)[0])
        namesakes = Counter(stem for stems in holders.values() for stem in stems)
        children = defaultdict(set)  # Of each folder, the subfolders that have pictures.
        for folders in holders:
            for depth, name in enumerate(folders):
                children[folders[:depth]].add(splits.of_folder(name)[1])
        named = self.request.s.image_column.lower()
        if named and any(named in subfolders for subfolders in children.values()):
            self.image_column = named

        def picture_folders(parent: tuple[str, ...]) -> set[str]:
            if named and named in children[parent]:
                return {named}
            if {"source", "target"} <= children[parent]:
                return {"target"}
            return children[parent].intersection(splits.PICTURE_FOLDERS)

        @cache
        def is_twin(word: str, folders: tuple[str, ...]) -> bool:
            """normal/ is a class of photographs, unless its files have the names of others."""
            stems = holders.get(folders, ())
            is_marked = not {*self.roles, *TWIN_WORDS}.isdisjoint(splits.words(word))
            return is_marked and 2 * sum(namesakes[stem] > 1 for stem in stems) > len(stems)

        @cache
        def read_path(folders: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
            """The role, and the folders that are left. Whatever lies beside images/ is no photograph."""
            role, rest = "", []
            for depth, name in enumerate(folders):
                split, word = splits.of_folder(name)
                beside = picture_folders(folders[:depth])
                if word in beside or (split and not word):
                    continue
                if word == "source" and beside == {"target"} and self.chosen != word:
                    role = "condition"
                elif word in self.roles or (not role and (beside or is_twin(word, folders))):
                    role = "labels" if word == "label" != self.chosen else word
                else:
                    rest.append(name)
            return role, tuple(rest)

        placed = []
        for name in names:
            *path, base = name.split("/")
            folders, (stem, suffix) = tuple(path), os.path.splitext(base)
            role, rest = read_path(folders)
            if not role and suffix.lower() in images.SUFFIXES and picture_folders(folders):
                role = "beside images"
            placed.append(File(name, splits.of_folders(folders), role, rest, stem, suffix.lower()))
        return placed

    def find_roles_in_names(self) -> None:
        """0_depth.png, 0.depth.png and depth_0.png belong to 0.jpg, if there is one."""
        stems = {file.stem for file in self.files if file.suffix in images.SUFFIXES and not file.role}
        keys = {file.key for file in self.files if file.suffix in images.SUFFIXES and not file.role}
        words = "|".join(map(re.escape, sorted({*self.roles, *TWIN_WORDS}, key=len, reverse=True)))
        after = re.compile(rf"(?P<stem>.+?)[-_.](?P<role>{words})", re.IGNORECASE)
        before = re.compile(rf"(?P<role>{words})[-_.](?P<stem>.+)", re.IGNORECASE)
        marked = [(file, after.fullmatch(file.stem) or before.fullmatch(file.stem)) for file in self.files]
        with_photographs = {file.folder for file, found in marked if file.key in keys and not found}
        for file, found in marked:
            if found and file.role and file.stem not in stems and found["stem"] in stems:
                file.stem = found["stem"]
            elif found and not file.role and (file.split, file.folder, found["stem"]) in keys:
                is_caption_of_label = file.suffix in TEXTS and file.key in keys
                if not is_caption_of_label:
                    file.stem, file.role = found["stem"], found["role"].lower()
            elif found and not file.role and file.folder not in with_photographs and found["stem"] in stems:
                # A program's output folder, such as OpenPose's with 0_rendered.png and 0_keypoints.json.
                file.stem, file.role, file.folder = found["stem"], found["role"].lower(), ()

    def stems(self) -> set[str]:
        """What a picture's other files may be called: a.txt or a.jpg.txt."""
        return {stem for file in self.pictures for stem in (file.stem, os.path.basename(file.name))}

    def find_columns(self) -> None:
        stems = self.stems()
        kinds = defaultdict(list)
        for file in self.files:
            if file.suffix in TEXTS:
                if file.stem in stems or (file.role and file.stem.lower() not in NEVER_PAIRED):
                    kinds[file.role, file.suffix].append(file)
            elif file.role and file.suffix in images.SUFFIXES + images.RAW_SUFFIXES:
                is_skeleton = file.role in POSE_COLUMNS and file.role != self.chosen
                file.column = "control_pose" if is_skeleton else file.role
        for (role, suffix), kind in kinds.items():
            kind.sort(key=lambda file: file.stem not in stems)
            column = self.column_of_texts(role, suffix, kind)
            for file in kind:
                file.column = column

    def column_of_texts(self, role: str, suffix: str, kind: list[File]) -> str:
        """Told by what the first few hold, since a .txt may be a caption, keypoints or boxes."""
        texts: list[str] = []
        for file in kind:
            if len(texts) < PEEKED and 0 < self.store.size(file.name) < 1 << 20:
                texts.append(images.file_bytes(self.store.cell(file.name)).decode("utf-8-sig", "replace").strip())
        pose = role if role and role == self.chosen else "pose"
        if suffix == ".json":
            if any("pose_keypoints_2d" in text or re.match(r"\[\s*\[[\s\[]*[-\d]", text) for text in texts):
                return pose
            return "prompt" if any(map(self.caption_in_json, texts)) else ""
        lines = [line for text in texts for line in text.splitlines() if line.strip()]
        if lines and all(re.fullmatch(r"\s*\d+(\s+[-+.\deE]+){4,}\s*", line) for line in lines):
            return pose if {len(line.split()) for line in lines} in YOLO_POSE_LENGTHS else ""
        if role and role == self.chosen_prompt:
            return role
        return "prompt" if not role or role in CAPTION_FOLDERS else ""

    def caption_in_json(self, text: str) -> Cell:
        try:
            record = json.loads(text)
        except ValueError:
            return None
        return record.get(self.request.prompt_column(record)) if isinstance(record, dict) else None

    # Which picture it belongs to

    def pair(self) -> dict[str, str]:
        """Give each picture its files. Returns the columns that do not pair up, with the reason."""
        by_stem = defaultdict(list)
        for index, picture in enumerate(self.pictures):
            by_stem[picture.stem].append(index)
            by_stem[os.path.basename(picture.name)].append(index)  # a.jpg.txt
        by_key, by_parent = defaultdict(list), defaultdict(list)
        for stem, indices in by_stem.items():
            for index in indices:
                picture = self.pictures[index]
                by_key[picture.split, picture.folder, stem].append(index)
                by_parent[picture.split, picture.folder[:-1], stem].append(index)

        orphans = defaultdict(list)
        for file in self.files:
            if not file.column:
                continue
            owners = by_key.get(file.key)
            if not owners and file.role and len(by_parent.get(file.key, ())) == 1:
                owners = by_parent[file.key]  # scene/depth/0.png belongs to scene/colour/0.jpg.
            owners = owners or self.owners_elsewhere(file, by_stem.get(file.stem, []))
            for index in owners:
                self.attach(index, file)
            if not owners and file.role and file.role != "beside images":
                orphans[file.column].append(file)

        unpaired = {}
        for column, lost in orphans.items():
            bare = next((p for p, sides in zip(self.pictures, self.sides, strict=True) if column not in sides), None)
            if bare:  # Where every picture has its file, the others are only left over.
                unpaired[column] = files.printable(
                    f"{len(lost):,} files such as {lost[0].name} match no picture, while pictures such as {bare.name} "
                    "have none. Give each the name and subfolder of its picture"
                )
        return unpaired

    def owners_elsewhere(self, file: File, namesakes: list[int]) -> list[int]:
        """masks/0.png belongs to cats/0.jpg, if no other picture has that name."""
        if not file.role or not namesakes:
            return []
        picture = self.pictures[namesakes[0]]
        if any(self.pictures[index].key != picture.key for index in namesakes):
            return []
        folders_agree = all(a == b for a, b in zip(reversed(file.folder), reversed(picture.folder), strict=False))
        splits_agree = file.split == picture.split or not (file.split and picture.split)
        return namesakes if folders_agree and splits_agree else []

    def attach(self, index: int, file: File) -> None:
        def rank(side: File) -> tuple[bool, int]:
            return side.stem == self.pictures[index].stem, TEXTS.index(side.suffix) if side.suffix in TEXTS else 0

        other = self.sides[index].setdefault(file.column, file)
        if other is not file:
            clash = files.printable(f"{other.name} and {file.name} in {self.store.root}")
            require(rank(other) != rank(file), f"{clash} share a name. Remove one.")
            self.sides[index][file.column] = min(other, file, key=rank)

    def find_splits(self) -> list[str]:
        """By folder; or else by lists such as val.txt; or else by file name, if every picture's has one."""
        by_folder = [picture.split for picture in self.pictures]
        if any(by_folder):
            return by_folder
        if listed := self.read_lists():
            return [listed.get(picture.name, "") for picture in self.pictures]
        by_name = [splits.in_name(picture.stem) for picture in self.pictures]
        return by_name if all(by_name) and len(set(by_name)) > 1 else by_folder

    def read_lists(self) -> dict[str, str]:
        """The split of each picture that a list names. One that is in two lists is kept out of training."""
        stems = {picture.stem for picture in self.pictures}
        lists = [file for file in self.files if file.suffix == ".txt" and file.stem.lower() in splits.NAMES]
        lists = [file for file in lists if file.stem not in stems]
        if not lists:
            return {}
        finder = paths.Finder((file.name, "/".join([*file.folder, file.stem])) for file in self.pictures)
        listed: dict[str, str] = {}
        for file in sorted(lists, key=lambda file: splits.canonical(file.stem) != "train"):
            found = []
            for line in self.text(file).splitlines():
                meant = finder.find(line.strip())
                require(
                    len(set(map(paths.parts_of, meant))) <= 1,
                    f"'{line.strip()}' in {file.name} may mean {files.in_words(meant[:2])} or others. List each "
                    "picture with its folder.",
                )
                found += meant
            if found:
                listed |= dict.fromkeys(found, splits.canonical(file.stem))
                self.lists.append(file.name)
        return listed

    def refuse_twins(self, chosen: Sequence[int]) -> None:
        """input/ and output/ with the same names may be conditions and photographs, or just two classes."""
        if self.chosen or self.lists or self.request.is_old_run:
            return
        sizes: Counter[tuple[Parent, str]] = Counter()
        # For a folder and a path, those of its subfolders that have a picture at that path.
        namesakes: dict[tuple[Parent, tuple[str, ...], str], dict[str, int]] = defaultdict(dict)
        for index in chosen:
            picture = self.pictures[index]
            folders = (*picture.folder, ".")  # A folder's own pictures count as a subfolder.
            for depth, name in enumerate(folders):
                parent = picture.split, folders[:depth]
                sizes[parent, name] += 1
                namesakes[parent, picture.folder[depth + 1 :], picture.stem][name] = index
        shared = Counter(
            (parent, tuple(holders))
            for (parent, _, _), holders in namesakes.items()
            if 1 < len(holders) <= MOST_TWINS and not all(self.sides[index] for index in holders.values())
        )
        for (parent, names), count in shared.items():
            if count > 1 and count >= TWIN_OVERLAP * max(sizes[parent, name] for name in names):
                raise UserError(files.printable(twins_message(self.store.root, names)))

    # Rows

    def text(self, file: File) -> str:
        return files.to_text(images.file_bytes(self.store.cell(file.name)), files.printable(file.name))

    def cell(self, file: File) -> Cell:
        if file.suffix not in TEXTS:
            return self.store.cell(file.name)
        try:
            text = self.text(file)
        except UserError as error:
            raise BadRow(str(error).rstrip(".")) from None
        if file.column in ("prompt", self.chosen_prompt):
            return self.caption_in_json(text) if file.suffix == ".json" else " ".join(text.split())
        return text if file.suffix == ".json" else {"yolo": text}

    def top(self, picture: File) -> str:
        """train/ in train/a.png: names count from inside a split's own folder."""
        first, slash, _ = picture.name.partition("/")
        return first + slash if self.is_divided and slash and splits.canonical(first) == picture.split else ""

    def row(self, index: int) -> Row:
        picture = self.pictures[index]
        row = {
            "id": self.store.own_name(picture.name).removeprefix(self.top(picture)),
            self.image_column: self.store.cell(picture.name),
        }
        return row | {column: self.cell(file) for column, file in self.sides[index].items()}

    def has(self, index: int, column: str) -> bool:
        file = self.sides[index].get(column)
        if file is None or file.suffix not in TEXTS:
            return file is not None or column in ("id", self.image_column)
        if column != "prompt" or len(self.pictures) > MOST_READ:
            return self.store.size(file.name) > 0
        try:
            return bool(self.cell(file))
        except BadRow:
            return False

    def holders(self, index: int) -> list[str]:
        return [self.store.holder(file.name) for file in (self.pictures[index], *self.sides[index].values())]

    @cached_property
    def sides_by_path(self) -> dict[str, dict[str, File]]:
        return {self.store.holder(file.name): sides for file, sides in zip(self.pictures, self.sides, strict=True)}

    def listing(self, chosen: Sequence[int]) -> Listing:
        return Listing(
            count=len(chosen),
            columns=["id", self.image_column, *self.columns],
            row=lambda index: self.row(chosen[index]),
            has=lambda column: np.array([self.has(index, column) for index in chosen], bool),
            files=lambda rows: dict.fromkeys(path for row in rows for path in self.holders(chosen[row])),
            splits=[self.splits[index] for index in chosen],
            labels=[column for column in self.paired if column not in ("prompt", self.chosen_prompt)],
            unpaired=self.unpaired,
        )

    def part(self, chosen: Sequence[int]) -> Part:
        return Part("", lambda limit: self.listing(chosen))


def twins_message(root: Path, folders: Sequence[str]) -> str:
    if "." in folders:
        subfolder = max(folders, key=lambda name: name != ".")
        found = f"the pictures in '{subfolder}' have the names of those beside it"
        remedy = f"If they are the conditions, give --condition-column {subfolder}"
    else:
        found = f"{' and '.join(map(repr, folders))} hold pictures with the same names"
        remedy = "Name the photographs with --image-column, and any conditions with --condition-column"
    return f"In {root}, {found}. {remedy}. If all are photographs, give --condition-column none."
