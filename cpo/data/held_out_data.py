"""What becomes of the pictures that data keeps from training: some choose a model, and the others score it."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from cpo.columns import Row
from cpo.data import hold_out
from cpo.data.dataset import Data
from cpo.data.formats import carried, origin
from cpo.data.formats.source import Request
from cpo.data.formats.sources import open_source
from cpo.data.hold_out import Name
from cpo.errors import BadRow, UserError, require
from cpo.runtime import seen
from cpo.runtime.runs import Run
from cpo.runtime.seen import Seen
from cpo.settings import COLUMN_FLAGS, PATH_FLAGS, READING_FLAGS, Common, DataOptions, Json, TrainingOptions
from cpo.tasks import Task

LISTED_AT_ONCE = 512  # Data of up to this many rows is read at the start, to know all its pictures.
FEWEST_CARRIED, MOST_CARRIED = 64, 1000  # Rows of each split in curated data, if the source has as many.
SAMPLED = 64  # The rows that tell how an earlier model's data was divided.


# Dividing the data


def open_divided(run: Run, s: Common, task: Task, split: str, share: float) -> Data:
    """`s.data`, divided as it was for the run that is being continued, or for a ControlNet of format 2."""
    if run.saved:
        return Data(s, task, split, share, run.saved.get("split_rule", "row"))
    named = s.values().get("controlnet", [])
    for name in [named] if isinstance(named, str) else named:
        earlier = seen.by(name) if Path(name).exists() else Seen()
        if earlier.by_row and (share or hold_out.parse(s.data).held_out):
            data = Data(s, task, split, share, "row")
            if data.share and was_trained_on_rows(earlier, data):
                return data
    return Data(s, task, split, share)


def was_trained_on_rows(earlier: Seen, data: Data) -> bool:
    """Whether a model was trained on this data, and on none of the rows that format 2 holds out."""
    held = hold_out.by_row(data.source.count, data.share)[:SAMPLED]
    trained = [row for row in range(len(held)) if key_of(data, row) in earlier.trained]
    return bool(trained) and not held[trained].any()


def key_of(data: Data, row: int) -> int:
    """Of the picture in a row of the source; 0 if it cannot be read."""
    with suppress(BadRow):
        return data.reader.example(row, data.source.row(row)).key
    return 0


def known_pictures(data: Data) -> Seen:
    """The data's pictures, as far as they can be known quickly. Training adds the others as it meets them."""
    known = seen.read(data.folder / seen.FILE) if data.source.origin and data.kind != "images" else Seen()
    if not known.trained and data.count <= LISTED_AT_ONCE:
        known.trained = {example.key for examples in data.batches(data.groups(16)) for example in examples}
    return known | Seen(by_row=data.rule == "row")


# What the data keeps back


def held_out(data: Data, limit: int | None = None) -> Data | None:
    """Its validation split, its held-out share, or the rows that it carries from its source."""
    if data.source.origin.get("held_out"):
        options = source_of_format_2(data)
        return Data(replace(options, limit=limit), data.task, "validation", rule="row") if options else None
    if data.source.origin:
        name = Name(str(data.folder), held_out=hold_out.DEFAULT) if carries(data, carried.HELD_OUT) else None
    elif data.has_split("validation"):
        name = Name(data.name.location, "validation")
    else:
        name = data.name._replace(held_out=data.share) if data.share and data.kind != "pairs" else None
    return beside(data, name, limit) if name else None


def test_split(data: Data, limit: int | None = None) -> Data | None:
    if carries(data, "test"):
        return beside(data, Name(str(data.folder), "test"), limit)
    return beside(data, Name(data.name.location, "test"), limit) if data.has_split("test") else None


def carries(data: Data, split: str) -> bool:
    return bool(data.source.origin) and data.kind != "images" and split in carried.splits(data.folder)


def beside(data: Data, name: Name, limit: int | None) -> Data:
    """Another part of the same data. What curated data carries needs none of the flags that read its pairs."""
    flags = usual_flags() if data.source.origin else {}
    return Data(replace(data.s, data=str(name), limit=limit, **flags), data.task, "validation", rule=data.rule)


def source_of_format_2(data: Data) -> DataOptions | None:
    """Curated data of format 2 carries no pictures. It names its source, as typed and as seen from its own folder."""
    settings = data.source.origin
    name = hold_out.parse(settings["held_out"])
    if settings["route_to_source"]:
        typed, routed = Path(name.location), (data.folder / settings["route_to_source"]).resolve()
        if routed.exists() and routed != typed.resolve():  # The command was typed in another folder.
            name = name._replace(location=os.path.relpath(routed))
        elif not typed.exists():
            return None
    return replace(data.s, data=str(name), **{flag: settings[flag] for flag in READING_FLAGS})


def carry(data: Data, folder: Path) -> None:
    """Copy what the source keeps back into the curated folder, so that it can be moved without its source."""
    limit = MOST_CARRIED if data.s.limit is None else min(max(data.s.limit // 10, FEWEST_CARRIED), MOST_CARRIED)
    splits: dict[str, Iterable[Row]] = {}
    for split, opener in ((carried.HELD_OUT, held_out), ("test", test_split)):
        try:
            if kept := opener(data, limit):
                splits[split] = shareable_rows(kept)
        except UserError as error:
            print(f"The curated data carries no {split} pictures. {error}", file=sys.stderr)
    if splits:
        carried.write(folder, splits)


def shareable_rows(data: Data) -> Iterator[Row]:
    """The readable rows, with only the columns that the task reads."""
    wanted = {data.reader.prompt, *data.reader.columns_read()}
    for index in range(data.count):
        try:
            name = data.parse(index).id
        except BadRow as error:
            print(f"Skipping held-out {error}", file=sys.stderr)
            continue
        row = data.row(index)
        cells = {column: row.get(column) for column in data.source.columns if column in wanted}
        yield {"id": origin.shareable_id(name)} | cells


# Choosing and scoring


def for_validation(s: TrainingOptions, data: Data) -> Data | None:
    """The pictures that choose among checkpoints. None if the data keeps back too few."""
    try:
        if s.val_data == "none":
            return None
        opened = own_validation(s, data) if validates_on_own(s, data) else other_validation(s, data)
        if opened:
            require(opened.kind == "images", f"{opened.s.data} holds {opened.kind}, not source images.")
            opened.probe()
    except UserError as error:
        raise UserError(f"{error} This is --val-data; `--val-data none` trains without it.") from None
    return opened


def validates_on_own(s: TrainingOptions, data: Data) -> bool:
    """--val-data may also name the training data or its held-out share."""
    source = source_of_format_2(data) if data.source.origin.get("held_out") else None
    name, own = hold_out.parse(s.val_data), hold_out.parse(source.data) if source else data.name
    return s.val_data == "auto" or (not name.split and Path(name.location).resolve() == Path(own.location).resolve())


def own_validation(s: TrainingOptions, data: Data) -> Data | None:
    """Half of the held-out pictures, unless others are there for scoring. A run of format 2 goes on with them all."""
    is_format_2 = data.rule == "row" and s.publish == "last"
    if is_format_2 or data.has_split("test") or carries(data, "test"):
        return held_out(data, s.val_limit)
    kept = held_out(data, s.limit and 2 * s.val_limit)
    if not kept:
        return None
    twin, draw = hold_out.pictures(kept.source, kept.reader.image or "", kept.rows, "darkest")
    pictures = sorted(set(twin[draw < 1]), key=lambda place: (draw[place], place))
    chosen = np.sort(pictures[: min(len(pictures) // 2, s.val_limit)]).astype(int)
    kept.twin_keys = {key_of(kept, int(row)) for row in kept.rows[np.isin(twin, chosen)]}
    kept.rows = kept.rows[chosen]
    return kept if kept.count else None


def other_validation(s: TrainingOptions, data: Data) -> Data:
    """--val-data is read with those of our column names that it has."""
    cleared: Json = dict.fromkeys((*COLUMN_FLAGS, *PATH_FLAGS), "")
    options = replace(s, data=s.val_data, limit=s.val_limit, **cleared)
    rule: hold_out.Rule | None = "row" if data.rule == "row" else None
    if named := {flag: getattr(s, flag) for flag in COLUMN_FLAGS if getattr(s, flag)}:
        with suppress(UserError):  # A folder has only the columns that the flags make of its subfolders.
            return Data(replace(options, **named), data.task, "validation", rule=rule)
        name = hold_out.parse(s.val_data)
        source = open_source(Request(name.location, name.split or "validation", bool(name.split), s.val_limit, options))
        columns = ["none", *(column.lower() for column in source.columns)]
        options = replace(options, **{flag: column for flag, column in named.items() if column.lower() in columns})
    return Data(options, data.task, "validation", rule=rule)


def for_scoring(s: TrainingOptions, data: Data) -> Json | None:
    """evaluate.py's flags for pictures that neither trained nor chose this run's models. None if there are none.

    The held-out pictures are named whole: evaluation leaves out those that validation took.
    """
    used = seen.by(s.controlnet)
    if s.publish == "best" and (validation := for_validation(s, data)):
        used.chosen |= validation.twin_keys | {key_of(validation, int(row)) for row in validation.rows}
    for opener in (test_split, held_out):
        with suppress(UserError):  # A split that cannot be opened cannot be scored.
            kept = opener(data, s.limit and 2 * s.val_limit)
            keys = (key_of(kept, int(row)) for row in kept.rows) if kept else ()
            if kept and any(key and key not in used for key in keys):
                return reading_flags(kept.s)
    return None


def usual_flags() -> Json:
    return {field.name: field.default for field in fields(DataOptions) if field.name in READING_FLAGS}


def reading_flags(options: DataOptions) -> Json:
    """The flags that make evaluate.py read the same rows."""
    changed = {flag: getattr(options, flag) for flag, usual in usual_flags().items() if getattr(options, flag) != usual}
    return {"data": options.data} | changed
