"""On the CPU, the two halves of a small step run side by side.

While Python calls a small layer, all cores but one wait. Two halves, each on half of the cores, keep them busier.
Two gradients add up alike in either order, so a run still repeats bit for bit.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from cpo.backbones.base import Backbone


def use_cores(count: int) -> None:
    """For the calling thread, and for threads that start later."""
    if torch.get_num_threads() != count:  # A thread's first such call sets its default, so it has to come first.
        torch.set_num_threads(count)


class Workers:
    """Threads that divide torch's cores between them. With a `number` of 1, the calling thread does the work."""

    def __init__(self, number: int) -> None:
        self.number, self.cores = number, torch.get_num_threads()
        self.pool = ThreadPoolExecutor(number, initializer=use_cores, initargs=(self.cores // number,))

    def map[Item, Result](self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return list(map(work, items) if self.number == 1 else self.pool.map(work, items))

    @contextmanager
    def dividing_cores(self) -> Iterator[None]:
        """Limit the calling thread too. After each operation, its idle threads would spin on the workers' cores."""
        use_cores(self.cores // self.number)
        try:
            yield
        finally:
            use_cores(self.cores)

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)


ALONE = Workers(1)


def workers_for(backbone: Backbone, size: int, is_small: bool) -> Workers:
    """For steps of `size` examples a rank."""
    has_cores = backbone.device.type == "cpu" and torch.get_num_threads() > 1
    # Threads cannot share what keeps state between calls: the compiler, the loss scaler, perhaps a plug-in's backbone.
    is_built_in = type(backbone).__module__.startswith("cpo.")
    is_stateless = is_built_in and backbone.s.compile != "on" and backbone.dtype != torch.float16
    return Workers(2 if is_small and size % 2 == 0 and has_cores and is_stateless else 1)
