"""An output folder: one stage's own, with one writer at a time, for one set of settings and inputs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock

from cpo.errors import UserError, require
from cpo.runtime import distributed
from cpo.runtime.distributed import World
from cpo.runtime.writing import write_json
from cpo.settings import Json, RunOptions

FORMAT = 3
# What a folder of an earlier format implies, since its release had no such flags.
FORMAT_2 = {"control_side": "both", "anchor": 0.0, "publish": "last"}
IMPLIED: dict[int, Json] = {1: FORMAT_2 | {"crop": False, "hold_out": 0.0, "regulariser": "fresh"}, 2: FORMAT_2}
ALWAYS_FREE = ("format", "out", "device", "compile", "precision", "dry_run", "plugin")


@dataclass(frozen=True)
class ResumePolicy:
    """When a stage may go on in a folder that it has used before."""

    stage: str
    work: tuple[str, ...]  # The files that must not mix with another run's. Without any, the run starts afresh.
    free: tuple[str, ...] = ()  # The settings that may change,
    grows: tuple[str, ...] = ()  # and those that may only be raised.


def read_settings(folder: Path) -> Json:
    """What a stage recorded in this folder; empty if none did."""
    try:
        saved = json.loads((folder / "settings.json").read_bytes())
        version, _ = saved["format"], saved["stage"]
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    require(version <= FORMAT, f"{folder} has format {version}, from a newer release. Upgrade to read it.")
    return dict(IMPLIED.get(version, {}) | saved)


def claim(folder: Path, policy: ResumePolicy) -> Json:
    """Refuse a folder that is neither empty nor the stage's own. Returns the settings of the work in it, if any."""
    require(not folder.is_file(), f"{folder} is a file. Name a folder to write to.")
    saved = read_settings(folder)
    if saved:
        require(saved["stage"] == policy.stage, f"{folder} belongs to {saved['stage']}.py. Choose another folder.")
    elif folder.exists():
        foreign = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
        require(not foreign, f"{folder} holds files that are not this stage's: {foreign[:3]}. Choose an empty folder.")
    return settings_of_work(folder, policy)


def settings_of_work(folder: Path, policy: ResumePolicy) -> Json:
    """The settings of the run that this stage would continue in the folder; empty if it would start afresh."""
    saved = read_settings(folder)
    has_work = any(next(folder.glob(pattern), None) for pattern in policy.work)
    return saved if has_work and saved.get("stage") == policy.stage else {}


class Run:
    """Holds the output folder while a stage writes to it. `saved` is empty unless there is work to continue."""

    def __init__(self, policy: ResumePolicy, s: RunOptions, world: World) -> None:
        self.policy, self.s, self.world, self.folder = policy, s, world, Path(s.out)
        self.saved = world.on_first(lambda: claim(self.folder, policy))
        self.inputs: Json = {}

    @property
    def settings(self) -> Json:
        return {"format": FORMAT, "stage": self.policy.stage} | self.s.values() | self.inputs

    def continues(self, name: str, old: object, new: object) -> bool:
        if name in self.policy.grows and isinstance(old, int):
            return not isinstance(new, int) or new >= old  # None is no limit.
        if isinstance(old, dict) and isinstance(new, dict):
            return old.items() <= new.items()
        return old == new

    def depend_on(self, **inputs: object) -> None:
        """Add fingerprints of the inputs, and refuse to go on if they or the settings have changed."""
        self.inputs |= inputs
        free = {*ALWAYS_FREE, *self.policy.free, *self.s.unused()}
        differences = [
            f"{name} was {self.saved[name]!r} and is now {new!r}"
            for name, new in self.settings.items()
            if name in self.saved and name not in free and not self.continues(name, self.saved[name], new)
        ]
        require(
            not differences,
            f"{self.folder} holds a run with other settings or changed inputs: {'; '.join(differences)}. "
            "Restore them to continue it, or choose another --out.",
        )

    def record(self) -> None:
        """Write settings.json, which marks the folder as the stage's own. It comes before any other file."""
        self.depend_on()
        self.world.on_first(lambda: write_json(self.folder / "settings.json", self.settings))


@contextmanager
def start(policy: ResumePolicy, s: RunOptions) -> Iterator[Run]:
    """How every stage opens: join the other processes, then claim and lock the output folder."""
    lock = filelock.FileLock(Path(s.out, ".lock"), timeout=0)

    def acquire() -> None:
        claim(Path(s.out), policy)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another run is writing to {s.out}. Wait for it, or choose another --out.") from None

    with distributed.start(s) as world:
        world.on_first(acquire)
        try:
            yield Run(policy, s, world)
        finally:
            lock.release()
