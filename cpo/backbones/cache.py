"""The VAE's and the text encoder's outputs, kept from the first epoch for the later ones."""

import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import FileIO

import torch
from torch import Tensor

from cpo.backbones.base import Backbone
from cpo.runtime.distributed import World
from cpo.runtime.memory import GIB

WRITTEN = b"\x01"  # Opens each slot that holds a whole record.


class Cache:
    """One frozen encoder's outputs, in the numbered slots of a temporary file.

    The ranks of a machine share the file, since the order of the data gives each of them other examples every epoch.
    Slots beyond `limit` bytes are not kept, and their inputs are encoded each time.
    """

    def __init__(self, world: World, limit: float) -> None:
        self.device, self.limit = world.device, limit
        self.file: FileIO | None = world.temporary_file() if limit else None
        self.lock = threading.Lock()  # Readers share the file's position.
        self.blanks: list[Tensor] = []  # The shapes and types of one input's outputs, known after the first.
        self.unwritten: list[tuple[list[int], list[Tensor]]] = []

    def outputs(self, slots: list[int], encode: Callable[[slice], list[Tensor]]) -> list[Tensor]:
        """For a micro-batch. `encode` gives the outputs for a part of it.

        An input's outputs must not depend on which others were missing. A GPU therefore encodes the whole
        micro-batch, which also keeps the compiled shape. The CPU's rounding depends on the place in a batch too,
        so it encodes each input alone.
        """
        if outputs := self.read(slots):
            return outputs
        size = 1 if self.device.type == "cpu" else len(slots)
        groups = []
        for start in range(0, len(slots), size):
            part = slice(start, start + size)
            if not (outputs := self.read(slots[part])):
                outputs = [output.contiguous() for output in encode(part)]
                self.blanks = [output[0].to("meta") for output in outputs]
                self.unwritten.append((slots[part], outputs))
            groups.append(outputs)
        return [torch.cat(same) for same in zip(*groups, strict=True)]

    def offset(self, slot: int) -> int | None:
        size = len(WRITTEN) + sum(blank.nbytes for blank in self.blanks)
        return slot * size if self.blanks and (slot + 1) * size <= self.limit else None

    def read(self, slots: list[int]) -> list[Tensor]:
        """Nothing, unless all of the slots are written."""
        pinned = self.device.type == "cuda"  # A copy from pinned memory does not wait for the GPU.
        outputs = [torch.empty(len(slots), *blank.shape, dtype=blank.dtype) for blank in self.blanks]
        for row, slot in enumerate(slots):
            if not self.file or (offset := self.offset(slot)) is None:
                return []
            with self.lock:
                self.file.seek(offset)
                if self.file.read(len(WRITTEN)) != WRITTEN:
                    return []
                for output in outputs:
                    self.file.readinto(output[row].flatten().view(torch.uint8).numpy().data)
        return [(output.pin_memory() if pinned else output).to(self.device, non_blocking=True) for output in outputs]

    def write(self) -> None:
        """Keep what was encoded since the last call. It waits for the GPU, so it comes after the backward pass."""
        unwritten, self.unwritten = self.unwritten, []
        for slots, outputs in unwritten:
            offsets = {row: offset for row, slot in enumerate(slots) if (offset := self.offset(slot)) is not None}
            if not self.file or not offsets:
                continue
            in_bytes = torch.cat([output.flatten(1).view(torch.uint8) for output in outputs], 1).cpu().numpy()
            with suppress(OSError):  # On a full disk, the slot stays empty.
                for row, offset in offsets.items():
                    self.file.seek(offset + len(WRITTEN))
                    if self.file.write(in_bytes[row]) == in_bytes[row].nbytes:
                        self.file.seek(offset)
                        self.file.write(WRITTEN)

    def close(self) -> None:
        if self.file:
            self.file.close()


class Caches:
    """A run's two caches, for the `count` rows of its data.

    Each takes at most half of `gib`, and a quarter of the temporary folder's free space.
    """

    def __init__(self, world: World, gib: float, count: int) -> None:
        room = shutil.disk_usage(tempfile.gettempdir()).free / 2
        limit = min(world.gather(min(gib * GIB, room))) / 2
        self.images, self.prompts, self.count = Cache(world, limit), Cache(world, limit), count

    def assign(self, backbone: Backbone, rows: list[int], image: Tensor, losing_image: Tensor) -> None:
        """From now on `backbone.encode` looks these very tensors up, for as long as nothing changes them."""
        for images, first in ((losing_image, self.count), (image, 0)):  # If they are one tensor, it is the winner.
            slots = [first + row for row in rows]
            backbone.cached[images] = images._version, partial(self.images.outputs, slots)

    def text(self, backbone: Backbone, rows: list[int], prompts: list[str]) -> list[Tensor]:
        if not backbone.has_fixed_text:
            return backbone.text(prompts)
        slots = [1 + row if prompt else 0 for row, prompt in zip(rows, prompts, strict=True)]  # 0: a dropped prompt.
        return self.prompts.outputs(slots, lambda part: backbone.text(prompts[part]))

    def write(self) -> None:
        self.images.write()
        self.prompts.write()

    def close(self) -> None:
        self.images.close()
        self.prompts.close()
