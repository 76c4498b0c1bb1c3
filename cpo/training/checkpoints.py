"""checkpoint-N/: a ControlNet that evaluate.py can score, and the state to go on from step N."""

import copy
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_map_only

from cpo.backbones import Backbone
from cpo.runtime import hub
from cpo.runtime.hub import Network
from cpo.runtime.seen import Seen
from cpo.runtime.writing import write_torch
from cpo.settings import Json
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


def in_main_memory(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


class Writer:
    """Saves a run's checkpoints, one at a time. Only the first rank has work for it."""

    def __init__(self, out: Path, backbone: Backbone, state: TrainState, keep: int) -> None:
        self.out, self.backbone, self.state, self.keep = out, backbone, state, keep
        self.writing: Future[None] | None = None

    def save(self, step: int, seen: Seen, in_background: bool) -> None:
        """In the background it takes one copy of the state in main memory, and training goes on meanwhile."""
        self.wait()
        weights, state = self.state.result(), self.state.state_dict()
        if not in_background:
            return self.write(step, weights, state, seen)
        weights = {name: in_main_memory(weight.contiguous()) for name, weight in weights.items()}
        state = tree_map_only(Tensor, in_main_memory, state)
        thread = ThreadPoolExecutor(1)
        self.writing = thread.submit(self.write, step, weights, state, copy.deepcopy(seen))
        thread.shutdown(wait=False)

    @property
    def has_ended(self) -> bool:
        """Whether a background save is over, and `wait` has yet to report how it went."""
        return self.writing is not None and self.writing.done()

    def wait(self) -> None:
        """Until the background save is over. Its error, such as a full disk, is raised here."""
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def write(self, step: int, weights: Weights, state: Json, seen: Seen) -> None:
        """Under a hidden name until complete. Only then do older ones go, and they are hidden first."""
        hidden = self.out / ".partial-checkpoint"
        shutil.rmtree(hidden, ignore_errors=True)
        try:
            save_controlnet(hidden / "controlnet", self.backbone, self.state.net, weights, seen)
            write_torch(hidden / "state.pt", state)
            hidden.rename(self.out / f"checkpoint-{step}")
        finally:
            shutil.rmtree(hidden, ignore_errors=True)
        for old in existing(self.out)[: -self.keep]:
            shutil.rmtree(old.folder.rename(hidden))
