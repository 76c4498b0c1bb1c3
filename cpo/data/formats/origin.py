"""How curated data was made: what it records of that, and the one check that it suits its use."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from cpo.errors import require
from cpo.runtime import hub
from cpo.settings import Common, Json, flag

# The settings that shape the stored conditions. Each shard carries them, wherever it is copied to.
CONDITIONS = ("task", "crop", "resolution", "detector")
RECORDED = (*CONDITIONS, "backbone", "base_model")


def alias(folder: str) -> str:
    """Tells folders apart without naming them."""
    return "folder-" + hashlib.sha256(ascii(folder).encode()).hexdigest()[:8]


def shareable(name: str) -> str:
    """A flag's value as curated data records it. A local file keeps its own name, and a folder gets an alias."""
    path = Path(name).expanduser()
    if not name or not path.exists():
        return hub.public(name)
    return alias(path.resolve().name) if path.is_dir() else path.name


def shareable_id(name: str) -> str:
    """A row's id is often its file's path within the data."""
    folder, _, file = re.sub(r"\\(?!udc)", "/", name).rpartition("/")  # \udc starts an escaped byte, not a file.
    return f"{alias(folder)}/{file}" if folder else name


def agree(theirs: Json, ours: Json, name: str) -> bool:
    """Formats 1 and 2 recorded local paths as they were typed, or only their last part."""
    recorded, wanted = str(theirs[name]), str(ours[name])
    return hub.public(recorded) in (hub.public(wanted), shareable(wanted))


def compare(data: str, theirs: Json, user: str, ours: Json, names: Iterable[str], remedy: str) -> None:
    for name in names:
        require(
            agree(theirs, ours, name),
            f"{data} was curated for {flag(name)} {hub.public(str(theirs[name]))}, but {user} for "
            f"{hub.public(str(ours[name]))}. {remedy}",
        )


def check(data: str, origin: Json, s: Common) -> None:
    """Curated conditions hold only for the settings that drew them, and losers are one base model's mistakes.

    A base model that the user chose may take them at its own size, as the paper's FLUX takes those of SD1.5.
    """
    if not origin:
        return
    ours = s.values()
    is_chosen = "base_model" in s.given or ("backbone" in s.given and s.backbone != origin.get("backbone", "sd15"))
    names = ["task", "crop", "base_model", "resolution", "detector"]
    if is_chosen and not agree(origin, ours, "base_model"):
        names = ["task", "crop"]
    compare(data, origin, "this run is", ours, names, "Give the same flags as to curate.py, or curate again.")
