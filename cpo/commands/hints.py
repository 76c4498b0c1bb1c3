"""The commands that a stage suggests."""

import itertools
import shlex
from pathlib import Path

from cpo.settings import Common, Json, flag

CLONE = Path(__file__).resolve().parents[2]

# What the next stage must share with this one. A stage adds its own.
LEADING = ("plugin", "backbone", "tiny")
CARRIED = (
    *("base_model", "adapter", "adapter_resize", "resolution", "crop", "detector", "judge"),
    *("negative_prompt", "control_scale", "control_side", "seed", "device", "precision"),
)


def program(stage: str) -> str:
    """How to run a stage: through `cpo` if that is installed, else as its file in the clone."""
    if (CLONE / "cpo/stages/train.py").exists():
        return f"cpo {stage}"
    file = f"{stage}.py" if Path.cwd() == CLONE else str(CLONE / f"{stage}.py")
    return f"python {shlex.quote(file)}"


def words(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [flag(name)] if value else []
    if isinstance(value, list) and name == "plugin":
        return [word for file in value for word in words(name, file)]
    if isinstance(value, list):
        return [flag(name), *map(str, value)]
    return [f"{flag(name)}={value}"] if str(value).startswith("-") else [flag(name), str(value)]


def command(stage: str, s: Common, own: Json, carried: tuple[str, ...] = ()) -> str:
    """`stage` with its `own` flags, and with those that the user gave this stage and that still matter."""

    def given(*names: str) -> Json:
        return {name: getattr(s, name) for name in names if name in s.given and name not in own}

    flags = {"task": s.task} | given(*LEADING) | own | given(*CARRIED, *carried)
    return f"{program(stage)} {shlex.join(word for name, value in flags.items() for word in words(name, value))}"


def unused_folder(name: str) -> str:
    """`name`, with a number added if it is taken."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not Path(name).exists())
