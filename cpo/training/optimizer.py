"""AdamW across processes, with loss scaling, clipping and an optional moving average."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from cpo.runtime.distributed import World
from cpo.settings import Json

MAX_NORM = 1.0  # As in the authors' code.
WATCHED = 17  # Every 17th weight is checked for having changed.


class Optimizer:
    """Gradients accumulate in one flat buffer, which is summed over the processes once a step.

    DistributedDataParallel expects one forward call per backward pass; our passes call parts of
    the ControlNet separately, and as often as the objective likes.
    """

    def __init__(self, net: nn.Module, world: World, dtype: torch.dtype, ema: bool) -> None:
        self.net, self.world = net, world
        self.parameters = [p for p in net.parameters() if p.requires_grad]
        sizes = [4 * math.ceil(p.numel() / 4) for p in self.parameters]  # 16-byte aligned, for the fused kernels.
        self.gradient = torch.zeros(sum(sizes), device=world.device)
        for p, part in zip(self.parameters, self.gradient.split(sizes), strict=True):
            p.grad = part.as_strided(p.shape, p.stride())
        self.adamw = torch.optim.AdamW(self.parameters, fused=True)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=dtype == torch.float16)
        self.average = {name: w.clone() for name, w in net.state_dict().items()} if ema else None

    def allocate(self) -> None:
        """Take the memory that the first step would: AdamW's state, and NCCL's buffers for a sum of this size."""
        for p in self.parameters:
            if not self.adamw.state[p]:
                moments = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
                self.adamw.state[p] = {"step": torch.zeros((), device=p.device), **moments}
        self.world.sum(self.gradient)  # Of zeros.

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def watched_weights(self) -> Tensor:
        """A view through each weight's memory, whatever its layout."""
        views = [p.detach().as_strided([math.ceil(p.numel() / WATCHED)], [WATCHED]) for p in self.parameters]
        return torch.cat(views)

    def step(self, step: int, lr: float, terms: dict[str, Tensor]) -> dict[str, float]:
        """Update the weights, unless the loss or the gradient is not finite. All processes decide alike.

        `terms` are this process's shares of the step's means. Returns their totals, and what the update did.
        """
        totals = dict(zip(terms, self.world.sum(torch.stack(list(terms.values()))), strict=True))
        self.world.sum(self.gradient)[0].add_(0 * totals["loss"])  # 0 times a non-finite loss is NaN.
        self.scaler.unscale_(self.adamw)
        totals["grad_norm"] = norm = self.gradient.norm()
        if self.scaler.is_enabled():  # If it sinks to a few hundred, small gradients are being lost.
            totals["loss_scale"] = self.scaler.scale(torch.ones_like(norm))
        values = dict(zip(totals, torch.stack(list(totals.values())).tolist(), strict=True))  # One wait for the GPU.

        changed = torch.zeros(())
        if finite := math.isfinite(values["grad_norm"]):
            before = self.watched_weights()
            if values["grad_norm"] > MAX_NORM:
                self.gradient.mul_(MAX_NORM / (norm + 1e-6))
            self.adamw.param_groups[0]["lr"] = lr
            self.adamw.step()
            changed = (self.watched_weights() != before).float().mean()
            if self.average:  # The schedule of diffusers' EMAModel.
                decay = min(0.9999, step / (9 + step)) if step > 1 else 0.0
                torch._foreach_lerp_(list(self.average.values()), list(self.net.state_dict().values()), 1 - decay)
        self.scaler.update()
        self.gradient.zero_()
        return values | {"changed": changed.item(), "skipped": not finite, "lr": lr}

    def result(self) -> dict[str, Tensor]:
        """The weights to publish."""
        return self.average or self.net.state_dict()

    @contextmanager
    def result_in_place(self) -> Iterator[None]:
        """Let the net hold the weights to publish for a while."""
        self.swap_with_average()
        try:
            yield
        finally:
            self.swap_with_average()

    def swap_with_average(self) -> None:
        live = self.net.state_dict()
        for name, average in (self.average or {}).items():
            kept = live[name].clone()
            live[name].copy_(average)
            average.copy_(kept)

    def state_dict(self) -> Json:
        live = self.net.state_dict() if self.average else None  # Otherwise they are the published ones.
        return {"adamw": self.adamw.state_dict(), "scaler": self.scaler.state_dict(), "live": live}

    def load_state_dict(self, state: Json) -> None:
        """The net must have been loaded from the published weights."""
        self.adamw.load_state_dict(state["adamw"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if state["live"]:
            self.net.load_state_dict(state["live"])
