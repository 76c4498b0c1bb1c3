"""OpenCV's Canny detector, and a version of it and of kornia's that has a gradient."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cpo import images
from cpo.runtime.hub import Network

DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))  # (down, right) to the next pixel at 0, 45, 90 and 135 degrees.


class OpenCVCanny(NamedTuple):
    """cv2.Canny on the colour image. Its thresholds are gradients of 8-bit levels, and it does not blur first."""

    low: float
    high: float

    def edges(self, pictures: Tensor) -> list[np.ndarray]:
        import cv2

        return [cv2.Canny(picture, self.low, self.high) for picture in images.to_arrays(pictures)]


def soft_edges(detector: Network, pictures: Tensor) -> Tensor:
    """How sure the detector is of an edge at each pixel. (B, 3, H, W) to (B, 1, H, W), both in [0, 1].

    An edge's gradient must pass a threshold, and be larger than at the two neighbours across the edge. Here each
    test is a steep sigmoid, and one threshold midway between the detector's two stands for hysteresis.
    """
    import kornia

    if isinstance(detector, OpenCVCanny):  # It follows the steepest channel, by the sum of the two slopes.
        threshold = (detector.low + detector.high) / 2 / 255
        dx, dy = kornia.filters.spatial_gradient(pictures, normalized=False).unbind(2)
        magnitude, channel = (dx.abs() + dy.abs()).max(1, keepdim=True)
        dx, dy = dx.gather(1, channel), dy.gather(1, channel)
    else:
        threshold = (detector.low_threshold + detector.high_threshold) / 2
        grey = kornia.filters.gaussian_blur2d(kornia.color.rgb_to_grayscale(pictures), (5, 5), (1.0, 1.0))
        dx, dy = kornia.filters.spatial_gradient(grey, normalized=False).unbind(2)
        magnitude = (dx.square() + dy.square() + 1e-6).sqrt()

    padded = F.pad(magnitude, (1, 1, 1, 1))
    larger = [torch.maximum(padded.roll((y, x), (2, 3)), padded.roll((-y, -x), (2, 3))) for y, x in DIRECTIONS]
    direction = (torch.atan2(dy, dx).detach() * 4 / torch.pi).round().long() % 4
    neighbour = torch.cat(larger, 1)[:, :, 1:-1, 1:-1].gather(1, direction)

    is_strong = torch.sigmoid(15 * (magnitude - threshold) / threshold)
    is_a_peak = torch.sigmoid(50 * (magnitude - neighbour) / (magnitude.detach() + 2 * threshold))
    return is_strong * is_a_peak
