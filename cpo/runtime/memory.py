"""How many examples go through a model at once: found by measuring, not by guessing.

A full GPU may report itself as OutOfMemoryError, as a fault of cuDNN, of the driver or of the compiler, or, on
Windows, not at all. So peaks are compared with the memory there is, and any RuntimeError may mean "too large".
"""

import gc
import math
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, Self

import torch

from cpo.errors import UserError
from cpo.runtime.distributed import World

GIB = 2**30
HEADROOM = 0.08  # Of the GPU, and at least 1 GiB: for compiling, cuDNN's search for kernels, and fragmentation.


class Sliceable(Protocol):
    """A list or a tensor: anything that can be taken in parts."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Self: ...


def release() -> None:
    """Give back what a pass that ran out of memory has left behind."""
    gc.collect()
    torch.cuda.empty_cache()


@dataclass
class Parts:
    """For work without gradients. It takes a batch in parts, which are halved for good whenever one does not fit."""

    size: int | None = None  # None is the whole batch.

    def map[Items: Sliceable, Result](self, work: Callable[[Items], Iterable[Result]], items: Items) -> list[Result]:
        """`work` gives one result for each item of a part."""
        results: list[Result] = []
        while len(results) < len(items):
            part = items[len(results) :][: self.size]
            try:
                results += work(part)
                continue
            except RuntimeError:
                if len(part) == 1:
                    raise
            self.size = (len(part) + 1) // 2
            release()  # Not in the handler, where the traceback still holds the tensors.
        return results


def can_try(device: torch.device) -> bool:
    """A process survives running out of GPU memory, but not of main memory."""
    return device.type == "cuda"


def for_detection(device: torch.device, resolution: int) -> Parts:
    """On the CPU few pictures at once are quicker: large activations are fetched from the system anew each time."""
    return Parts() if can_try(device) else Parts(max(1, 256**2 // resolution**2))


def capacity(device: torch.device) -> float:
    """The bytes that this process's tensors may take, beside other programs and within torch's own limit."""
    free, total = torch.cuda.mem_get_info(device)
    return min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))


@dataclass
class Fitting:
    """Finds the largest micro-batch that fits every rank's GPU. All ranks take each decision together."""

    trial: Callable[[int], None]  # The worst-case forward and backward pass of that many examples.
    sizes: list[int]  # Rising.
    save_memory: Callable[[], None]
    world: World
    is_saving: bool = False
    fault: str = ""  # The last trial's error, if it did not plainly name memory.

    def everywhere(self, holds: bool) -> bool:
        return all(self.world.gather(holds))

    def peak(self, size: int) -> float:
        """The bytes that a trial takes, or infinity if it fails."""
        release()
        torch.cuda.reset_peak_memory_stats(self.world.device)
        self.fault = ""
        try:
            self.trial(size)
        except RuntimeError as error:
            self.fault = "" if isinstance(error, torch.OutOfMemoryError) else traceback.format_exc()
            return math.inf
        return torch.cuda.max_memory_allocated(self.world.device)

    def largest(self, sizes: list[int], room: float) -> int:
        """Or 0. Peaks are linear in the size, so one that the last two put beyond `room` is never tried."""
        release()
        best, best_peak, slope = 0, float(torch.cuda.memory_allocated(self.world.device)), 0.0
        for size in sizes:
            if not self.everywhere(best_peak + slope * (size - best) <= room):
                break
            peak = self.peak(size)
            if not self.everywhere(peak <= room):
                break
            best, best_peak, slope = size, peak, (peak - best_peak) / (size - best)
        return best

    def recompute(self) -> None:
        self.world.say(f"A micro-batch of {self.sizes[0]} does not fit the GPU, so activations will be recomputed.")
        self.save_memory()
        self.is_saving = True

    def choose(self) -> int:
        """The largest size that leaves headroom. If none does, time is traded for memory, and then headroom goes."""
        room = capacity(self.world.device)
        spare = room - max(GIB, HEADROOM * room)
        if size := self.largest(self.sizes, spare):
            return size
        self.recompute()
        if size := self.largest(self.sizes, spare) or self.largest(self.sizes[:1], room):
            return size
        raise self.refusal()

    def confirm(self, chosen: int) -> int:
        """Run the pass as training will, compiled if it is. While it fails, fall back to the next smaller size."""
        for size in reversed([size for size in self.sizes if size <= chosen]):
            if self.everywhere(self.peak(size) < math.inf):
                return size
            self.world.say(f"A micro-batch of {size} failed when run as in training.")
        if self.is_saving:
            raise self.refusal()
        self.recompute()
        return self.confirm(self.sizes[0])

    def refusal(self) -> UserError:
        remedy = "Leave out --micro-batch-size" if self.sizes[0] > 1 else "Use half --precision, a lower --resolution"
        message = (
            f"A micro-batch of {self.sizes[0]} does not fit the {capacity(self.world.device) / GIB:.1f} GiB of GPU "
            f"memory that this run can have. {remedy} or a larger GPU, and check that nothing else is using it."
        )
        if fault := max(self.world.gather(self.fault)):
            message += f" It ended in this error, which may have another cause, such as --compile:\n{fault}"
        return UserError(message)
