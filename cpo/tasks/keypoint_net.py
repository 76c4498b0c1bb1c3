"""A small one-person keypoint detector, for pictures too small for YOLO."""

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

STRIDE = 4


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class KeypointNet(ModelMixin, ConfigMixin):
    """For each joint and each 4 px cell: a logit that the joint is near, and its offset in cells."""

    @register_to_config
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        w = width
        self.fine = nn.Sequential(block(3, w // 2, 2), block(w // 2, w, 2), block(w, w))
        self.coarse = nn.Sequential(block(w, 2 * w, 2), *(block(2 * w, 2 * w) for _ in range(3)))
        self.head = nn.Sequential(block(3 * w, 2 * w), nn.Conv2d(2 * w, 17 * 3, 1))

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) in [0, 1] to (B, 17, 3, H / 4, W / 4): logit, x offset, y offset."""
        fine = self.fine(2 * images - 1)
        coarse = nn.functional.interpolate(self.coarse(fine), fine.shape[-2:])
        return self.head(torch.cat([fine, coarse], 1)).unflatten(1, (17, 3))

    def keypoints(self, images: Tensor) -> Tensor:
        """(B, 17, 3): x and y in pixels, and confidence."""
        maps = self(images)
        columns = maps.shape[-1]
        peak = maps[:, :, 0].flatten(2).argmax(2)
        logit, dx, dy = maps.flatten(3).take_along_dim(peak[..., None, None], 3)[..., 0].unbind(2)
        x, y = peak % columns + 0.5 + dx, peak // columns + 0.5 + dy
        return torch.stack([STRIDE * x, STRIDE * y, logit.sigmoid()], 2)
