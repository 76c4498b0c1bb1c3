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
MOMENTS = ("exp_avg", "exp_avg_sq")  # AdamW's.


def trained(net: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in net.named_parameters() if p.requires_grad}


def lengths(net: nn.Module) -> list[int]:
    return [4 * math.ceil(p.numel() / 4) for p in trained(net).values()]  # Compiled kernels need alignment.


def views(vector: Tensor, net: nn.Module) -> list[Tensor]:
    """The vector's stretch for each trained parameter, in that one's shape and layout."""
    stretches = zip(trained(net).values(), vector.split(lengths(net)), strict=True)
    return [stretch.as_strided(p.shape, p.stride()) for p, stretch in stretches]


def flatten(net: nn.Module) -> Tensor:
    """One vector, of which the trained parameters become views. Their gradients become views of its `grad`."""
    parameters = list(trained(net).values())
    weights = parameters[0].new_zeros(sum(lengths(net)))
    weights.grad = torch.zeros_like(weights)
    for p, weight, gradient in zip(parameters, views(weights, net), views(weights.grad, net), strict=True):
        p.data = weight.copy_(p.detach())
        p.grad = gradient
    return weights


class TrainState:
    """`adamw` holds the net's flattened weights, so that one call sums, clips or applies the whole gradient.

    DistributedDataParallel expects one forward call per backward pass. Objectives call parts of the
    ControlNet separately, and as often as they like, so train.py does the all-reduce itself.
    """

    def __init__(self, net: nn.Module, adamw: torch.optim.AdamW, world: World, dtype: torch.dtype, ema: bool) -> None:
        self.net, self.adamw, self.world = net, adamw, world
        self.parameters = trained(net)
        (self.weights,) = adamw.param_groups[0]["params"]
        self.gradient: Tensor = self.weights.grad
        # Made here and not by the first step, so that the trials of the micro-batch count this memory.
        self.moments = {name: torch.zeros_like(self.weights) for name in MOMENTS}
        self.steps_taken = self.weights.new_zeros(())
        adamw.state[self.weights] = self.moments | {"step": self.steps_taken}
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=dtype == torch.float16)
        self.ema = None
        if ema:
            from diffusers.training_utils import EMAModel

            self.ema = EMAModel(self.parameters.values(), foreach=True)

    def sample_of_weights(self) -> Tensor:
        return self.weights[::SAMPLED].clone()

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
        """AdamW's state is stored by parameter, so that the file does not depend on how they lie in memory."""
        by_parameter = zip(*(views(moment, self.net) for moment in self.moments.values()), strict=True)
        states = [dict(zip(MOMENTS, pair, strict=True), step=self.steps_taken) for pair in by_parameter]
        live = self.net.state_dict() if self.ema else None  # Otherwise they are the checkpoint's ControlNet.
        return {"adamw": {"state": dict(enumerate(states))}, "scaler": self.scaler.state_dict(), "live": live}

    def load_state_dict(self, state: Json) -> None:
        """The net must have been loaded from the checkpoint's ControlNet."""
        own = self.state_dict()["adamw"]["state"]
        for index, stored in state["adamw"]["state"].items():
            for name, view in own[index].items():
                view.copy_(stored[name])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if state["live"]:
            self.net.load_state_dict(state["live"])
