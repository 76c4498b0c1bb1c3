"""Semantic segmentation. A label is a uint8 map of classes counted from 1; 0 is unlabelled."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cpo import images
from cpo.columns import LABEL_COLUMNS, Cell, Row, find_column
from cpo.errors import BadLabel, require
from cpo.runtime import hub
from cpo.runtime.hub import Network
from cpo.settings import Json
from cpo.tasks.base import Label, Statistics, Task

# The colours of mmsegmentation (ADE20K) and panopticapi (COCO), with black first.
PALETTES = json.loads(Path(__file__).with_name("palettes.json").read_text())
# For ADE20K and COCO panoptic, each class's names with commas between them, from class 1 on.
CLASSES = json.loads(Path(__file__).with_name("classes.json").read_text())
UNLABELLED = "background, unlabelled, unlabeled, void, other"

# For each way of numbering classes in a file: the value for "unlabelled", then those of classes 1, 2, ...
THINGS = [i for i in range(1, 91) if i not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
PANOPTIC_STUFF = [92, 93, 95, 100, 107, 109, 112, 118, 119, 122, 125, 128, 130, 133, 138, 141, 144, 145, 147, 148]
PANOPTIC_STUFF += [149, 151, 154, 155, 156, 159, 161, 166, 168, 171, 175, 176, 177, 178, 180, 181, *range(184, 201)]
NUMBERINGS = {
    "ade20k": list(range(151)),
    "panoptic": [0, *THINGS, *PANOPTIC_STUFF],
    "stuff171": [255, *range(171)],
    "stuff182": [255, *(i - 1 for i in THINGS), *range(91, 182)],
}


def pack(colours: np.ndarray) -> np.ndarray:
    return np.asarray(colours.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32))


def spelling(name: str) -> tuple[str, ...]:
    """A class name's words. COCO's sky-other-merged is plain sky."""
    return tuple(word for word in re.findall(r"[^\W_]+", name.lower()) if word not in ("other", "merged", "stuff"))


@cache
def class_named(name: str, numbering: str) -> int:
    """A name may go on with synonyms. The longest known start counts, so that `pool;table` is no swimming pool."""
    known = {
        spelling(synonym): number
        for number, synonyms in enumerate([UNLABELLED, *CLASSES[numbering]])
        for synonym in synonyms.split(",")
    }
    pieces = re.split("[,;]", name)
    for end in range(len(pieces), 0, -1):
        if (start := spelling(" ".join(pieces[:end]))) in known:
            return known[start]
    raise BadLabel(
        f"'{name}' is not one of {numbering}'s classes, which cpo/tasks/classes.json lists. Under \"categories\", "
        "rename it to one of those, or to background"
    )


def class_names(cell: Cell) -> list[str] | None:
    """What the values 1, 2, ... of a label map stand for, if its file says."""
    return cell.get("classes") if isinstance(cell, dict) else None


class Segmentation(Task):
    """What ADE20K and COCO-Stuff share. They differ in their palettes and in how files number the classes."""

    metric = "mIoU"
    perfect = 100
    reads: tuple[str, ...] = ("snap_colours",)
    discrete = True
    palette: np.ndarray
    numbering: str

    def load(self, name: str) -> Network:
        import transformers

        config = transformers.AutoConfig.from_pretrained(hub.model_folder(name))
        per_pixel = type(config) in transformers.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING
        by_masks = type(config) in transformers.MODEL_FOR_UNIVERSAL_SEGMENTATION_MAPPING
        require(per_pixel or by_masks, f"'{name}' is a {config.model_type} model. Give a segmentation model.")
        require(
            self.fits(name, config.num_labels),
            f"'{name}' has {config.num_labels} classes, which are not those of the labels. Choose another model.",
        )
        kind = "AutoModelForSemanticSegmentation" if per_pixel else "AutoModelForUniversalSegmentation"
        return hub.pretrained(getattr(transformers, kind), name).to(self.device)

    def fits(self, name: str, classes: int) -> bool:
        return classes < len(self.palette)

    def scores(self, pictures: Tensor, model: Network) -> tuple[Tensor, bool]:
        """(B, classes, h, w) at the model's own size, and whether they are probabilities rather than logits."""
        output = model(images.standardise(pictures))
        if "masks_queries_logits" not in output:
            return output.logits, False
        classes, masks = output.class_queries_logits.softmax(-1)[..., :-1], output.masks_queries_logits.sigmoid()
        return torch.einsum("bqc,bqhw->bchw", classes, masks), True

    def find(self, pictures: Tensor, model: Network) -> list[np.ndarray]:
        # A few at a time: 150 channels at 512 px are 157 MB an image.
        scores = (self.scores(chunk, model)[0] for chunk in pictures.split(max(1, 2**20 // self.size**2)))
        classes = [F.interpolate(chunk, self.size, mode="bilinear").max(1).indices.byte() + 1 for chunk in scores]
        return list(torch.cat(classes).cpu().numpy())

    def reward(self, model: Network, estimates: Tensor, real: Tensor, labels: list[Label]) -> tuple[Tensor, Tensor]:
        scores, are_probabilities = self.scores(estimates, model)
        logits = scores.clamp_min(1e-12).log() if are_probabilities else scores
        target = torch.from_numpy(np.stack(labels)).to(logits.device)[:, None].float()
        return logits, F.interpolate(target, logits.shape[-2:], mode="nearest-exact")[:, 0].long() - 1

    def from_colours(self, image: Image.Image) -> np.ndarray | None:
        """Classes from the palette's colours. None if the file holds numbers instead."""
        if image.mode not in ("P", "RGB", "RGBA"):
            return None
        pixels = np.asarray(images.rgb(image, "black"))
        if image.mode == "P" and np.array_equal(self.palette.take(np.asarray(image), 0, mode="clip"), pixels):
            return np.asarray(image)
        _, first, where = np.unique(pack(pixels), return_index=True, return_inverse=True)
        colours = pixels.reshape(-1, 3)[first].astype(int)
        distances = np.abs(colours[:, None] - self.palette).sum(2)
        unknown = colours[distances.min(1) > 0]
        if len(unknown) and not np.ptp(colours, axis=1).any():
            return None  # Grey levels.
        if len(unknown) and not self.s.snap_colours:
            if image.mode == "P":
                return None  # Indices into a palette of the user's own.
            raise BadLabel(
                f"colour {tuple(unknown[0].tolist())} is not in the task's palette. Save label maps as PNG without "
                "smoothing, or give --snap-colours to take the nearest class"
            )
        return np.asarray(distances.argmin(1).astype(np.uint8)[where.reshape(pixels.shape[:2])])

    def from_numbers(self, image: Image.Image, numbering: str) -> np.ndarray:
        if image.mode != "L" and not image.mode.startswith("I"):
            pixels = np.asarray(image.convert("RGB"))
            is_grey = not np.ptp(pixels, axis=2).any()
            image = Image.fromarray(pixels[..., 0]) if is_grey or image.mode != "P" else image
        values, table = np.asarray(image).astype(int), np.full(257, -1)
        table[NUMBERINGS[numbering]] = np.arange(len(NUMBERINGS[numbering]))
        classes = table[values.clip(-1, 256)]
        if (classes < 0).any():
            fitting = [name for name, ids in NUMBERINGS.items() if name != "ade20k" and np.isin(values, ids).all()]
            remedy = "docs/data.md lists the numberings"
            if fitting and "label_ids" in self.reads:
                remedy = f"This map would fit --label-ids {' or '.join(fitting)}; {remedy}"
            elif "label_ids" in self.reads:
                remedy += ", and --label-ids chooses among them"
            raise BadLabel(f"label id {values[classes < 0][0]} is not one of {numbering}'s. {remedy}")
        return classes.astype(np.uint8)

    def label_picture(self, cell: Cell, shape: tuple[int, int]) -> Image.Image:
        return self.picture(cell, shape).resize((self.size, self.size), Image.Resampling.NEAREST)

    def parse(self, cell: Cell, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray | None]:
        image = self.label_picture(cell, shape)
        if (names := class_names(cell)) is not None:
            table = np.array([0, *(class_named(name, self.numbering) for name in names)], np.uint8)
            return table[np.asarray(image)], None
        classes = self.from_colours(image)
        if classes is None:
            return self.from_numbers(image, self.numbering), None
        return classes, None if np.array_equal(classes, np.asarray(image)) else self.coloured_target(classes)

    def coloured_target(self, classes: np.ndarray) -> np.ndarray | None:
        return None

    def draw(self, label: np.ndarray) -> Image.Image:
        image = Image.fromarray(label)
        image.putpalette(self.palette.tobytes())
        return image

    def usable(self, label: np.ndarray, target: np.ndarray) -> bool:
        return bool(label.any() and target.any())

    def loser(self, winner: np.ndarray, found: np.ndarray) -> np.ndarray:
        """A detector labels every pixel, so black alone would give the winner away."""
        return found * (winner > 0)

    def compare(self, targets: list[np.ndarray], found: list[np.ndarray]) -> list[np.ndarray]:
        """(2, classes): intersection and union, over the labelled pixels."""
        counts = []
        for target, classes in zip(targets, found, strict=True):
            wanted, got = target[target > 0], classes[target > 0]
            both, a, b = (np.bincount(x, minlength=172) for x in (wanted[wanted == got], wanted, got))
            counts.append(np.stack([both, a + b - both]).astype(np.int32))
        return counts

    def score(self, statistics: list[list[Statistics]], weights: np.ndarray) -> dict[str, np.ndarray]:
        """Pooled over all images; a class that is neither wanted nor found is left out."""
        counts = np.array([np.sum(samples, 0) for samples in statistics], float)
        intersection, union = weights @ counts[:, 0], weights @ counts[:, 1]
        return {"score": 100 * (intersection / np.maximum(union, 1)).sum(1) / (union > 0).sum(1)}

    def misses(self, target: np.ndarray, found: np.ndarray) -> np.ndarray:
        return np.array([(0, 0, 0), (255, 255, 255), (255, 0, 0)], np.uint8)[(target > 0) * (1 + (target != found))]

    def caveats(self) -> list[str]:
        return [f"The judge, {hub.public(self.judge)}, stands in for the paper's mmsegmentation model."]


class Ade20k(Segmentation):
    """Road and skyscraper share a colour. Where labels came as colours, either is accepted."""

    columns = ("seg_map", *LABEL_COLUMNS, "control_seg")
    palette = np.array(PALETTES["ade20k"], np.uint8)
    numbering = "ade20k"
    ROAD, SKYSCRAPER, EITHER = 7, 49, 255

    def coloured_target(self, classes: np.ndarray) -> np.ndarray:
        return np.where(classes == self.ROAD, np.uint8(self.EITHER), classes)

    def settle(self, target: np.ndarray, found: np.ndarray) -> np.ndarray:
        return np.where(target == self.EITHER, np.where(found == self.SKYSCRAPER, found, self.ROAD), target)

    def compare(self, targets: list[np.ndarray], found: list[np.ndarray]) -> list[np.ndarray]:
        return super().compare(list(map(self.settle, targets, found)), found)

    def misses(self, target: np.ndarray, found: np.ndarray) -> np.ndarray:
        return super().misses(self.settle(target, found), found)


class CocoStuff(Segmentation):
    """Conditions have the 133 panoptic classes. Scores use the 171 of COCO-Stuff where the data has those."""

    columns = ("control_seg", *LABEL_COLUMNS)
    palette = np.array(PALETTES["cocostuff"], np.uint8)
    numbering = "panoptic"
    reads = ("snap_colours", "label_ids")
    # The second has the 171 classes in mmsegmentation's order, but was trained on COCO-Stuff-10K, not the 164K set.
    JUDGES = {133: "facebook/mask2former-swin-large-coco-panoptic", 171: "facebook/maskformer-resnet101-coco-stuff"}

    def find_columns(self, columns: list[str]) -> None:
        super().find_columns(columns)
        self.stuff_column = find_column(columns, ["panoptic_seg_map"])
        self.stuff_numbering = "stuff171"  # Despite that column's name.
        if not self.stuff_column and self.s.label_ids != "panoptic":
            self.stuff_column, self.stuff_numbering, self.column = self.column, self.s.label_ids, None
        self.classes = 171 if self.stuff_column else 133
        self.judge = self.JUDGES[self.classes] if self.s.judge == "auto" else self.s.judge

    def columns_read(self) -> list[str | None]:
        return [self.column, self.stuff_column]

    def fits(self, name: str, classes: int) -> bool:
        return classes == (self.classes if name == self.judge else 133)

    def read(self, row: Row, shape: tuple[int, int]) -> tuple[Label, Label]:
        label, target = super().read(row, shape)
        if self.stuff_column:
            if class_names(row.get(self.stuff_column)) is not None:
                raise BadLabel("its file names its classes, so they are read as COCO's panoptic ones. Drop --label-ids")
            target = self.from_numbers(self.label_picture(row.get(self.stuff_column), shape), self.stuff_numbering)
        return label, target

    def protocol(self) -> Json:
        return {"classes": self.classes}

    def caveats(self) -> list[str]:
        if self.classes == 133:
            return [*super().caveats(), "Scored on 133 classes; the paper uses 171."]
        if self.judge == self.JUDGES[171]:
            return [*super().caveats(), "It was trained on COCO-Stuff-10K; the paper's judge on the 164K set."]
        return super().caveats()
