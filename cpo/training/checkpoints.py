"""checkpoint-N/: a ControlNet that evaluate.py can score, and the state to go on from step N."""

import io
import shutil
from pathlib import Path
from typing import NamedTuple

import torch

from cpo.backbones import Backbone
from cpo.runtime import hub
from cpo.runtime.hub import Network
from cpo.runtime.seen import Seen
from cpo.runtime.writing import write
from cpo.training.state import TrainState, Weights


class Checkpoint(NamedTuple):
    """One such folder."""

    step: int
    folder: Path

    @property
    def controlnet(self) -> str:
        return str(self.folder / "controlnet")

    def restore(self, state: TrainState) -> None:
        state.load_state_dict(hub.read_tensors(self.folder / "state.pt"))


def existing(out: Path) -> list[Checkpoint]:
    """Oldest first."""
    folders = {folder.name.removeprefix("checkpoint-"): folder for folder in out.glob("checkpoint-*")}
    return sorted(Checkpoint(int(step), folder) for step, folder in folders.items() if step.isdigit())


def latest(out: Path) -> Checkpoint | None:
    return max(existing(out), default=None)


def save_controlnet(folder: Path, backbone: Backbone, net: Network, weights: Weights, seen: Seen) -> None:
    seen.save(folder)  # First, so that weights never lie there without it.
    backbone.save_controlnet(net, weights, folder)


def save(out: Path, step: int, backbone: Backbone, state: TrainState, seen: Seen, keep: int) -> None:
    """Under a hidden name until complete. Only then do older ones go, and they are hidden first."""
    hidden = out / ".partial-checkpoint"
    shutil.rmtree(hidden, ignore_errors=True)
    try:
        save_controlnet(hidden / "controlnet", backbone, state.net, state.result(), seen)
        buffer = io.BytesIO()  # torch.save to a file would hide a full disk's error number.
        torch.save(state.state_dict(), buffer)
        write(hidden / "state.pt", buffer.getbuffer())
        hidden.rename(out / f"checkpoint-{step}")
    finally:
        shutil.rmtree(hidden, ignore_errors=True)
    for old in existing(out)[:-keep]:
        shutil.rmtree(old.folder.rename(hidden))
