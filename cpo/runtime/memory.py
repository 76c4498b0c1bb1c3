"""How many examples one pass takes: found by trying, not by guessing."""

import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

import torch

from cpo.errors import require
from cpo.runtime.distributed import World

GIB = 2**30
HEADROOM = 0.08  # Of the card, and at least 1 GiB: for compiling, cuDNN's search for kernels, and fragmentation.


class Sliceable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Self: ...


Items = TypeVar("Items", bound=Sliceable)
Result = TypeVar("Result")


def release() -> None:
    """Give back what a pass that ran out of memory has left behind."""
    gc.collect()
    torch.cuda.empty_cache()


@dataclass
class Parts:
    """For work without gradients. It takes a batch in parts, which are halved for good whenever one does not fit."""

    size: int | None = None  # None is the whole batch.

    def map(self, work: Callable[[Items], Iterable[Result]], items: Items) -> list[Result]:
        """`work` gives one result for each item of a part."""
        results: list[Result] = []
        while len(results) < len(items):
            part = items[len(results) :][: self.size]
            try:
                results += work(part)
                continue
            except torch.OutOfMemoryError:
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


def fits(trial: Callable[[int], None], size: int, headroom: int, device: torch.device) -> bool:
    try:
        ballast = torch.empty(headroom, dtype=torch.uint8, device=device)
        trial(size)
        del ballast
    except torch.OutOfMemoryError:
        return False
    return True


def largest(trial: Callable[[int], None], sizes: list[int], headroom: int, world: World) -> int:
    """The last of these rising sizes that fits on every process; 0 if none does."""
    best = 0
    for size in sizes:
        everywhere = all(world.gather(fits(trial, size, headroom, world.device)))
        release()
        if not everywhere:
            break
        best = size
    return best


def micro_batch(trial: Callable[[int], None], sizes: list[int], save_memory: Callable[[], None], world: World) -> int:
    """The largest of `sizes` at which `trial`, the worst-case pass, fits every card.

    If none does, `save_memory` trades time for memory. As a last resort, the smallest goes without headroom.
    """
    free, total = torch.cuda.mem_get_info(world.device)
    headroom = max(GIB, int(HEADROOM * total))
    if size := largest(trial, sizes, headroom, world):
        return size
    world.say(f"A pass of {sizes[0]} does not fit the GPU, so activations will be recomputed.")
    save_memory()
    size = largest(trial, sizes, headroom, world) or largest(trial, sizes[:1], 0, world)
    remedy = "Leave out --micro-batch-size" if sizes[0] > 1 else "Use half --precision, a lower --resolution"
    require(
        size,
        f"A pass of {sizes[0]} does not fit the GPU even so: with the models loaded, {free / GIB:.1f} of its "
        f"{total / GIB:.1f} GiB were free. {remedy} or a larger card, and check that nothing else is using it.",
    )
    return size
