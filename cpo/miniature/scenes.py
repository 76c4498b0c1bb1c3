"""Drawn 64 px scenes: a figure with COCO's 17 keypoints in front of labelled objects.

A scene is a layout (all that a condition can describe) painted with a look (colours and
texture). The two are drawn independently, so the look is pure nuisance.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from cpo.columns import Row

SIZE = 64
ZOOM = 4  # Shapes are drawn this many times larger, then reduced, for smooth edges.
SPLITS = {"train": 200_000, "validation": 256, "tuning": 512, "test": 512}  # With their default sizes.

OBJECTS = ("house", "mountain", "tree")
PARTS = ("sky", "ground", "shirt", "trousers", "skin", "eyes", *OBJECTS)
PERSON = 13
ADE20K_IDS = np.array([3, 14, PERSON, PERSON, PERSON, PERSON, 2, 17, 5], np.uint8)  # One for each part.

SKIES = {"blue": (160, 200, 245), "pink": (245, 190, 210), "white": (235, 238, 240), "golden": (245, 225, 150)}
GROUNDS = {"green": (130, 190, 120), "sandy": (215, 190, 140), "grey": (165, 165, 175), "teal": (110, 190, 190)}
CLOTHES = {
    "red": (205, 30, 35),
    "blue": (30, 60, 200),
    "green": (15, 115, 45),
    "purple": (125, 30, 160),
    "black": (35, 35, 40),
    "brown": (115, 65, 25),
}
NAMED_COLOURS = (SKIES, GROUNDS, CLOTHES, CLOTHES)  # Those of the first four parts, for captions.


@dataclass
class Layout:
    """Where things are in a scene: all that a condition shows."""

    joints: np.ndarray  # (17, 2) in COCO's order; empty for a scene without a figure.
    horizon: float
    objects: list[tuple[str, float, float, float]]  # Name, centre x, centre y, radius.

    def displaced(self, pixels: float, rng: np.random.Generator) -> "Layout":
        """The figure, and each object, moved this far in a random direction."""
        angles = rng.uniform(0, 2 * np.pi, 1 + len(self.objects))
        figure, *shifts = pixels * np.stack([np.cos(angles), np.sin(angles)], 1)
        objects = [(name, x + dx, y + dy, r) for (name, x, y, r), (dx, dy) in zip(self.objects, shifts, strict=True)]
        return Layout(self.joints + figure, self.horizon, objects)


@dataclass
class Look:
    """How a scene appears: all that a condition leaves open."""

    colours: np.ndarray  # (len(PARTS), 3)
    texture: np.ndarray  # (6, 6), a coarse field of brightness.

    def jittered(self, strength: float, rng: np.random.Generator) -> "Look":
        """With nuisance added: at strength 1, a deviation of 20 levels in each colour and 10 in the texture."""
        colours, texture = rng.normal(0, 20, self.colours.shape), rng.normal(0, 10, self.texture.shape)
        return Look(self.colours + strength * colours, self.texture + strength * texture)


def random_joints(rng: np.random.Generator) -> np.ndarray:
    """A figure that faces the viewer, so its left side is on the picture's right."""

    def step(degrees: float, length: float) -> np.ndarray:  # 0 points down, 90 right.
        return length * np.array([np.sin(np.radians(degrees)), np.cos(np.radians(degrees))])

    joints = np.zeros((17, 2))
    lean = rng.uniform(-18, 18)
    neck = step(lean, -15)
    head = neck + step(lean + rng.uniform(-20, 20), -7)
    joints[0] = head + step(lean, 1)
    for offset, side in enumerate((1, -1)):
        across = lean + 90 * side
        arm, leg = side * rng.uniform(15, 140), side * rng.uniform(0, 55)
        eye, ear, shoulder, elbow, wrist, hip, knee, ankle = range(1 + offset, 17, 2)
        joints[eye] = head + step(across, 2) + step(lean, -1)
        joints[ear] = head + step(across, 4.5)
        joints[shoulder] = neck + step(across, 5)
        joints[elbow] = joints[shoulder] + step(lean + arm, 10)
        joints[wrist] = joints[elbow] + step(lean + arm + side * rng.uniform(-45, 80), 10)
        joints[hip] = step(across, 3.5)
        joints[knee] = joints[hip] + step(leg, 12)
        joints[ankle] = joints[knee] + step(leg + side * rng.uniform(-35, 25), 12)
    joints *= rng.uniform(0.85, 1.0)
    left_top, right_bottom = 4 - joints.min(0), SIZE - 3 - joints.max(0)
    return joints + left_top + rng.random(2) * (right_bottom - left_top)


def random_layout(rng: np.random.Generator) -> Layout:
    objects = [
        (name, rng.uniform(4, 60), rng.uniform(14, 48), rng.uniform(7, 13)) for name in OBJECTS if rng.random() < 0.6
    ]
    return Layout(random_joints(rng), rng.uniform(26, 48), objects)


def random_look(rng: np.random.Generator) -> Look:
    named = [list(table.values())[rng.integers(len(table))] for table in NAMED_COLOURS]
    skin = np.array([235, 140, 70]) * rng.uniform(0.8, 1.0)
    colours = np.array([*named, skin, (30, 20, 20), *rng.uniform(85, 215, (len(OBJECTS), 3))])
    return Look(colours + rng.normal(0, 8, colours.shape), rng.normal(0, 8, (6, 6)))


def caption(layout: Layout, look: Look) -> str:
    sky, ground, shirt, trousers = (
        list(table)[np.square(np.array(list(table.values())) - colour).sum(1).argmin()]
        for table, colour in zip(NAMED_COLOURS, look.colours, strict=False)
    )
    words = f"{shirt} shirt, {trousers} trousers, {sky} sky, {ground} ground"
    return " ".join([words, *(name for name, *_ in layout.objects)])


def draw_parts(layout: Layout) -> Image.Image:
    """An enlarged map whose pixels index PARTS."""
    canvas = Image.new("P", (SIZE * ZOOM, SIZE * ZOOM))
    pen = ImageDraw.Draw(canvas)

    def polygon(part: str, points: ArrayLike) -> None:
        pen.polygon((np.array(points) * ZOOM).ravel().tolist(), PARTS.index(part))

    def disc(part: str, centre: ArrayLike, radius: float) -> None:
        pen.circle((np.array(centre) * ZOOM).tolist(), radius * ZOOM, PARTS.index(part))

    def limb(part: str, points: np.ndarray, width: float) -> None:
        pen.line((points * ZOOM).ravel().tolist(), PARTS.index(part), round(width * ZOOM))
        for point in points:
            disc(part, point, width / 2)

    polygon("ground", [(0, layout.horizon), (SIZE, layout.horizon), (SIZE, SIZE), (0, SIZE)])
    for name, x, y, r in layout.objects:
        if name == "house":
            polygon(name, [(x - r, y - 0.8 * r), (x + r, y - 0.8 * r), (x + r, y + 0.8 * r), (x - r, y + 0.8 * r)])
        elif name == "mountain":
            polygon(name, [(x, y - 1.1 * r), (x + 1.3 * r, y + r), (x - 1.3 * r, y + r)])
        else:
            disc(name, (x, y), r)
    if len(joints := layout.joints):
        limb("trousers", joints[[15, 13, 11, 12, 14, 16]], 4.5)
        polygon("shirt", joints[[5, 6, 12, 11]])
        limb("shirt", joints[[9, 7, 5, 6, 8, 10]], 4)
        disc("skin", joints[9], 2.4)
        disc("skin", joints[10], 2.4)
        disc("skin", joints[3:5].mean(0), 5)
        disc("eyes", joints[1], 0.9)
        disc("eyes", joints[2], 0.9)
    return canvas


def paint(layout: Layout, look: Look) -> tuple[Image.Image, np.ndarray]:
    """The picture and its map of ADE20K ids."""
    parts = draw_parts(layout)
    labels = ADE20K_IDS[np.asarray(parts)[ZOOM // 2 :: ZOOM, ZOOM // 2 :: ZOOM]]
    parts.putpalette(look.colours.clip(0, 255).round().astype(np.uint8).tobytes())
    texture = Image.fromarray(look.texture.astype(np.float32)).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
    pixels = np.asarray(parts.convert("RGB").reduce(ZOOM)) + np.asarray(texture)[..., None]
    return Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8)), labels


def row(layout: Layout, look: Look) -> Row:
    """With the column names of the paper's source data. The figure has a COCO record, whose area is its mask's."""
    image, labels = paint(layout, look)
    keypoints = np.pad(layout.joints, ((0, 0), (0, 1)), constant_values=1)
    box = [*layout.joints.min(0), *np.ptp(layout.joints, axis=0)]
    person = {"keypoints": keypoints, "area": np.count_nonzero(labels == PERSON), "bbox": box}
    pose = {"people": [person], "size": image.size}
    return {
        "image": image,
        "prompt": caption(layout, look),
        "pose": pose,
        "keypoints": keypoints[None],
        "seg_map": labels,
    }


def scene(split: str, index: int) -> Row:
    rng = np.random.default_rng([list(SPLITS).index(split), index])
    return row(random_layout(rng), random_look(rng))
