"""The HED and line-art networks, with the published weights' parameter names.

Both take (B, 3, H, W) in [0, 1] and give (B, 1, H, W) in [0, 1], white on black, with a gradient.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class HedStage(nn.Module):
    """Convolutions at one scale, and the edge map that they give."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(width if i else inputs, width, 3, padding=1) for i in range(depth))
        self.projection = nn.Conv2d(width, 1, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        for conv in self.convs:
            x = conv(x).relu()
        return x, self.projection(x)


class Hed(nn.Module):
    """Holistically-nested edge detection, in the layout of ControlNet's weights."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.Parameter(torch.zeros(1, 3, 1, 1))
        for number, shape in enumerate([(3, 64, 2), (64, 128, 2), (128, 256, 3), (256, 512, 3), (512, 512, 3)], 1):
            self.add_module(f"block{number}", HedStage(*shape))

    def forward(self, pictures: Tensor) -> Tensor:
        x = 255 * pictures - self.norm
        sides: list[Tensor] = []
        for stage in self.children():
            x, side = stage(F.max_pool2d(x, 2) if sides else x)
            sides.append(F.interpolate(side, pictures.shape[-2:], mode="bilinear"))
        return torch.stack(sides).mean(0).sigmoid()


def activated(conv: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    return [conv, nn.InstanceNorm2d(conv.out_channels), nn.ReLU()]


class Residual(nn.Module):
    """A residual block of the line-art network."""

    def __init__(self, width: int) -> None:
        super().__init__()
        first, second = ([nn.ReflectionPad2d(1), *activated(nn.Conv2d(width, width, 3))] for _ in range(2))
        self.conv_block = nn.Sequential(*first, *second[:-1])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv_block(x)


class Lineart(nn.Module):
    """The network that turns a photograph into a line drawing."""

    def __init__(self) -> None:
        super().__init__()
        self.model0 = nn.Sequential(nn.ReflectionPad2d(3), *activated(nn.Conv2d(3, 64, 7)))
        self.model1 = nn.Sequential(*activated(nn.Conv2d(64, 128, 3, 2, 1)), *activated(nn.Conv2d(128, 256, 3, 2, 1)))
        self.model2 = nn.Sequential(*(Residual(256) for _ in range(3)))
        self.model3 = nn.Sequential(
            *activated(nn.ConvTranspose2d(256, 128, 3, 2, 1, output_padding=1)),
            *activated(nn.ConvTranspose2d(128, 64, 3, 2, 1, output_padding=1)),
        )
        self.model4 = nn.Sequential(nn.ReflectionPad2d(3), nn.Conv2d(64, 1, 7), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        for part in self.children():
            x = part(x)
        return 1 - x
