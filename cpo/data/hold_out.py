"""Which pictures are kept from training, in data that has no validation split. docs/held_out.md has the rules.

Each picture draws a number between 0 and 1 from its perceptual hash, and is held out if that is below the share.
Rows that show one picture are twins, and all take the draw of one of them.
"""

import hashlib
import io
import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import filelock
import imagehash
import numpy as np
from PIL import Image, ImageOps

from cpo import images
from cpo.data.formats import files, parquet
from cpo.data.formats.source import Source, fingerprint
from cpo.errors import BadRow
from cpo.runtime.writing import write

DEFAULT = 0.1
FEWEST = 2  # Data whose share would be fewer pictures gives up none.
HASH_SIDE = 16  # pHash keeps the signs of 16 x 16 frequencies.
TWIN_DISTANCE = 48  # The most of those 256 bits in which twins differ. Unrelated photographs differ in about half.
DRAW_SIDE = 5  # The draw comes from the lowest frequencies alone, which resizing and compression seldom change.
CACHED_FROM = 100  # The number of rows from which the result is kept on disk.

# Which twin's draw counts. Brightening clips the highlights and so changes a hash, which makes the darkest twin the
# most like the original. With --limit it must be the first, since later rows are not read. Formats 1 and 2 did not
# look at pictures, and went by the row's number.
Rule = Literal["darkest", "first", "row"]


class Name(NamedTuple):
    """What --data says: LOCATION[:SPLIT][:held-out[-SHARE]]"""

    location: str
    split: str = ""
    held_out: float = 0.0

    def __str__(self) -> str:
        parts = [self.location, self.split]
        if self.held_out:
            parts.append("held-out" if self.held_out == DEFAULT else f"held-out-{self.held_out!r}")
        return ":".join(filter(None, parts))


def parse(text: str) -> Name:
    """A colon in the name of an existing file or folder is part of that name."""
    location, split, share = text, "", 0.0
    if not Path(location).exists() and (found := re.fullmatch(r"(?s)(.*):held-out(?:-(0\.\d+))?", location)):
        location, share = found[1], float(found[2] or DEFAULT)
    if not Path(location).exists() and (found := re.fullmatch(r"(?s)(?!miniature:\w+$)(.*):(\w+)", location)):
        location, split = found[1], found[2]
    return Name(location, split, share)


class Pictures(NamedTuple):
    """For each of a list of rows, the picture that it shows."""

    twin: np.ndarray  # The place in that list of the row that stands for it and for all its twins.
    draw: np.ndarray  # That row's draw. It is 1 for a row that cannot be read, which is never held out.


class Look(NamedTuple):
    """What is measured of one row's picture. It is the same for a picture and its mirror image."""

    hashes: np.ndarray = np.zeros((2, HASH_SIDE**2 // 64), np.uint64)  # As it is, and mirrored.
    draw: float = 1.0
    brightness: float = math.inf


def look(source: Source, column: str, index: int) -> Look:
    try:
        picture = images.rgb(images.decode(source.row(index).get(column), enough=256))
    except BadRow:
        return Look()
    small = picture.convert("L").resize((4 * HASH_SIDE, 4 * HASH_SIDE), Image.Resampling.LANCZOS)  # As pHash does.
    bits = np.array([imagehash.phash(side, HASH_SIDE).hash for side in (small, ImageOps.mirror(small))])
    lowest = min(side[:DRAW_SIDE, :DRAW_SIDE].tobytes() for side in bits)
    draw = int.from_bytes(hashlib.sha256(lowest).digest()[:6]) / 2**48
    return Look(np.packbits(bits).view(np.uint64).reshape(2, -1), draw, float(np.asarray(small).mean()))


def find_twins(looks: list[Look], rule: Rule) -> Pictures:
    """Take the rows in the rule's order. Each joins the earliest row that it resembles, if there is one."""
    order = [row for row, one in enumerate(looks) if one.draw < 1]
    if rule == "darkest":
        order.sort(key=lambda row: (looks[row].brightness, looks[row].draw))
    words = np.array([looks[row].hashes[0] for row in order], np.uint64).T.copy()  # (words, rows)
    twin = np.arange(len(looks))
    for place, row in enumerate(files.progress(order, "comparing pictures")):
        differing = np.bitwise_count(words[:, : place + 1] ^ looks[row].hashes[..., None])
        is_near = differing.sum(1, dtype=np.uint16).min(0) <= TWIN_DISTANCE  # The row itself always is.
        twin[row] = twin[order[is_near.argmax()]]
    return Pictures(twin, np.array([looks[row].draw for row in twin]))


def pictures(source: Source, column: str, rows: np.ndarray, rule: Rule) -> Pictures:
    """Of these rows, in rising order. Larger data is read once, and again only when one of its files has changed."""

    def read() -> Pictures:
        with ThreadPoolExecutor(4) as pool:
            looks = pool.map(partial(look, source, column), rows.tolist())
            return find_twins([next(looks) for _ in files.progress(rows, "hashing pictures")], rule)

    stamp = source.stamp(rows[-1] + 1) if len(rows) >= CACHED_FROM else ""
    if not stamp:
        return read()
    key = fingerprint([stamp, column, rows.tolist(), rule, HASH_SIDE, TWIN_DISTANCE, DRAW_SIDE])
    path = parquet.cache_folder() / f"twins-{key}.npz"
    with filelock.FileLock(path.with_suffix(".lock")):  # One rank reads, and the others take its result.
        if not path.exists():
            buffer = io.BytesIO()
            np.savez(buffer, **read()._asdict())
            write(path, buffer.getvalue())
    with np.load(path) as stored:
        return Pictures(**stored)


def mask(source: Source, column: str, wanted: int | None, share: float, rule: Rule) -> np.ndarray:
    """True for the rows that are held out: of the first `wanted`, if the rule can do without the rest."""
    if rule == "row":
        return by_row(source.count, share)
    count = min(source.count, wanted) if wanted and rule == "first" else source.count
    if count * share < FEWEST:
        return np.zeros(count, bool)
    found = pictures(source, column, np.arange(count), rule)
    return (found.draw < share) & (len(np.unique(found.twin)) * share >= FEWEST)


def by_row(count: int, share: float) -> np.ndarray:
    """Format 2 held out one row from each block of 1 / share rows."""
    held = np.zeros(count, bool)
    if count * share >= FEWEST:
        edges = np.ceil(np.arange(math.ceil(count * share) + 1) / share)
        chosen = (edges[:-1] + np.random.default_rng(0).random(len(edges) - 1) * np.diff(edges)).astype(int)
        held[chosen[chosen < count]] = True
    return held


def rows_needed(limit: int, share: float, held_out: bool) -> int:
    """About how many rows to open for `limit` of them to be on the chosen side."""
    if not share:
        return limit
    return math.ceil(limit / (share if held_out else 1 - share) + (FEWEST + 1) / share)
