"""What the `datasets` library finds: hub datasets, and folders from save_to_disk."""

import json
import re
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import filelock
import fsspec
import pyarrow as pa

from cpo.data.formats import parquet, splits
from cpo.data.formats.listings import Joined, Part
from cpo.data.formats.source import Request, Source, fingerprint
from cpo.errors import require
from cpo.runtime import hub, writing
from cpo.settings import Json

HUB_FILE = re.compile(r"(zip://[^:]*::)?hf://")  # Loose, or inside an archive.
MOST_DISK = 100e9  # Bytes, unless --limit asks for more.


def pick_split(request: Request, names: Iterable[str]) -> str:
    """As the data spells it. The only split may yet be divided by a column."""
    spellings = {splits.canonical(name): str(name) for name in names}
    if len(spellings) == 1:
        return next(iter(spellings.values()))
    return request.split if request.split in spellings.values() else spellings[splits.choose(request, spellings)]


def as_source(parts: list[Part], names: list[str], chosen: str, request: Request) -> Source:
    """The parts are those of the `chosen` one of the splits' `names`."""

    def undivided(part: Part) -> Part:
        return Part("", lambda limit: replace(part.read(limit), splits=()))

    if len(names) > 1:
        joined = Joined(list(map(undivided, parts)), replace(request, named=False))
    else:
        joined = Joined([replace(part, split=splits.canonical(chosen)) for part in parts], request)
    source = joined.source()
    if len(names) > 1:
        source.split, source.splits = splits.canonical(chosen), tuple(map(splits.canonical, names))
    return source


def read_saved(path: Path, request: Request) -> Source:
    import datasets

    dataset, chosen = datasets.load_from_disk(str(path)), ""
    names = list(dataset) if isinstance(dataset, datasets.DatasetDict) else []
    if names:
        chosen = pick_split(request, names)
        dataset = dataset[chosen]
    listing = parquet.of_table(dataset.data.table, [file["filename"] for file in dataset.cache_files])
    return as_source([Part("", lambda limit: listing)], names, chosen, request)


def with_bytes(table: pa.Table) -> pa.Table:
    """A streamed folder of images only names its files. This fetches those that are on the hub, and no others."""

    def fetched(cell: Json | None) -> Json | None:
        if not cell or cell["bytes"] or not HUB_FILE.match(cell.get("path") or ""):
            return cell
        with fsspec.open(cell["path"], expand=False) as file:
            return cell | {"bytes": file.read()}

    for number, field in enumerate(table.schema):
        if pa.types.is_struct(field.type) and parquet.is_file(field.type):
            table = table.set_column(number, field, pa.array(map(fetched, table[number].to_pylist()), field.type))
    return table


def save_first_rows(stream: Any, limit: int, path: Path) -> None:
    """Counts by itself, since `take` on a stream of Arrow tables reads all of it first."""
    if stream.features:
        stream = stream.decode(False)  # Or `datasets` would decode each JPEG and compress it again.
    tables = stream.with_format("arrow").iter(min(limit, 64))
    first = next(tables)
    with closing(tables), path.open("wb") as sink, pa.ipc.new_stream(sink, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(with_bytes(table[:limit]))
            if (limit := limit - len(table)) <= 0:
                break


def fetch_first_rows(name: str, split: str, limit: int) -> list[str]:
    import datasets

    cached = parquet.cache_folder() / f"{fingerprint([name, split, limit])}.arrow"
    if not cached.exists():
        with writing.atomic(cached) as partial:
            save_first_rows(datasets.load_dataset(name, streaming=True)[split], limit, partial)
    return [str(cached)]


def fetch_split(name: str, split: str, addresses: list[str]) -> list[str]:
    """Parquet is read where it is downloaded to. Other formats are converted, which takes as much disk again."""
    import datasets
    import huggingface_hub

    # hf://datasets/owner/name@commit/file
    commit = addresses[0].partition("@")[2].partition("/")[0]
    wanted = [address.partition("@")[2].partition("/")[2] for address in addresses]
    in_place = all(file.endswith(".parquet") for file in wanted)
    listing = huggingface_hub.dataset_info(name, files_metadata=True).siblings or []
    sizes = {file.rfilename: file.size or 0 for file in listing}
    disk = sum(sizes.get(file, 0) for file in wanted) * (1 if in_place else 2)
    require(
        disk <= MOST_DISK,
        f"{name} needs {disk / 1e9:,.0f} GB of disk. Take its first N rows with --limit N, or fetch it "
        f"yourself (hf download {name} --repo-type dataset --local-dir DIR) and give --data DIR.",
    )
    if in_place:
        return [
            str(huggingface_hub.hf_hub_download(name, file, repo_type="dataset", revision=commit)) for file in wanted
        ]
    # Without data_files, the other splits are downloaded too.
    dataset = datasets.load_dataset(name, data_files={split: addresses}, split=split, verification_mode="no_checks")
    return [file["filename"] for file in dataset.cache_files]


def is_enough(held: Json | None, limit: int | None) -> bool:
    if held is None or not all(Path(file).exists() for file in held["files"]):
        return False
    return held["limit"] is None or (limit is not None and limit <= held["limit"])


def fetch(request: Request) -> Json:
    """A note of the dataset's splits and of the files that are held for each. With it, no network is needed."""
    import datasets

    name, limit = request.name, request.limit
    path = parquet.cache_folder() / f"{fingerprint([name])}.json"
    with filelock.FileLock(path.with_suffix(".lock")):
        note: Json = json.loads(path.read_bytes()) if path.exists() else {}
        if note and is_enough(note[pick_split(request, note)], limit):
            return note
        require(
            not datasets.config.HF_HUB_OFFLINE,
            f"HF_HUB_OFFLINE is set, and these rows of {name} have not been downloaded. Run the same command once "
            "with a network and the same HF_HOME, or give --data a local copy.",
        )
        with hub.downloading(name):
            addresses = datasets.load_dataset_builder(name).config.data_files
            note = {str(split): note.get(split) for split in addresses}
            split = pick_split(request, note)
            if limit is None:
                held = fetch_split(name, split, list(addresses[split]))
            else:
                held = fetch_first_rows(name, split, limit)
        note[split] = {"files": held, "limit": limit}
        writing.write_json(path, note)
    return note


def read_hub(request: Request) -> Source:
    note = fetch(request)
    chosen = pick_split(request, note)
    paths = [Path(file) for file in note[chosen]["files"]]
    if paths[0].suffix == ".parquet":
        parts = parquet.parts(dict.fromkeys(paths, ""), request)
    else:
        listing = parquet.of_table(pa.concat_tables(map(parquet.mapped, paths)), note[chosen]["files"])
        parts = [Part("", lambda limit: listing)]
    source = as_source(parts, list(note), chosen, request)
    source.sizes = lambda count: ""  # The same rows lie in other files once --limit is raised.
    return source
