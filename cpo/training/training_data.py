"""Opening the data for training: that it suits the run, how long to train on it, and what is held out from it."""

import math
import os
from dataclasses import fields, replace
from pathlib import Path

from cpo.commands import hints
from cpo.data import hold_out, inputs
from cpo.data.dataset import Data
from cpo.data.examples import Kind
from cpo.data.formats.sources import open_source
from cpo.errors import UserError, require
from cpo.runtime import hub, seen
from cpo.runtime.runs import Run
from cpo.settings import COLUMN_FLAGS, PATH_FLAGS, READING_FLAGS, DataOptions, Json, TrainingOptions, flag
from cpo.tasks import Task

MOST_PASSES = 100  # Over a user's data, by default.
FEWEST_STEPS_A_PASS = 16  # By default, the batch shrinks towards SMALL_BATCH to allow these.
SMALL_BATCH = 16
LISTED_AT_ONCE = 512  # Data of up to this many rows is read at the start, to know all its pictures.


def remedy(s: TrainingOptions, kind: Kind) -> str:
    if kind == "images":
        return "source images. Give --data the data that curate.py would read"
    objective = "cpo" if kind == "triplets" else "dpo"
    return f"{objective.upper()} {kind}. Make them with: {hints.command('curate', s, {'objective': objective})}"


def check_origin(s: TrainingOptions, origin: Json) -> None:
    """Curated conditions hold only for the settings that drew them.

    Another base model may take them at its own size, as the paper's FLUX takes those of SD1.5.
    """
    names = ["task", "crop"]
    if hub.public(origin["base_model"]) == hub.public(s.base_model):
        names += ["resolution", "detector"]
    for name in names:
        theirs, ours = (hub.public(str(value)) for value in (origin[name], getattr(s, name)))
        require(
            theirs == ours,
            f"{s.data} was curated for {flag(name)} {theirs}, but this run has {ours}. "
            "Give the same flags as to curate.py, or curate again.",
        )


def fit_schedule(s: TrainingOptions, count: int, processes: int) -> None:
    """The paper's schedules are for tens of thousands of pictures. Shorten the ones that the user left alone."""
    if "batch_size" not in s.given:
        smallest = math.lcm(SMALL_BATCH, processes)
        s.batch_size = min(s.batch_size, smallest * max(1, count // (FEWEST_STEPS_A_PASS * smallest)))
    if "steps" not in s.given and s.decay_steps is None:
        s.steps = min(s.steps, math.ceil(MOST_PASSES * count / s.batch_size))
    if "warmup" not in s.given:
        s.warmup = min(s.warmup, s.steps // 4)


def open_for(run: Run, s: TrainingOptions, task: Task, kinds: tuple[Kind, ...], is_users: bool) -> Data:
    is_default = "data" not in s.given and "/curate-" in s.data
    require(Path(s.data).exists() or not is_default, f"{s.data} does not exist. This needs {remedy(s, kinds[0])}")
    run.recall({"hold_out"} - s.given)
    if s.values()["beta"] == "auto" and "beta" not in run.saved.get("automatic", ()):
        run.recall({"beta", "margin", "lr"} - s.given)  # Format 1 had no automatic values.
    data = Data(s, task, "train", s.hold_out)
    require(data.kind in kinds, f"{s.data} holds {data.kind}, but this needs {remedy(s, kinds[0])}")
    if data.source.origin and not run.saved:
        check_origin(s, data.source.origin)
    data.is_published = not is_users
    if is_users:
        fit_schedule(s, data.count, run.world.size)
        run.recall({"batch_size", "warmup"} - s.given)
        if "steps" not in s.given:
            s.steps = max(s.steps, run.saved.get("steps", 0))
    require(
        s.batch_size % run.world.size == 0,
        f"{run.world.size} processes cannot share --batch-size {s.batch_size}. Use a number that divides it.",
    )
    inputs.to_data(run, data, "Training on")
    return data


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
