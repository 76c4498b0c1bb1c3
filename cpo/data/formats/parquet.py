"""Parquet and Arrow, read in place."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import filelock
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cpo.columns import ALL_CONDITIONS, SPLIT_COLUMNS, Row, first_of
from cpo.data.formats import files, origin, shards, splits, tables
from cpo.data.formats.listings import Joined, Listing, Part
from cpo.data.formats.row_groups import RowGroups, read_metadata
from cpo.data.formats.source import Request, Source, fingerprint
from cpo.errors import UserError, require
from cpo.runtime import writing
from cpo.settings import Json

LARGEST_GROUP = 256 << 20  # A row costs its whole group, so a file with larger ones is copied into the cache.


def cache_folder() -> Path:
    import datasets

    folder = Path(datasets.config.HF_DATASETS_CACHE, "cpo")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_file(kind: pa.DataType) -> bool:
    """Bytes, or what `datasets` calls an Image."""
    return kind in (pa.binary(), pa.large_binary()) or (pa.types.is_struct(kind) and "bytes" in kind.names)


def label_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if is_file(field.type) or field.name.lower() in ALL_CONDITIONS]


def filled(column: pa.ChunkedArray) -> np.ndarray:
    if is_text(column.type):
        column = pc.utf8_length(pc.utf8_trim_whitespace(column))
    elif pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        column = pc.list_value_length(column)
    else:
        return np.asarray(column.is_valid())
    return np.asarray(column.fill_null(0)) > 0


def row_splits(schema: pa.Schema, read: Callable[[str], pa.ChunkedArray]) -> list[str]:
    column = first_of(schema.names, SPLIT_COLUMNS)
    return splits.of_cells(read(column).to_pylist()) if column else []


def of_table(table: pa.Table, paths: Sequence[str] = ()) -> Listing:
    """A table that is mapped into memory."""
    batches = table.to_batches()
    starts = [0, *accumulate(map(len, batches))]

    def row(index: int) -> Row:
        number = bisect.bisect_right(starts, index) - 1
        return dict(batches[number].slice(index - starts[number], 1).to_pylist()[0])

    return Listing(
        count=len(table),
        columns=table.column_names,
        row=row,
        has=lambda column: filled(table[column]),
        files=lambda rows: paths,
        splits=row_splits(table.schema, table.column),
        labels=label_columns(table.schema),
    )


def mapped(path: Path) -> pa.Table:
    return pa.ipc.open_stream(pa.memory_map(str(path))).read_all()


def copied(path: Path) -> pa.Table:
    status = path.stat()
    copy = cache_folder() / f"{fingerprint([path.resolve(), status.st_size, status.st_mtime_ns])}.arrow"
    with filelock.FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            with (
                writing.atomic(copy) as partial,
                pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file,
                partial.open("wb") as sink,  # Closed before it is renamed, as Windows demands.
                pa.ipc.new_stream(sink, file.schema_arrow) as writer,
            ):
                for batch in files.progress(file.iter_batches(64), f"copying {path.name} into the cache"):
                    writer.write_batch(batch)
    return mapped(copy)


def of_file(path: Path, groups: RowGroups) -> Listing:
    metadata = read_metadata(path)
    schema = metadata.schema.to_arrow_schema()
    described = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    if any(group.total_byte_size > LARGEST_GROUP for group in described):
        return of_table(copied(path), [files.absolute(path)])

    def column(name: str) -> pa.ChunkedArray:
        with pq.ParquetFile(path) as file:
            return file.read([name], use_threads=False)[name]

    def has(name: str) -> np.ndarray | None:
        is_quick = is_text(schema.field(name).type) or path.stat().st_size < 32 << 20
        return filled(column(name)) if is_quick else None

    return Listing(
        count=metadata.num_rows,
        columns=schema.names,
        row=lambda index: groups.row(path, index),
        has=has,
        files=lambda rows: [files.absolute(path)],
        splits=row_splits(schema, column),
        labels=label_columns(schema),
    )


def with_paths(listing: Listing, path: Path, request: Request) -> Listing:
    """For a file whose cells name pictures instead of holding them."""
    image = request.image_column(listing.columns)
    if not listing.count or not image or image in listing.labels or not tables.names_a_file(listing.row(0)[image]):
        return listing
    paths = tables.Paths(path, [listing.row(index) for index in range(min(listing.count, tables.TRIED))], request)

    def named_files(rows: np.ndarray) -> list[str]:
        return [*listing.files(rows), *(name for index in rows for name in paths.of(listing.row(index)).values())]

    columns = list(dict.fromkeys([*listing.columns, "id"]))
    return replace(listing, columns=columns, row=lambda index: paths.resolve(listing.row(index)), files=named_files)


def parts(named: dict[Path, str], request: Request) -> list[Part]:
    """Of files, each with the split that its name gives."""
    groups = RowGroups()

    def part(path: Path) -> Part:
        return Part(named[path], lambda limit: with_paths(of_file(path, groups), path, request))

    return list(map(part, named))


def holds_pictures(path: Path, request: Request) -> bool:
    """Or names them. A file of statistics does neither."""
    try:
        schema = read_metadata(path).schema.to_arrow_schema()
    except UserError:
        return True  # To be named when its turn comes.
    image = request.image_column(schema.names)
    if image and is_text(schema.field(image).type):
        with pq.ParquetFile(path) as file:
            first = next(file.iter_batches(1, columns=[image]), None)
        return first is not None and tables.names_a_file(first[0][0].as_py())
    return bool(image) or any(is_file(field.type) for field in schema)


def common_origin(paths: list[Path]) -> Json:
    """How these files were curated, if they were."""
    first = shards.origin(paths[0])
    for path in paths[1:] if first else []:
        other = shards.origin(path)
        require(other, f"{paths[0]} was made by curate.py and {path} was not. Give files of one kind.")
        origin.compare(str(paths[0]), first, str(path), other, origin.CONDITIONS, "Give files of one kind.")
    return first


def as_source(joined: Joined, paths: list[Path], unused: Sequence[str] = ()) -> Source:
    """`paths` are those of the parts."""
    source = joined.source(unused)
    source.origin = common_origin([paths[number] for number in joined.chosen])
    return source
