"""Some of diffusers' layers, with the same weights and mathematics but less work.

The stock layers serve many models, and pay for it on every call: they inspect their arguments, copy activations and
divide them by 1. A layer that uses any option which these leave out stays as it is.
"""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import attention, resnet, upsampling
from diffusers.models.controlnets import controlnet
from diffusers.models.transformers import transformer_2d
from torch import Tensor, nn

from cpo.backbones.base import repeated

CPU_EMBEDDED_PIXELS = 256**2  # The most to embed at once there, so that the activations stay in the cache.


def silu(x: Tensor) -> Tensor:
    """Of a tensor that nothing else uses."""
    return F.silu(x, inplace=not x.requires_grad)


class ResnetBlock2D(resnet.ResnetBlock2D):
    """Adds in place."""

    @staticmethod
    def fits(stock: Any) -> bool:
        options = (stock.up, stock.down, stock.skip_time_act, stock.dropout.p, stock.output_scale_factor != 1)
        return not any(options) and stock.time_embedding_norm != "scale_shift" and type(stock.nonlinearity) is nn.SiLU

    def forward(self, x: Tensor, temb: Tensor | None) -> Tensor:
        h = self.conv1(silu(self.norm1(x)))
        if temb is not None:
            h += self.time_emb_proj(F.silu(temb))[:, :, None, None]
        h = self.conv2(silu(self.norm2(h)))
        return h.add_(x if self.conv_shortcut is None else self.conv_shortcut(x))


def attend(layer: Any, x: Tensor, context: Tensor) -> Tensor:
    projected = (layer.to_q(x), layer.to_k(context), layer.to_v(context))
    q, k, v = (tokens.unflatten(2, (layer.heads, -1)).transpose(1, 2) for tokens in projected)
    return layer.to_out[0](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class BasicTransformerBlock(attention.BasicTransformerBlock):
    """Given a batch of text twice as long, as in CFG, it doubles `x` only where the text comes in."""

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        normed = self.norm1(x)
        x = repeated(x + attend(self.attn1, normed, normed), len(text))
        x = x + attend(self.attn2, self.norm2(x), text)
        return x + self.ff(self.norm3(x))


class Transformer2DModel(transformer_2d.Transformer2DModel):
    """The blocks above, between two projections. In channels-last memory, pixels become tokens without a copy."""

    @staticmethod
    def fits(stock: Any) -> bool:
        config = stock.config
        options = (config.only_cross_attention, config.double_self_attention, config.attention_type != "default")
        return not any(options) and config.norm_type == "layer_norm" and bool(config.cross_attention_dim)

    def adapt(self) -> None:
        for block in self.transformer_blocks:
            block.__class__ = BasicTransformerBlock

    def forward(self, x: Tensor, encoder_hidden_states: Tensor, **_: object) -> tuple[Tensor]:
        def project(layer: nn.Linear | nn.Conv2d, tokens: Tensor) -> Tensor:
            return F.linear(tokens, layer.weight.flatten(1), layer.bias)  # A 1 x 1 convolution is a linear layer.

        tokens = project(self.proj_in, self.norm(x).flatten(2).transpose(1, 2))
        for block in self.transformer_blocks:
            if self.gradient_checkpointing and torch.is_grad_enabled():
                tokens = self._gradient_checkpointing_func(block, tokens, encoder_hidden_states)
            else:
                tokens = block(tokens, encoder_hidden_states)
        h = project(self.proj_out, tokens).transpose(1, 2).unflatten(2, x.shape[2:])
        return (repeated(x, len(h)) + h,)


class Upsample2D(upsampling.Upsample2D):
    """Doubling each pixel and then a 3 x 3 convolution is a transposed 4 x 4 one, with 4/9 of the arithmetic."""

    @staticmethod
    def fits(stock: Any) -> bool:
        is_plain = stock.use_conv and stock.name == "conv" and stock.interpolate and stock.norm is None
        return is_plain and stock.conv.kernel_size == (3, 3) and not stock.conv.weight.requires_grad

    def adapt(self) -> None:
        """An input pixel becomes 2 x 2, so its effect on the output is the sum of four shifted copies of the kernel."""
        mirrored = self.conv.weight.float().flip(2, 3).transpose(0, 1)
        folded = torch.stack([F.pad(mirrored, (x, 1 - x, y, 1 - y)) for x in (0, 1) for y in (0, 1)]).sum(0)
        self.conv.weight = nn.Parameter(folded.to(self.conv.weight.dtype).contiguous(), requires_grad=False)

    def forward(self, x: Tensor, output_size: None = None) -> Tensor:
        return F.conv_transpose2d(x, self.conv.weight, self.conv.bias, stride=2, padding=1)


class ControlNetConditioningEmbedding(controlnet.ControlNetConditioningEmbedding):
    """It works at the pictures' resolution, so its activations are the largest of a ControlNet."""

    @staticmethod
    def fits(stock: Any) -> bool:
        return True

    def embed(self, h: Tensor) -> Tensor:
        for conv in (self.conv_in, *self.blocks):
            h = silu(conv(h))
        return self.conv_out(h)

    def forward(self, conditions: Tensor) -> Tensor:
        if not conditions.is_cpu:
            return self.embed(conditions)
        height, width = conditions.shape[2:]
        at_once = max(1, CPU_EMBEDDED_PIXELS // (height * width))
        return torch.cat([self.embed(part) for part in conditions.split(at_once)])


OURS = (ResnetBlock2D, Transformer2DModel, Upsample2D, ControlNetConditioningEmbedding)
REPLACEMENTS: dict[type, Any] = {ours.__base__: ours for ours in OURS}


@torch.no_grad()
def streamline(model: nn.Module) -> None:
    """Turn the model's stock layers into these, in place."""
    for layer in model.modules():
        if (ours := REPLACEMENTS.get(type(layer))) and ours.fits(layer):
            layer.__class__ = ours
            if isinstance(layer, Transformer2DModel | Upsample2D):
                layer.adapt()


def can_double(model: nn.Module) -> bool:
    """Whether every layer that reads the text takes a batch of it that is twice as long."""
    readers = [layer for layer in model.modules() if isinstance(layer, attention.BasicTransformerBlock)]
    return all(isinstance(layer, BasicTransformerBlock) for layer in readers)
