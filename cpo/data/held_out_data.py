"""The pictures that training data keeps back: those that choose a model, and those that score it."""

import os
from dataclasses import fields, replace
from pathlib import Path

from cpo.data import hold_out
from cpo.data.dataset import Data
from cpo.data.formats.sources import open_source
from cpo.errors import UserError, require
from cpo.runtime import seen
from cpo.settings import COLUMN_FLAGS, PATH_FLAGS, READING_FLAGS, DataOptions, Json, TrainingOptions

LISTED_AT_ONCE = 512  # Data of up to this many rows is read at the start, to know all its pictures.


def curated_folder(data: Data) -> Path:
    """Curated data may also be named by one of its files, or by a pattern."""
    path = Path(data.name.location).expanduser()
    return path if path.is_dir() else path.parent


def known_pictures(data: Data) -> set[int]:
    """The data's pictures, as far as they can be known quickly. Training adds the others as it meets them."""
    listed = seen.load(curated_folder(data)).trained if data.source.origin else set()
    if listed or data.count > LISTED_AT_ONCE:
        return listed
    return {example.key for examples in data.batches(data.groups(16)) for example in examples}


def held_out_name(data: Data) -> str:
    """What to give evaluate.py for the rows that this data keeps back; empty if it keeps none."""
    if data.has_validation_split:
        return str(hold_out.Name(data.name.location, "validation"))
    return str(data.name._replace(held_out=data.share)) if data.share else ""


def held_out_note(data: Data, folder: Path) -> Json:
    """For the settings of curated data. A local source is also located from the folder, for use from elsewhere."""
    source = Path(data.name.location)
    route = os.path.relpath(source.resolve(), folder.resolve()) if source.exists() else ""
    return {"held_out": held_out_name(data), "route_to_source": route}


def held_out(data: Data) -> DataOptions | None:
    """The rows that training data keeps back. For curated data, they are its source's."""
    origin = data.source.origin
    if not origin:
        name = held_out_name(data)
        return replace(data.s, data=name, limit=None) if name and data.kind != "pairs" else None
    if not origin.get("held_out"):
        return None
    name_parts = hold_out.parse(origin["held_out"])
    if origin["route_to_source"]:
        typed, routed = Path(name_parts.location), (curated_folder(data) / origin["route_to_source"]).resolve()
        if routed.exists() and routed != typed.resolve():  # The command was typed in another folder.
            name_parts = name_parts._replace(location=os.path.relpath(routed))
        elif not typed.exists():
            return None  # The curated data has been moved away from its source.
    return replace(data.s, data=str(name_parts), limit=None, **{name: origin[name] for name in READING_FLAGS})


def for_validation(s: TrainingOptions, data: Data) -> Data | None:
    """--val-data, opened. It is read with those of our column names that it has."""
    own = held_out(data)
    if s.val_data == "none" or (s.val_data == "auto" and not own):
        return None
    if own and (s.val_data == "auto" or same_place(s.val_data, own.data)):
        options = replace(own, limit=s.val_limit)
    else:
        cleared: Json = dict.fromkeys((*COLUMN_FLAGS, *PATH_FLAGS), "")
        options = replace(s, data=s.val_data, limit=s.val_limit, **cleared)
    try:
        if options.data == s.val_data:
            options = with_our_columns(options, s)
        opened = Data(options, data.task, "validation")
        require(opened.kind == "images", f"{options.data} holds {opened.kind}, not source images.")
        opened.probe()
    except UserError as error:
        raise UserError(f"{error} This is --val-data; `--val-data none` trains without it.") from None
    return opened


def same_place(name: str, held_out: str) -> bool:
    return Path(name).resolve() == Path(hold_out.parse(held_out).location).resolve()


def with_our_columns(options: DataOptions, s: TrainingOptions) -> DataOptions:
    named = {name: getattr(s, name) for name in COLUMN_FLAGS if getattr(s, name)}
    if not named:
        return options
    columns = ["none", *(column.lower() for column in open_columns(options))]
    return replace(options, **{name: column for name, column in named.items() if column.lower() in columns})


def open_columns(options: DataOptions) -> list[str]:
    name = hold_out.parse(options.data)
    return open_source(name.location, name.split or "validation", bool(name.split), options.limit, options).columns


def reading_flags(options: DataOptions) -> Json:
    """The flags that make evaluate.py read the same rows."""
    usual = {field.name: field.default for field in fields(DataOptions)}
    changed = {name: getattr(options, name) for name in READING_FLAGS if getattr(options, name) != usual[name]}
    return {"data": options.data} | changed


def for_scoring(s: TrainingOptions, data: Data) -> Json | None:
    """evaluate.py's flags for the pictures that the training data keeps back; None if it keeps none."""
    options = held_out(data)
    return reading_flags(options) if options else None
