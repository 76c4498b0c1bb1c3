"""Recording what a run depends on, so that stored work is never combined with changed data or models."""

from contextlib import suppress
from pathlib import Path

from cpo.backbones import Backbone
from cpo.data import contents, held_out_data, hold_out
from cpo.data.dataset import COUNTED, Data
from cpo.errors import BadRow, require
from cpo.runtime import hub
from cpo.runtime.runs import Run
from cpo.settings import PATH_FLAGS, Common, Json
from cpo.tasks import Task

MODEL_FLAGS = ("detector", "adapter", "reward_model", "quality_model")
DATA_NAMES = ("data", *PATH_FLAGS)  # They may change in a continued run, since the data's contents are compared.


def of_models(s: Common, backbone: Backbone) -> Json:
    """The SHA-256 of the base model, of the user's plug-ins, and of the other models that are the user's own files."""
    in_use = s.values().keys() - s.unused()
    names = {flag: getattr(s, flag) for flag in MODEL_FLAGS if flag in in_use}
    names |= {f"plugin_{Path(file).stem}": file for file in s.plugin}
    own = {f"{flag}_sha256": hub.sha256(name) for flag, name in names.items() if name and Path(name).exists()}
    return own | {"base_model_sha256": backbone.sha256()}


def to_data(run: Run, data: Data, verb: str) -> None:
    """Say what the data holds, try its first rows, and refuse it if it has changed."""
    run.world.say(f"{verb} {data.describe()}")
    if warning := data.probe():
        run.world.say(f"Warning: {warning}")
    if run.saved and contents.KEY not in run.saved:  # Formats 1 and 2 have only the name to go by.
        had, has = (hold_out.parse(name) for name in (run.saved["data"], data.s.data))
        require(
            had[1:] == has[1:] and Path(had.location).resolve() == Path(has.location).resolve(),
            f"{run.folder} holds a run on --data {had}. Give that to continue it, or choose another --out.",
        )
    run.depend_on(split_rule=data.rule, **run.world.on_first(lambda: contents.fingerprints(data, run.saved)))


def count_cut_captions(run: Run, data: Data, backbone: Backbone) -> None:
    """Say how many of the first captions are longer than the text encoder reads."""
    first, cut = range(min(data.count, COUNTED)), 0
    for index in first:
        with suppress(BadRow):
            cut += backbone.cuts(data.reader.caption(data.row(index)))
    if cut:
        among = f"{len(first)}" if len(first) == data.count else f"the first {len(first)}"
        run.world.say(
            f"Warning: in {cut} of {among} rows, the caption is cut at the text encoder's {backbone.text_tokens} "
            "tokens. Put what matters first."
        )


def open_images(run: Run, s: Common, task: Task, verb: str, split: str, share: float = 0.0) -> Data:
    data = held_out_data.open_divided(run, s, task, split, share)
    require(data.kind == "images", f"{s.data} holds {data.kind}, but this needs source images. Give those to --data.")
    to_data(run, data, verb)
    return data
