"""The commands that a stage suggests."""

import itertools
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from cpo.settings import Common, Json, flag

CLONE = Path(__file__).resolve().parents[2]
ON_WINDOWS = sys.platform == "win32"

# What the next stage must share with this one. A stage adds its own.
LEADING = ("plugin", "backbone", "tiny")
CARRIED = (
    *("base_model", "adapter", "adapter_resize", "resolution", "crop", "detector", "judge"),
    *("negative_prompt", "control_scale", "control_side", "seed", "device", "precision"),
)


def quoted(word: str) -> str:
    """For this system's shell. Of Windows' two, cmd knows only double quotes, and PowerShell splits at a comma."""
    if not ON_WINDOWS:
        return shlex.quote(word)
    if re.fullmatch(r"[\w.:/\\=+-]+", word):
        return word
    escaped = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word).replace('"', '""')  # Backslashes count only before a quote.
    return f'"{escaped}"'


def joined(words: Iterable[str]) -> str:
    return " ".join(map(quoted, words))


def program(stage: str) -> str:
    """How to run a stage: through `cpo` if that is installed, else as its file in the clone."""
    if (CLONE / "cpo/stages/train.py").exists():
        return f"cpo {stage}"
    file = f"{stage}.py" if Path.cwd() == CLONE else str(CLONE / f"{stage}.py")
    return f"python {quoted(file)}"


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
    return f"{program(stage)} {joined(word for name, value in flags.items() for word in words(name, value))}"


def unused_folder(name: str) -> str:
    """`name`, with a number added if it is taken."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not Path(name).exists())
