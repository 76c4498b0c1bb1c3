"""AdamW across processes, with loss scaling, clipping and an optional moving average."""

from typing import Any

import torch
from torch import Tensor, nn

from cpo.distributed import World

MAX_NORM = 1.0  # As in the authors' code.


class Optimizer:
    """Gradients accumulate in one flat buffer, which is summed over the processes once a step.

    DistributedDataParallel expects one forward call per backward pass; our passes call parts of
    the ControlNet separately, and as often as the objective likes.
    """

    def __init__(self, net: nn.Module, world: World, float16: bool, ema: bool) -> None:
        self.net, self.world = net, world
        self.parameters = [p for p in net.parameters() if p.requires_grad]
        sizes = [-(-p.numel() // 4) * 4 for p in self.parameters]  # 16-byte aligned, for the fused kernels.
        self.gradient = torch.zeros(sum(sizes), device=world.device)
        for p, part in zip(self.parameters, self.gradient.split(sizes), strict=True):
            p.grad = part.as_strided(p.shape, p.stride())
        self.adamw = torch.optim.AdamW(self.parameters, fused=True)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=float16)
        self.average = {name: w.clone() for name, w in net.state_dict().items()} if ema else None

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def sample(self) -> Tensor:
        """Every 17th weight."""
        return torch.cat([p.detach().as_strided((-(-p.numel() // 17),), (17,)) for p in self.parameters])

    def step(self, step: int, lr: float, loss: Tensor) -> dict[str, float]:
        """Update the weights, unless the loss or the gradient is not finite. All processes decide alike."""
        self.world.sum(self.gradient).add_(0 * loss)  # 0 times a non-finite loss is NaN.
        self.scaler.unscale_(self.adamw)
        norm, changed = self.gradient.norm(), 0.0
        if finite := bool(norm.isfinite()):
            before = self.sample()
            self.gradient.mul_((MAX_NORM / (norm + 1e-6)).clamp_max(1))
            self.adamw.param_groups[0]["lr"] = lr
            self.adamw.step()
            changed = (self.sample() != before).float().mean().item()
            if self.average:  # The schedule of diffusers' EMAModel.
                decay = min(0.9999, step / (9 + step)) if step > 1 else 0.0
                torch._foreach_lerp_(list(self.average.values()), list(self.net.state_dict().values()), 1 - decay)
        self.scaler.update()
        self.gradient.zero_()
        return {"grad_norm": norm.item(), "changed": changed, "skipped": not finite}

    def result(self) -> dict[str, Tensor]:
        """The weights to publish."""
        return self.average or self.net.state_dict()

    def state_dict(self) -> dict[str, Any]:
        live = self.net.state_dict() if self.average else None  # Otherwise they are the published ones.
        return {"adamw": self.adamw.state_dict(), "scaler": self.scaler.state_dict(), "live": live}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The net must have been loaded from the published weights."""
        self.adamw.load_state_dict(state["adamw"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if state["live"]:
            self.net.load_state_dict(state["live"])
