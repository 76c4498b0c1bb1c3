"""COCO's JSON: keypoints, panoptic segments and captions."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from cpo import images
from cpo.columns import Cell, Row, is_empty
from cpo.data.formats import files, paths, splits
from cpo.data.formats.listings import Listing, Part
from cpo.data.formats.source import Request
from cpo.errors import UserError, require
from cpo.settings import Json
from cpo.tasks.keypoints import NAMES

# The column that each kind of file fills, and what gives the kind away.
KINDS = {"pose": rb'"keypoints"\s*:[\s\["]*[-\d]', "label_map": b'"segments_info"', "prompt": b'"caption"'}
NUMBERS = ("keypoints", "area", "bbox")
LABEL_STUDIO = ("default", "default")  # The name and supercategory that it gives to all keypoints.
SIDES = {"l": "left", "r": "right"}


def is_coco(path: Path) -> bool:
    start = files.head(path).lstrip()
    keys = re.search(rb'"(images|annotations|categories)"\s*:\s*\[', start)
    return bool(not start.startswith(b"[") and keys and files.contains(path, b'"image_id"'))


def kind(path: Path) -> str:
    """Empty for a file that holds nothing of use, such as boxes."""
    return next((column for column, key in KINDS.items() if files.contains(path, key)), "")


def joint_order(category: Json, path: Path) -> list[int] | None:
    """Where COCO's joints are in this category's list; -1 for those that it lacks. None if it is COCO's own."""

    def spelling(name: object) -> frozenset[str]:
        words = splits.words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)))
        return frozenset(SIDES.get(word, word) for word in words)

    theirs = [spelling(name) for name in category.get("keypoints") or []]
    if not any(theirs):  # No names, or only numbers.
        return None
    order = [theirs.index(name) if name in theirs else -1 for name in map(spelling, NAMES)]
    unknown = [name for at, name in enumerate(category["keypoints"]) if at not in order]
    has_limbs = len(theirs) - len(unknown) >= 12
    require(
        not unknown or (has_limbs and len(theirs) != len(NAMES)),  # Among 17 names, an unknown one is a misspelling.
        f"{path} has joints that are not COCO's, such as {unknown[:3]}. Rename them to {', '.join(NAMES)}.",
    )
    if order == list(range(len(theirs))):
        return None
    require(
        (category.get("name"), category.get("supercategory")) != LABEL_STUDIO,
        f"{path} is from Label Studio, which names the joints in the order of its labels but stores them in the order "
        'of their model_index. Under "categories", put the "keypoints" in model_index order, and then change the '
        '"name" from "default" to "person".',
    )
    return order


def label_map(path: Path, segments: dict[int, int], names: dict[int, str]) -> Cell:
    """A panoptic PNG numbers its segments by colour. This is the map of their classes, with those classes' names.

    `segments` gives each segment's category. Pixel value k stands for classes[k - 1], unless the file names no
    categories: then the values are its own ids.
    """
    numbers = np.asarray(images.decode(path).convert("RGB")).astype(np.int32) @ [1, 1 << 8, 1 << 16]
    values = np.zeros(numbers.shape, np.uint16)
    for position, (segment, category) in enumerate(segments.items(), 1):
        values[numbers == segment] = position if names else category
    cell: Json = {"bytes": images.png(Image.fromarray(values))}
    if names:
        cell["classes"] = [names.get(category, f"id {category}") for category in segments.values()]
    return cell


class Coco:
    """One COCO file, with the captions that belong to it."""

    def __init__(self, path: Path, request: Request) -> None:
        self.path, self.request, self.kind = path, request, kind(path)
        require(self.kind, f"{path} has no keypoints, panoptic segments or captions. Give a COCO file that has.")
        self.subset = re.split("keypoints|panoptic|captions", path.stem)[-1]  # Such as _train2017.
        named = request.s.caption_file
        require(not named or Path(named).is_file(), f"--caption-file {named} does not exist.")
        beside = path if self.kind == "prompt" else path.with_name(f"captions{self.subset}.json")
        self.caption_file = Path(named or beside)

    @cached_property
    def captions(self) -> dict[object, list[str]]:
        captions = defaultdict(list)
        if self.caption_file.is_file():
            for entry in files.read_object(self.caption_file).get("annotations", []):
                captions[entry["image_id"]].append(entry.get("caption", ""))
        return captions

    def picture_home(self, names: list[str]) -> paths.Home:
        parent, subset = Path(files.absolute(self.path)).parent, self.subset.strip("_")
        bases = [parent, parent.parent, *self.path.resolve().parents[:2]]
        spellings = [subset, *(name for name, split in splits.NAMES.items() if split == splits.canonical(subset))]
        folders = [base / inside / name for name in spellings for base in bases for inside in ("images", "")]
        folders += [parent / "images", parent, parent.parent / "images", parent / "data"]
        if self.request.s.image_dir:
            folders = [Path(self.request.s.image_dir)]
        if home := paths.find_home(names[:100], list(map(files.absolute, folders))):
            return home
        raise UserError(f"The pictures of {self.path} were not found. Name their folder with --image-dir.")

    def people(self, content: Json) -> dict[object, list[Json]]:
        """By picture, with COCO's joints in COCO's order. A record without keypoints is only a box."""
        orders = {category["id"]: joint_order(category, self.path) for category in content.get("categories", [])}
        people = defaultdict(list)
        for record in content["annotations"]:
            if len(record.get("keypoints") or []):
                person = {key: np.array(record[key], float).tolist() for key in NUMBERS if key in record}
                person["iscrowd"] = int(record.get("iscrowd") or 0)
                if order := orders.get(record.get("category_id")):
                    joints = np.reshape([*np.ravel(person["keypoints"]), 0, 0, 0], (-1, 3))
                    person["keypoints"] = joints[order].ravel().tolist()
                people[record["image_id"]].append(person)
        return people

    def rows(self) -> Iterator[Row]:
        content = files.read_object(self.path)
        require(content.get("images"), f"{self.path} is not a COCO file: it lists no images.")
        names = [paths.with_slashes(picture["file_name"]) for picture in content["images"]]
        home = self.picture_home(names)
        classes = {int(one["id"]): str(one["name"]) for one in content.get("categories", []) if one.get("name")}
        people = self.people(content) if self.kind == "pose" else {}
        maps = {record["image_id"]: record for record in content["annotations"] if "segments_info" in record}
        for name, picture in zip(names, content["images"], strict=True):
            row = {"id": images.public_name(name), "image": Path(home.path(name))}
            row["prompt"] = self.captions.get(picture["id"], picture.get("description"))
            if self.kind == "pose":
                size = int(picture.get("width") or 0), int(picture.get("height") or 0)
                row["pose"] = {"people": people.get(picture["id"], []), "size": size}
            elif record := maps.get(picture["id"]):
                segments = {int(one["id"]): int(one["category_id"]) for one in record["segments_info"]}
                row["label_map"] = self.path.with_suffix("") / record["file_name"], segments, classes
            yield row

    def read(self, limit: int | None) -> Listing:
        try:
            rows = list(self.rows())
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise UserError(f"{self.path} is not in COCO's format ({error!r}). Export it again.") from None

        def row_at(index: int) -> Row:
            row = rows[index]
            return row | {"label_map": label_map(*row["label_map"])} if "label_map" in row else row

        def named_files(chosen: np.ndarray) -> Iterator[str]:
            for index in chosen:
                yield files.absolute(rows[index]["image"])
                if "label_map" in rows[index]:
                    yield files.absolute(rows[index]["label_map"][0])

        def has(row: Row, column: str) -> bool:
            if column == "pose":
                return any(np.any(person["keypoints"]) for person in row["pose"]["people"])
            return not is_empty(row.get(column))

        labels = [] if self.kind == "prompt" else [self.kind]
        captions = ["prompt"] if any(row["prompt"] for row in rows) else []
        return Listing(
            count=len(rows),
            columns=["id", "image", *labels, *captions],
            row=row_at,
            has=lambda column: np.array([has(row, column) for row in rows]),
            files=named_files,
            table=self.path,
            splits=[splits.of_folders(row["id"].split("/")[:-1]) for row in rows],
            labels=labels,
        )

    def part(self, split: str) -> Part:
        return Part(split, self.read)


def most_useful(paths: list[Path], request: Request) -> list[Coco]:
    """Of a folder's COCO files, those with the task's labels; or else those of any one kind."""
    kinds = {path: kind(path) for path in paths}
    present = [column for column in KINDS if column in kinds.values()]
    best = request.condition_column(present) or next(iter(present), None)
    return [Coco(path, request) for path in paths if kinds[path] == best]
