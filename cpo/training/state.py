"""What training changes: the ControlNet's weights and gradient, AdamW's moments, the loss scale and the average."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from cpo.runtime.distributed import World
from cpo.settings import Json

Weights = dict[str, Tensor]
SAMPLED = 17  # Every 17th weight is checked for having changed.


class TrainState:
    """Every parameter's `grad` is a view of `gradient`, so that one call sums, clips or clears them all.

    DistributedDataParallel expects one forward call per backward pass. Objectives call parts of the
    ControlNet separately, and as often as they like, so train.py does the all-reduce itself.
    """

    def __init__(self, net: nn.Module, adamw: torch.optim.AdamW, world: World, dtype: torch.dtype, ema: bool) -> None:
        self.net, self.adamw, self.world = net, adamw, world
        self.parameters = {name: p for name, p in net.named_parameters() if p.requires_grad}
        sizes = [4 * math.ceil(p.numel() / 4) for p in self.parameters.values()]  # The fused kernels need alignment.
        self.gradient = torch.zeros(sum(sizes), device=world.device)
        for p, part in zip(self.parameters.values(), self.gradient.split(sizes), strict=True):
            p.grad = part.as_strided(p.shape, p.stride())
        weights = (p.detach() for p in self.parameters.values())  # These views step through memory, in any layout.
        self.sampled = [w.as_strided([math.ceil(w.numel() / SAMPLED)], [SAMPLED]) for w in weights]
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=dtype == torch.float16)
        self.ema = None
        if ema:
            from diffusers.training_utils import EMAModel

            self.ema = EMAModel(self.parameters.values(), foreach=True)

    def allocate(self) -> None:
        """Take the memory that the first step would: AdamW's state, and NCCL's buffers for an all-reduce."""
        for p in self.parameters.values():
            if not self.adamw.state[p]:
                moments = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
                self.adamw.state[p] = {"step": torch.zeros((), device=p.device), **moments}
        self.world.all_reduce(self.gradient)  # It is zero, and stays so.

    def sample_of_weights(self) -> Tensor:
        return torch.cat(self.sampled)

    def read(self, values: dict[str, Tensor]) -> dict[str, float]:
        """A step's figures as numbers, with a single wait for the GPU. In float16 they include the loss scale."""
        if self.scaler.is_enabled():
            values = values | {"loss_scale": self.scaler.scale(torch.ones((), device=self.world.device))}
        return dict(zip(values, torch.stack(list(values.values())).tolist(), strict=True))

    def update_average(self, step: int) -> None:
        if self.ema:
            self.ema.optimization_step = step - 1  # Its decay goes by the step, also after resuming.
            self.ema.step(self.parameters.values())

    def result(self) -> Weights:
        """The weights that a checkpoint offers: the moving average, if there is one."""
        average = dict(zip(self.parameters, self.ema.shadow_params, strict=True)) if self.ema else {}
        return self.net.state_dict() | average

    @contextmanager
    def holding(self, weights: Weights) -> Iterator[None]:
        """Let the net hold other weights for a while. It trades places with them, which takes no memory."""

        def swap() -> None:
            for name, parameter in self.parameters.items():
                own = parameter.detach().clone()
                parameter.detach().copy_(weights[name])
                weights[name].copy_(own)

        swap()
        try:
            yield
        finally:
            swap()

    def state_dict(self) -> Json:
        live = self.net.state_dict() if self.ema else None  # Otherwise they are the checkpoint's ControlNet.
        return {"adamw": self.adamw.state_dict(), "scaler": self.scaler.state_dict(), "live": live}

    def load_state_dict(self, state: Json) -> None:
        """The net must have been loaded from the checkpoint's ControlNet."""
        self.adamw.load_state_dict(state["adamw"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if state["live"]:
            self.net.load_state_dict(state["live"])
