"""The processes of a run. Without torchrun there is one, and the same code runs."""

import importlib
import os
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from io import FileIO
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from cpo.errors import require
from cpo.runtime import support
from cpo.settings import ModelOptions, RunOptions

WAITING = timedelta(days=7)  # For Python values, over Gloo: one process may download or save while the others wait.
SUMMING = timedelta(minutes=30)  # For gradients, over NCCL. Only compiling keeps a healthy process away for long.


def say(text: str) -> None:
    """Print on the first rank only, for code that has no World."""
    if int(os.environ.get("RANK", 0)) == 0:
        tqdm.write(text)


@dataclass
class World:
    """This rank, and how it talks to the others."""

    device: torch.device
    rank: int = 0
    size: int = 1
    gpus: dist.ProcessGroup | None = None

    def say(self, text: str) -> None:
        if self.rank == 0:
            tqdm.write(text)

    def progress(self, what: str, total: int, done: int = 0) -> tqdm:
        """A progress bar, which only the first process draws."""
        if self.rank > 0:
            return tqdm(disable=True)
        return tqdm(desc=what, total=total, initial=done, mininterval=2)

    def for_this_rank[T](self, work: Sequence[T]) -> Sequence[T]:
        """This process's items."""
        return work[self.rank :: self.size]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Add up across the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.gpus if tensor.is_cuda else None)
        return tensor

    def gather[T](self, value: T) -> list[T]:
        """Every process's value, on every process. Also waits for all of them."""
        values: list[T] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def merge[T](self, part: dict[int, T]) -> dict[int, T]:
        """All processes' entries, in the order of their keys."""
        merged = {key: value for part in self.gather(part) for key, value in part.items()}
        return {key: merged[key] for key in sorted(merged)}

    def on_first[T](self, work: Callable[[], T]) -> T:
        """Run on rank 0 and share the result. If it fails there, the others exit without a second message."""
        result: list[T] = []
        try:
            if self.rank == 0:
                result.append(work())
        finally:
            result = self.gather(result)[0]
        if not result:
            raise SystemExit(1)
        return result[0]

    def temporary_file(self) -> FileIO:
        """An unbuffered file that the ranks of one machine share. It loses its name, so even a kill leaves nothing."""
        if self.size == 1:
            return tempfile.TemporaryFile(buffering=0)
        path = Path(tempfile.gettempdir(), f"cpo-{socket.gethostname()}-{self.on_first(uuid.uuid4)}")
        path.touch(0o600)
        file = FileIO(path, "r+")
        self.gather(None)
        with suppress(FileNotFoundError, PermissionError):  # Another rank was first, or this is Windows.
            path.unlink()
        return file


def choose_device(s: RunOptions) -> torch.device:
    """This rank's device. A --precision or --compile that it cannot serve is refused before anything is fetched."""
    device = find_device(s)
    if isinstance(s, ModelOptions) and s.precision != "auto":
        support.check_precision(getattr(torch, s.precision), device)
    if isinstance(s, ModelOptions) and s.compile == "on" and "compile" not in s.unused():
        support.check_compiler(device)
    return device


def find_device(s: RunOptions) -> torch.device:
    require(
        s.device != "mps", "A Mac's GPU is not supported. Use --device cpu; docs/platforms.md says what runs there."
    )
    require(s.device in ("auto", "cuda", "cpu"), "--device is auto, cuda or cpu. Pick GPUs with CUDA_VISIBLE_DEVICES.")
    if s.device == "cpu" or (s.device == "auto" and s.tiny and not torch.cuda.is_available()):
        return torch.device("cpu")
    gpus, local_rank = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    require(gpus, "No GPU was found. Use --tiny for the laptop-sized models, or --device cpu to run here anyway.")
    require(local_rank < gpus, f"There are more processes than the {gpus} GPU(s). Lower --nproc_per_node.")
    device = torch.device("cuda", local_rank)
    torch.cuda.set_device(device)
    torch.backends.cudnn.allow_tf32 = False  # Detectors and metrics run in true float32.
    return device


@contextmanager
def start(s: RunOptions) -> Iterator[World]:
    device = choose_device(s)
    world = World(device, int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
    if world.size > 1:
        # Imported later, by the model libraries, this keeps the group alive, and its threads can abort the exit.
        importlib.import_module("torch.distributed.nn")
        dist.init_process_group("gloo", timeout=WAITING)
        if device.type == "cuda":
            world.gpus = cast(dist.ProcessGroup, dist.new_group(backend="nccl", timeout=SUMMING))
            world.all_reduce(torch.zeros(1, device=device))  # NCCL starts now, while the GPU has room for its buffers.
    yield world
    if world.size > 1:
        world.gather(None)
        dist.destroy_process_group()
