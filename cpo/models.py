"""A backbone steered by one ControlNet: the paper's ε_θ, ε_ref and G."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cpo import images
from cpo.backbones.base import Backbone, Noisy, concat
from cpo.data.examples import Example
from cpo.errors import require
from cpo.runtime.hub import Network


@dataclass
class Model:
    """Predicts noise, and generates images."""

    backbone: Backbone
    net: Network  # The ControlNet.

    def __call__(self, *inputs: tuple[Noisy, Tensor]) -> tuple[Tensor, ...]:
        """ε(x_t, c, t) for each (x_t, c), in one pass. A condition that occurs twice is embedded once."""
        conditions = {id(c): c for _, c in inputs}
        embedded = self.backbone.hint(self.net, torch.cat(list(conditions.values())))
        hints = dict(zip(conditions, embedded.chunk(len(conditions)), strict=True))
        all_x_t = concat(*(x_t for x_t, _ in inputs))
        all_hints = torch.cat([hints[id(c)] for _, c in inputs])
        return self.backbone.predict(self.net, all_x_t, all_hints).chunk(len(inputs))

    def without_control(self, x_t: Noisy, c: Tensor) -> Tensor:
        """ε(x_t, t) of the base model alone: this model at a control scale of 0."""
        return self.backbone.predict_uncontrolled(self.net, x_t, self.backbone.hint(self.net, c))

    @torch.no_grad()
    def denoise(self, noise: Tensor, c: Tensor, prompts: list[str], cfg: float) -> Tensor:
        """The sampler, from pure noise to x_0, without gradients."""
        # Training calls this with ever new shapes, which would recompile.
        with torch.compiler.set_stance("force_eager"):
            return self.backbone.denoise(self.net, noise, self.backbone.hint(self.net, c), prompts, cfg)

    def generate(self, examples: list[Example], sample: int, cfg: float) -> list[np.ndarray]:
        """G: one uint8 picture for each example's prompt and condition. Each `sample` starts from other noise."""
        padded = examples + examples[-1:] * (self.backbone.compiled_batch - len(examples))  # A new shape recompiles.
        pictures = self.backbone.sampling.map(partial(self.generate_at_once, sample=sample, cfg=cfg), padded)
        return pictures[: len(examples)]

    def generate_at_once(self, examples: list[Example], sample: int, cfg: float) -> list[np.ndarray]:
        backbone = self.backbone
        conditions = images.to_tensor([example.c for example in examples], backbone.device)
        noise = backbone.starting_noise([(example.index, sample) for example in examples])
        noise = noise.to(backbone.device, non_blocking=True)
        pictures = backbone.sample(self.net, noise, conditions, [example.prompt for example in examples], cfg)
        require(
            pictures.isfinite().all(),
            f"A generated image is not finite (rows {examples[0].id} to {examples[-1].id}). "
            "Try --precision float32; if that fails too, the ControlNet's weights have diverged.",
        )
        return images.to_arrays(pictures)
