"""Edges and depth. A label is a uint8 map, white for an edge or for what is near."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from cpo import images
from cpo.columns import CANNY_COLUMNS, DEPTH_COLUMNS, HED_COLUMNS, LINEART_COLUMNS, Cell
from cpo.errors import BadLabel, UserError, require
from cpo.runtime import hub
from cpo.runtime.hub import Network
from cpo.settings import Json
from cpo.tasks import edge_nets
from cpo.tasks.base import DETECTORS, Label, Statistics, Task, weighted_mean
from cpo.tasks.canny import OpenCVCanny, soft_edges

PAPER = 192  # A drawing that is mostly brighter than this has dark lines.
OPENCV = "opencv:100,200"  # The Canny detector of diffusers' examples and of most ControlNet preprocessors.
AGREEMENT = 90  # The F1 below which two sets of edge maps count as the work of different detectors.


class Map(Task):
    """A task whose condition is a grey image."""

    def grey(self, image: Image.Image) -> Image.Image:
        return images.rgb(image, "black").convert("L")

    def parse(self, cell: Cell, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray | None]:
        return images.squash(self.grey(self.picture(cell, shape)), self.size, self.discrete), None

    def draw(self, label: np.ndarray) -> Image.Image:
        return Image.fromarray(label)

    def tensor(self, labels: list[np.ndarray]) -> Tensor:
        """(B, 1, H, W) in [0, 1]."""
        return images.to_tensor([label[..., None] for label in labels], self.device)


class Lines(Map):
    """A map of light lines on black."""

    def grey(self, image: Image.Image) -> Image.Image:
        """White on black, also for dark ink on paper or on nothing."""
        grey = super().grey(image)
        if image.has_transparency_data and np.asarray(grey).max() < 128:
            grey = images.rgb(image, "white").convert("L")
        is_on_paper = np.median(np.asarray(grey)) >= PAPER
        return ImageOps.invert(grey) if is_on_paper else grey


class Canny(Lines):
    """Thin binary edges, scored by F1."""

    metric = "F1"
    perfect = 100
    discrete = True
    columns = CANNY_COLUMNS

    def load(self, name: str) -> Network:
        """The detector is named by its library and its two thresholds. Thresholds alone are kornia's."""
        import kornia

        library, _, thresholds = name.rpartition(":")
        try:
            low, high = map(float, thresholds.split(","))
        except ValueError:
            low = high = 0
        if library in ("kornia", "") and 0 < low <= high < 1:
            return kornia.filters.Canny(low, high)
        if library == "opencv" and 0 <= low <= high and high >= 1:
            return OpenCVCanny(low, high)
        raise UserError(
            f"'{name}' is no Canny detector. Write its library and its low and high thresholds, as in kornia:0.1,0.2 "
            f"(between 0 and 1) or {OPENCV} (in 8-bit levels)."
        )

    def find(self, pictures: Tensor, model: Network) -> list[np.ndarray]:
        if isinstance(model, OpenCVCanny):
            return model.edges(pictures)
        return images.truncate(model(pictures)[1][:, 0])

    def hashes(self) -> dict[str, str]:
        return {}

    def protocol(self) -> Json:
        import cv2

        uses_opencv = any(isinstance(model, OpenCVCanny) for model in self.models.values())
        return {"opencv_version": cv2.__version__} if uses_opencv else {}

    def disagreement(self, pictures: list[np.ndarray], labels: list[Label]) -> str:
        """F1 is pixel-exact, so it punishes even a perfect image if another detector made the condition."""
        flag, model = ("--detector", self.s.detector) if "judge" in self.s.unused() else ("--judge", self.judge)
        stored = [(picture, label) for picture, label in zip(pictures, labels, strict=True) if label is not None]
        if stored:
            pictures, labels = map(list, zip(*stored, strict=True))
        elif pictures and model != self.s.detector:
            labels = self.detect(pictures, self.s.detector)
        else:
            return ""

        def f1(detector: str) -> float:
            return float(
                np.mean([self.score_one(one) for one in self.compare(labels, self.detect(pictures, detector))])
            )

        if (agreement := f1(model)) >= AGREEMENT:
            return ""
        if not stored:
            remedy = "Give --detector and --judge the same value."
        elif f1(OPENCV) >= AGREEMENT:
            remedy = f"They are OpenCV's: give --detector {OPENCV} --judge {OPENCV}."
        else:
            remedy = (
                "They were made by another detector, or at another size. Name theirs with --detector and --judge, "
                "or detect them anew with --condition-column none."
            )
        maps = "The stored edge maps" if stored else f"The edge maps of --detector {self.s.detector}"
        return (
            f"{maps} disagree with {flag} {model}: by it, the first {len(pictures)} real images score "
            f"F1 {agreement:.0f} against their own maps, not 100. {remedy}"
        )

    def parse(self, cell: Cell, shape: tuple[int, int]) -> tuple[np.ndarray, None]:
        """A larger map keeps an edge wherever it had one, since sampling it would break the strokes."""
        is_edge = np.asarray(self.grey(self.picture(cell, shape))) > 127
        edges = Image.fromarray(is_edge.astype(np.float32))
        shrunk = edges.resize((min(edges.width, self.size), min(edges.height, self.size)), Image.Resampling.BOX)
        return np.uint8(255) * (images.squash(shrunk, self.size, nearest=True) > 0), None

    def draw(self, label: np.ndarray) -> Image.Image:
        return Image.fromarray(label > 0)

    def reward(self, model: Network, estimates: Tensor, real: Tensor, labels: list[Label]) -> tuple[Tensor, Tensor]:
        """Binary edges have no gradient, so compare the thinned gradient magnitudes."""
        require(
            not isinstance(model, OpenCVCanny), "OpenCV's Canny has no gradient. Use --reward-model kornia:0.1,0.2."
        )
        return model(estimates)[0], model(real)[0]

    def sample_reward(
        self, model: Network, samples: Tensor, real: Tensor, labels: list[Label]
    ) -> tuple[Tensor, Tensor]:
        """A sample need not have the real image's contrast, so compare edges, as the labels' detector finds them."""
        detector = model if self.s.detector in DETECTORS else self.model(self.s.detector)
        return soft_edges(detector, samples), self.tensor(labels)

    def compare(self, targets: list[np.ndarray], found: list[np.ndarray]) -> list[tuple[int, int]]:
        count = np.count_nonzero
        return [(2 * int(count(a & b)), int(count(a) + count(b))) for a, b in zip(targets, found, strict=True)]

    def score(self, statistics: list[list[Statistics]], weights: np.ndarray) -> dict[str, np.ndarray]:
        """Pixel-exact F1, pooled over a prompt's samples. Two empty maps agree perfectly."""
        totals = (np.array(samples).sum(0) for samples in statistics)
        return {"score": weighted_mean([100 * both / edges if edges else 100 for both, edges in totals], weights)}


class SoftEdges(Lines):
    """Edges of varying strength, scored by MS-SSIM."""

    metric = "MS-SSIM"
    perfect = 1
    network: Network

    def load(self, name: str) -> Network:
        require(self.size >= 176 and self.size % 4 == 0, "MS-SSIM has five scales: use --resolution 176 or more.")
        model = self.network()
        try:
            model.load_state_dict(hub.read_weights(name))
        except RuntimeError:
            raise UserError(f"'{name}' is not a {type(model).__name__} model. Check --detector and --judge.") from None
        return model.to(self.device).eval().requires_grad_(False)

    def find(self, pictures: Tensor, model: Network) -> list[np.ndarray]:
        return images.truncate(model(pictures)[:, 0])

    def reward(self, model: Network, estimates: Tensor, real: Tensor, labels: list[Label]) -> tuple[Tensor, Tensor]:
        return model(estimates), self.tensor(labels)

    def compare(self, targets: list[np.ndarray], found: list[np.ndarray]) -> list[float]:
        from torchmetrics.functional.image import multiscale_structural_similarity_index_measure as ms_ssim

        a, b = (self.tensor(maps).double() for maps in (found, targets))  # Variances cancel badly in float32.
        return ms_ssim(a, b, data_range=1.0, reduction="none").reshape(-1).tolist()


class Hed(SoftEdges):
    """Soft edges from the HED network."""

    columns = HED_COLUMNS
    network = edge_nets.Hed


class Lineart(SoftEdges):
    """Line drawings from the line-art network."""

    columns = LINEART_COLUMNS
    network = edge_nets.Lineart

    def caveats(self) -> list[str]:
        return ["The released code inverts line maps in uint8, which wraps around and lowers its SSIM."]


class Depth(Map):
    """Relative depth, scored by RMSE."""

    metric = "RMSE"
    perfect = 0
    higher_is_better = False
    columns = DEPTH_COLUMNS
    redetect_winners = True

    def load(self, name: str) -> Network:
        import transformers

        return hub.pretrained(transformers.DPTForDepthEstimation, name).to(self.device)

    def depth(self, pictures: Tensor, model: Network) -> Tensor:
        """(B, 1, h, w) at the model's own size."""
        resized = F.interpolate(pictures, model.config.image_size, mode="bilinear", antialias=True)
        return model(2 * resized - 1).predicted_depth[:, None]

    def find(self, pictures: Tensor, model: Network) -> list[np.ndarray]:
        levels = (255 * stretch(self.depth(pictures, model))).floor()
        return list(F.interpolate(levels, self.size, mode="bilinear")[:, 0].round().byte().cpu().numpy())

    def check(self, image: Image.Image) -> None:
        if image.mode == "F" or (image.mode.startswith("I") and np.asarray(image).max() < 1 << 15):
            raise BadLabel(
                "its depth looks like distances, as from a sensor, and not like a picture that is white where near. "
                "Save 1 / distance stretched to 0-255, or give --condition-column none to detect depth"
            )

    def parse(self, cell: Cell, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """The condition is the map as stored; the judge's target is stretched, as its own output is."""
        stored = self.grey(self.picture(cell, shape))
        stretched = images.truncate(stretch(torch.tensor(np.asarray(stored))[None].float()))[0]
        return images.squash(stored, self.size), images.squash(Image.fromarray(stretched), self.size, nearest=True)

    def reward(self, model: Network, estimates: Tensor, real: Tensor, labels: list[Label]) -> tuple[Tensor, Tensor]:
        found, wanted = F.interpolate(self.depth(estimates, model), self.size, mode="bilinear"), self.tensor(labels)
        found, wanted = (x / x.amax((1, 2, 3), keepdim=True).clamp_min(1e-12) for x in (found, wanted))
        return found, wanted

    def compare(self, targets: list[np.ndarray], found: list[np.ndarray]) -> list[float]:
        return [float(np.sqrt(np.square(a.astype(np.float32) - b).mean())) for a, b in zip(targets, found, strict=True)]


def stretch(maps: Tensor) -> Tensor:
    """Each map's minimum to 0 and its maximum to 1."""
    maps = maps - maps.amin((-2, -1), keepdim=True)
    return maps / maps.amax((-2, -1), keepdim=True).clamp_min(1e-12)
