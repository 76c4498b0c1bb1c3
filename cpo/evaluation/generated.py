"""Folders of generated images: ours, which are filed under all that they depend on, and other methods'.

A file's name stands for what differs between examples: the noise, the prompt and the condition. Our folders' names
stand for the rest: the models, the sampler's settings and the plug-ins. So a stored image is never out of date.
"""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import Executor, Future
from dataclasses import fields
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from cpo import images
from cpo.backbones import Backbone
from cpo.data.examples import Example
from cpo.errors import BadRow, UserError, require
from cpo.models import Model
from cpo.runtime.hub import Network
from cpo.runtime.writing import write
from cpo.settings import Json, ModelOptions
from cpo.tasks import Task


def key_of(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()[:16]


def config_of(part: Network) -> Json:
    """What defines a network, scheduler or tokenizer, apart from its weights and where it was loaded from."""
    if hasattr(part, "get_vocab"):
        return {"vocabulary": part.get_vocab(), "special": part.special_tokens_map, "length": part.model_max_length}
    config = getattr(part, "config", {})
    entries = config if isinstance(config, Mapping) else config.to_dict()
    return {name: value for name, value in entries.items() if not name.startswith("_") and "version" not in name}


def base_key(backbone: Backbone, weights_sha256: Json, plugins: list[str]) -> str:
    """Stands for the base model, and for the plug-ins, which may change how it runs."""
    configs = {name: config for name, part in vars(backbone).items() if (config := config_of(part))}
    return key_of([weights_sha256, configs, backbone.dtype, [Path(file).read_bytes() for file in plugins]])


def controlnet_key(net: Network) -> str:
    """Stands for a ControlNet as it was loaded, with its adapter if it has one."""
    digest = hashlib.sha256()
    for tensor in net.state_dict().values():
        digest.update(tensor.flatten().cpu().view(torch.uint8).numpy().data)
    return key_of([digest.hexdigest(), config_of(net)])


def folder_name(base: str, controlnet: str, s: ModelOptions, cfg: float) -> str:
    """From the two keys above, and every flag that a backbone takes."""
    flags = {field.name: getattr(s, field.name) for field in fields(ModelOptions)}
    for name in ("base_model", "adapter", "precision"):  # The two keys hold what these stand for.
        del flags[name]
    del flags["given"], flags["compile"]  # Compiling changes images only by rounding.
    return f"cfg{cfg:g}-scale{s.control_scale:g}-{s.control_side}-{key_of([base, controlnet, flags, float(cfg)])}"


def noise_stem(example: Example, sample: int) -> str:
    """The two numbers that choose an image's noise, together with the seed."""
    return f"{example.index:06}_{sample}"


def stem(example: Example, sample: int) -> str:
    """Also names the prompt and the condition, so that an image is never scored against another row's."""
    inputs = hashlib.sha256(ascii(example.prompt).encode() + example.c.tobytes()).hexdigest()[:8]
    return f"{noise_stem(example, sample)}_{inputs}"


def read(path: Path) -> Image.Image:
    try:
        return images.rgb(images.decode(path))
    except BadRow as error:
        raise UserError(f"{path}: {error}. Generate it again; ours are remade once deleted.") from None


class OwnImages:
    """One model's images at one setting: read from `folder` if they are there, else generated and saved."""

    is_unchecked = False

    def __init__(self, folder: Path, model: Model, cfg: float, writers: Executor) -> None:
        self.folder, self.model, self.cfg, self.writers = folder, model, cfg, writers
        self.writing: dict[Path, Future[None]] = {}  # Files are written while the next batch is sampled.

    def __call__(self, examples: list[Example], sample: int) -> list[np.ndarray]:
        paths = [self.folder / f"{stem(example, sample)}.png" for example in examples]
        if self.writing.keys() & paths:
            self.flush()
        pictures = {path: np.array(read(path)) for path in paths if path.exists()}
        missing = [path for path in paths if path not in pictures]
        if missing:  # The whole batch again, so that rounding is as in an unbroken run.
            fresh = dict(zip(paths, self.model.generate(examples, sample, self.cfg), strict=True))
            self.flush()
            self.writing = {path: self.writers.submit(self.save, path, fresh[path]) for path in missing}
            pictures = fresh | pictures
        return [pictures[path] for path in paths]

    @staticmethod
    def save(path: Path, picture: np.ndarray) -> None:
        write(path, images.png(Image.fromarray(picture)))

    def flush(self) -> None:
        """Wait for the writes, and raise what went wrong in them."""
        for future in self.writing.values():
            future.result()


class SuppliedImages:
    """Another method's images, at any size and in any format."""

    def __init__(self, folder: Path, task: Task) -> None:
        require(folder.is_dir(), f"--generated {folder} is not a folder.")
        paths = [path for path in folder.iterdir() if path.suffix.lower() in images.SUFFIXES]
        self.folder, self.task, self.paths = folder, task, {path.stem: path for path in paths}
        require(len(self.paths) == len(paths), f"Two images in {folder} differ only in their extension. Keep one.")
        # An export of format 1 named its outputs by row number alone.
        self.is_unchecked = bool(paths) and all(name.count("_") == 1 for name in self.paths)

    def __call__(self, examples: list[Example], sample: int) -> list[np.ndarray]:
        return [self.picture(example, sample) for example in examples]

    def picture(self, example: Example, sample: int) -> np.ndarray:
        name = noise_stem(example, sample) if self.is_unchecked else stem(example, sample)
        require(
            name in self.paths,
            f"{self.folder} lacks {name}, the image for row {example.id}. Use the --data, --limit and --samples of "
            "the export. If the data has changed since then, export it and generate again.",
        )
        picture = read(self.paths[name])
        width, height = example.size
        shapes = [1.0] if self.task.s.crop else [1.0, width / height]
        require(
            any(abs(picture.width / picture.height / shape - 1) < 0.02 for shape in shapes),
            f"{self.paths[name]} is {picture.width} x {picture.height}, so it does not cover its square condition. "
            "Generate square images, and do not crop them.",
        )
        return images.squash(picture, self.task.size).copy()

    def flush(self) -> None:
        """Nothing is written."""


Pictures = OwnImages | SuppliedImages  # Called with examples and a sample's number.
