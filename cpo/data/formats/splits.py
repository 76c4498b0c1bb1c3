"""Which split a folder, a file or a row belongs to, and which one to read. "" stands for none."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from cpo.columns import ALL_CONDITIONS
from cpo.data.formats.source import Request
from cpo.errors import require

NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
PICTURE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages", "photos", "rgb")
FILLERS = ("set", "data", "split", "panoptic", "stuff")  # As in train_set and panoptic_val2017.


@lru_cache(maxsize=4096)
def canonical(name: str) -> str:
    """val2017 is validation. A name of the data's own stays, in lower case."""
    name = unicodedata.normalize("NFKC", name).strip().rstrip(".").lower()
    return NAMES.get(name.rstrip("0123456789"), name)


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def in_name(name: str) -> str:
    """Of a file whose name has the split among its words."""
    found = {NAMES[word] for word in words(name) if word in NAMES}
    return found.pop() if len(found) == 1 else ""


@lru_cache(maxsize=4096)
def of_folder(name: str) -> tuple[str, str]:
    """The split and the rest of the name: train_images is (train, images). train_station is no split."""
    rest = "_".join(word for word in words(name) if word not in NAMES and word not in FILLERS)
    says_what = not rest or rest in PICTURE_FOLDERS or rest in ALL_CONDITIONS or f"{rest}s" in ALL_CONDITIONS
    split = in_name(name) if says_what else ""
    return (split, rest) if split else ("", name.lower())


def of_folders(folders: Iterable[str]) -> str:
    return next((split for split, _ in map(of_folder, folders) if split), "")


def of_file(relative: str) -> str:
    """Of a table or a shard, by its path inside the data."""
    *folders, name = relative.split("/")
    if folders == ["data"] and (shard := re.match(r"(\w+)-\d{5}-of-\d{5}", name)):  # The hub's layout.
        return canonical(shard[1])
    return of_folders(folders) or in_name(name)


def of_cells(cells: Iterable[object]) -> list[str]:
    """Of rows, by a column. One that names no usual split, such as a fold's number, divides nothing."""
    names = [canonical(cell) if isinstance(cell, str) else "" for cell in cells]
    return names if set(names) & set(NAMES.values()) else []


def home_of_the_rest(sizes: Mapping[str, float]) -> str:
    """The split of the rows that name none, given each split's size. "" if they are strays."""
    others = [size for split, size in sizes.items() if split not in ("", "train")]
    if not others or ("train" not in sizes and sizes.get("", 0) >= max(others)):
        return "train"
    return ""


def available(sizes: Mapping[str, float]) -> tuple[str, ...]:
    """Empty if the data is not divided. A `train` folder among `bus` and `car` does not divide it."""
    found = {split or home_of_the_rest(sizes) for split in sizes} - {""}
    if found == {"train"} and "" in sizes:
        return ()
    usual = [split for split in ("train", "validation", "test") if split in found]
    return (*usual, *sorted(found - set(usual)))


def choose(request: Request, splits: Collection[str]) -> str:
    wanted, name = canonical(request.split), request.name
    if not splits:
        require(
            wanted == "train" or not request.named,
            f"{name} has no split '{request.split}': it is not divided. Give {name} for all of it, or {name}:held-out "
            "for the share that training keeps back.",
        )
        return ""
    if wanted not in splits and not request.named:
        if len(splits) == 1:
            return next(iter(splits))
        if wanted == "validation" and "test" in splits:
            return "test"
    require(wanted in splits, f"{name} has no split '{request.split}'. Write {name}:SPLIT with {', '.join(splits)}.")
    return wanted
