"""A folder of the user's: which of its files are the data, and which are left over."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cpo import images
from cpo.columns import Row
from cpo.data.formats import coco, files, folders, parquet, row_groups, splits, tables, tars
from cpo.data.formats.listings import Joined, Listing, Part
from cpo.data.formats.source import Request, Source
from cpo.errors import UserError, require

ARCHIVES = (".zip", ".gz", ".tgz", ".7z", ".rar", ".xz", ".bz2", ".zst")


def read_folder(root: Path, request: Request) -> Source:
    """Shards, if they hold more than lies loose; or else the tables that list the pictures; or else the pictures."""
    names = files.walk(root)
    folder = folders.Folder(folders.Disk(root), names, request)
    loose = len(folder.pictures)

    found = [name for name in names if files.suffix(name) == ".parquet"]
    tar_names = [name for name in names if files.suffix(name) == ".tar"]
    shards = [
        name for name in files.progress(sorted(found), "opening files") if parquet.holds_pictures(root / name, request)
    ]
    if not shards and not tar_names and not loose:
        shards = found  # So that the message is about their columns.
    if shards and reaches(loose, (row_groups.read_metadata(root / name).num_rows for name in shards)):
        named = {root / name: splits.of_file(name) for name in shards}
        joined = Joined(parquet.parts(named, request), request)
        unused = leftovers(joined, root, names, shards)
        return parquet.as_source(joined, list(named), unused)

    parts = [tars.shard(root / name, splits.of_file(name), request) for name in tar_names]
    if tar_names and reaches(loose + 1, (part.read(None).count for part in parts)):
        joined = Joined(parts, request)
        return joined.source(unused=leftovers(joined, root, names, tar_names))

    parts, read, covered = listed_parts(root, folder, request)
    unlisted = [index for index, picture in enumerate(folder.pictures) if covered.isdisjoint(above(picture.name))]
    if unlisted:
        folder.refuse_twins(unlisted)
        parts.append(folder.part(unlisted))
        request = replace(request, limit=None)
    if not parts:
        is_packed = any(files.suffix(name) in ARCHIVES for name in names)
        remedy = "Extract the archives" if is_packed else "Give the folder of photographs"
        found_instead = f", only {files.in_words(names)}" if names else ""
        raise UserError(f"{root} holds no images{found_instead}. {remedy}; docs/data.md lists the formats.")
    joined = Joined(parts, request)
    source = joined.source(unused=leftovers(joined, root, names, read + folder.lists))
    require(source.count, f"In {root}, {files.in_words(read)} lists no pictures. Fill it in, or remove it.")
    return source


def reaches(wanted: int, counts: Iterable[int]) -> bool:
    """Whether the counts add up to `wanted`. Takes no more of them than it must."""
    for count in counts:
        wanted -= count
        if wanted <= 0:
            return True
    return False


def above(name: str) -> list[str]:
    """The folders that hold a file, from the root down: "", "a", "a/b"."""
    parts = name.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts))]


def listed_parts(root: Path, folder: folders.Folder, request: Request) -> tuple[list[Part], list[str], set[str]]:
    """The tables or COCO files as parts; the files that they read; and the subfolders that they speak for."""
    stems = folder.stems()
    unpaired = [file for file in folder.files if file.suffix != ".json" or file.stem not in stems]
    candidates = [file.name for file in unpaired if file.suffix in tables.SUFFIXES]
    jsons = {root / name: name for name in candidates if files.suffix(name) == ".json"}
    coco_names = {path: name for path, name in jsons.items() if coco.is_coco(path)}
    cocos = coco.most_useful(list(coco_names), request)
    found = {
        name: table
        for name in files.progress(candidates, "opening tables")
        if root / name not in coco_names and (table := tables.if_it_lists_pictures(root / name, request))
    }
    has_labels = bool(cocos and request.condition_column([cocos[0].kind]))
    if found and not has_labels:
        found = without_rivals(root, found)
        parts = [table.part(splits.of_file(name)) for name, table in found.items()]
        read = list(found)
        keeps_its_own = all(table.paths.lie_within() for table in found.values())
        homes = read
    else:
        homes = [coco_names[one.path] for one in cocos]
        parts = [one.part(splits.of_file(name)) for one, name in zip(cocos, homes, strict=True)]
        read = homes + [files.absolute(one.caption_file).removeprefix(folder.store.holder("")) for one in cocos]
        holders = {posixpath.dirname(picture.name) for picture in folder.pictures}
        keeps_its_own = all(posixpath.dirname(name) in holders for name in homes)
    covered = set(map(posixpath.dirname, homes)) if keeps_its_own else {""}
    return [with_sidecars(part, folder, request) for part in parts], read, covered


def without_rivals(root: Path, found: dict[str, tables.Table]) -> dict[str, tables.Table]:
    """Tables of one folder and split must be numbered parts of a whole, unless one is called metadata."""
    with_metadata = {table.path.parent for table in found.values() if table.path.stem.lower() == "metadata"}
    kept, groups = {}, defaultdict(list)
    for name, table in found.items():
        if table.path.stem.lower() == "metadata" or table.path.parent not in with_metadata:
            kept[name] = table
            groups[table.path.parent, splits.of_file(name)].append(name)
    for names in groups.values():
        spellings = {tuple(splits.words(name)) for name in names}
        require(len(spellings) == 1, f"{root} has several tables: {', '.join(names[:3])}. Give --data one of them.")
    return kept


def with_sidecars(part: Part, folder: folders.Folder, request: Request) -> Part:
    """Captions and labels that a table lacks are taken from the files that lie with its pictures."""

    def read(limit: int | None) -> Listing:
        listing = part.read(limit)
        added = []
        for find, columns in ((request.prompt_column, folder.paired), (request.condition_column, folder.columns)):
            if not find(listing.columns) and (column := find(columns)):
                added.append(column)
        if not added or "target" in listing.columns:
            return listing

        def sides(path: str | Path | None) -> dict[str, folders.File]:
            found = folder.sides_by_path.get(files.absolute(str(path)), {})
            return {column: found[column] for column in added if column in found}

        def row(index: int) -> Row:
            cells = listing.row(index)
            picture = cells.get(request.image_column(listing.columns) or "")
            return cells | {column: folder.cell(file) for column, file in sides(picture).items()}

        def paths(rows: np.ndarray) -> Iterable[str]:
            for path in listing.files(rows):
                yield path
                yield from (folder.store.holder(file.name) for file in sides(path).values())

        return replace(
            listing,
            columns=listing.columns + added,
            row=row,
            has=lambda column: None if column in added else listing.has(column),
            files=paths,
            unpaired={column: why for column, why in folder.unpaired.items() if column in added},
        )

    return Part(part.split, read)


def leftovers(joined: Joined, root: Path, names: list[str], read: Sequence[str]) -> list[str]:
    """The files that no row was read from, less those of the other splits."""
    others = set(joined.splits) - {joined.split}
    disk = folders.Disk(root)
    used = set(map(disk.holder, read))
    if joined.is_whole:
        listings = joined.opened.values()
        used.update(path for listing in listings for path in listing.files(np.arange(listing.count)))
    left = [name for name in names if disk.holder(name) not in used]
    left = [name for name in left if splits.of_folders(name.split("/")[:-1]) not in others]
    if not joined.is_whole:  # Rows past the limit may name these.
        left = [name for name in left if files.suffix(name) not in images.SUFFIXES + folders.TEXTS]
    return left
