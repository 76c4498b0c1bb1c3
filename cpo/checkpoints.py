"""checkpoint-N/: a ControlNet that evaluate.py can score, and the state to go on from step N."""

import io
import shutil
from pathlib import Path
from typing import Any

import torch

from cpo import hub, runs
from cpo.backbones import Backbone
from cpo.optimizer import Optimizer


def existing(out: Path) -> list[tuple[int, Path]]:
    """(step, folder), oldest first."""
    folders = ((folder.name.removeprefix("checkpoint-"), folder) for folder in out.glob("checkpoint-*"))
    return sorted((int(step), folder) for step, folder in folders if step.isdigit())


def save(out: Path, step: int, backbone: Backbone, optimizer: Optimizer, keep: int) -> None:
    """Under a hidden name until complete. Only then do older ones go, and they are hidden first."""
    hidden = out / ".partial-checkpoint"
    shutil.rmtree(hidden, ignore_errors=True)
    try:
        backbone.save_controlnet(optimizer.net, optimizer.result(), hidden / "controlnet")
        state = io.BytesIO()  # torch.save to a file would hide a full disk's error number.
        torch.save(optimizer.state_dict(), state)
        runs.write(hidden / "state.pt", state.getbuffer())
        hidden.rename(out / f"checkpoint-{step}")
    finally:
        shutil.rmtree(hidden, ignore_errors=True)
    for _, folder in existing(out)[:-keep]:
        shutil.rmtree(folder.rename(hidden))


def read_state(folder: Path) -> Any:
    return hub.read_tensors(folder / "state.pt")
