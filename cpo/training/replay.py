"""A micro-batch's forward and backward pass as one CUDA graph.

At a few examples a rank, Python needs longer to launch a step's kernels than the GPU to run them. A graph launches
them all with one call. It holds the addresses of its inputs, so each new batch is copied into the recorded one.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cpo.backbones.base import Backbone
from cpo.batches import Batch
from cpo.objectives import Terms
from cpo.runtime import memory


class Replay:
    """Calls `passes` on the first batch, records that call, and replays it for the others."""

    def __init__(self, passes: Callable[[Batch], Terms], backbone: Backbone) -> None:
        self.passes, self.backbone = passes, backbone
        self.graph: torch.cuda.CUDAGraph | None = None
        self.is_first = True
        self.inputs: list[Tensor] = []
        self.outputs: Terms = {}

    def __call__(self, batch: Batch) -> Terms:
        if self.graph:
            for recorded, new in zip(self.inputs, self.tensors(batch), strict=True):
                recorded.copy_(new)
            self.graph.replay()
            return self.outputs
        if not self.is_first:
            return self.passes(batch)

        self.is_first, device = False, self.backbone.device
        inputs = self.tensors(batch)
        torch.cuda.reset_peak_memory_stats(device)
        terms = self.passes(batch)
        # A graph keeps its activations' memory for good. Validation must have as much again.
        peak, held = torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device)
        if held + 2 * (peak - held) <= memory.capacity(device):
            self.inputs, self.graph = inputs, torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):  # NCCL has a thread of its own.
                self.outputs = self.passes(batch)
        return terms

    def tensors(self, batch: Batch) -> list[Tensor]:
        """All that the passes read. The images are encoded here, since a graph cannot look into the cache's file."""
        tensors = [batch.condition, batch.losing_condition, batch.vae_noise, *batch.draw, *batch.fresh_draw]
        for images in dict.fromkeys([batch.image, batch.losing_image]):
            posterior = [part.contiguous() for part in self.backbone.posterior(images)]
            self.backbone.cached[images] = images._version, lambda _, known=posterior: known
            tensors += posterior
        return tensors + batch.text
