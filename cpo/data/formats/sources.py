"""From a name to its rows: choose the reader that fits."""

import glob
import os
import re
from pathlib import Path

from cpo.data.formats import arrow, carried, coco, files, parquet, shards, splits, survey, tables, tars
from cpo.data.formats.listings import Joined, Part
from cpo.data.formats.source import Request, Source
from cpo.errors import require
from cpo.miniature import scenes
from cpo.runtime import hub, runs

FILE_SUFFIXES = (".parquet", ".tar", *tables.SUFFIXES)


def read_scenes(count: str | None, split: str) -> Source:
    require(split in scenes.SPLITS, f"The scenes have no split '{split}'. Choose from {', '.join(scenes.SPLITS)}.")
    return Source(
        row=lambda index: scenes.scene(split, index),
        count=int(count or scenes.SPLITS[split]),
        columns=list(scenes.scene(split, 0)),
        split=split,
        splits=tuple(scenes.SPLITS),
        filled=lambda column, rows: len(rows),
        fixed=True,
    )


def as_part(path: Path, split: str, request: Request) -> Part:
    if path.suffix.lower() == ".tar":
        return tars.shard(path, split, request)
    if path.suffix.lower() == ".json" and coco.is_coco(path):
        return coco.Coco(path, request).part(split)
    return tables.Table(path, request).part(split)


def read_files(paths: list[Path], request: Request) -> Source:
    """One file, or those that a pattern matches."""
    for path in paths:
        require(
            path.is_file() and path.suffix.lower() in FILE_SUFFIXES,
            f"Cannot read {path}. Give a folder, or Parquet, tar, JSON, JSONL or CSV files. Extract an archive first.",
        )
    root = files.absolute(os.path.commonpath([files.absolute(path.parent) for path in paths]))
    named = {path: splits.of_file(files.absolute(path).removeprefix(root).lstrip("/")) for path in paths}
    are_parquet = {path.suffix.lower() == ".parquet" for path in paths}
    require(len(are_parquet) == 1, f"{request.name} matches Parquet and other files. Narrow the pattern.")
    if are_parquet == {True}:
        return parquet.as_source(Joined(parquet.parts(named, request), request), paths)
    return Joined([as_part(path, split, request) for path, split in named.items()], request).source()


def matches(pattern: str) -> list[Path]:
    """Only * is special, so a folder may have brackets in its name."""
    literal = "*".join(map(glob.escape, os.path.expanduser(pattern).split("*")))
    found = glob.glob(literal, recursive=True) or glob.glob(pattern)
    return [Path(match) for match in sorted(found) if not files.is_hidden(os.path.basename(match))]


def open_source(request: Request) -> Source:
    """One split of the data, with at least as many rows as the request's limit.

    Data with only one split is used whole, unless the user named another. Data with none counts as `train`.
    """
    name, split, named = request.name, request.split, request.named
    if named and (drawn := re.fullmatch(r"scenes(?:-(\d+))?", name)):
        return read_scenes(drawn[1], split)
    if "*" in name and not Path(name).exists():
        paths = matches(name)
        require(paths, f"No file matches {name}. Check the pattern.")
        return read_files(paths, request)
    path = hub.local(name)
    if path is None:
        return arrow.read_hub(request)
    if path.is_file():
        return read_files([path], request)
    if saved := runs.read_settings(path):
        require(saved["stage"] == "curate", f"{path} is the output of {saved['stage']}.py. Give --data some data.")
        if named and split in carried.splits(path):
            return carried.read(path, split)
        splits.choose(request, ())
        return shards.read_curated(path)
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        return arrow.read_saved(path, request)
    return survey.read_folder(path, request)
