"""Folders of generated images: ours, which are kept and reused, and other methods'."""

import hashlib
from collections.abc import Callable
from concurrent.futures import Executor, Future
from pathlib import Path

import numpy as np
from PIL import Image

from cpo import images
from cpo.data.examples import Example
from cpo.errors import BadRow, UserError, require
from cpo.runtime.writing import write
from cpo.tasks import Task


def stem(example: Example, sample: int) -> str:
    return f"{example.index:06}_{sample}"


def exported_stem(example: Example, sample: int) -> str:
    """Also names the prompt and the condition, so that an image is never scored against another row's."""
    inputs = hashlib.sha256(ascii(example.prompt).encode() + example.c.tobytes()).hexdigest()[:8]
    return f"{stem(example, sample)}_{inputs}"


def read(path: Path) -> Image.Image:
    try:
        return images.rgb(images.decode(path))
    except BadRow as error:
        raise UserError(f"{path}: {error}. Generate it again; ours are remade once deleted.") from None


class Kept:
    """Generates only the batches that are not on disk. Files are written while the next batch is sampled."""

    is_unchecked = False

    def __init__(
        self, folder: Path, generate: Callable[[list[Example], int], list[np.ndarray]], pool: Executor
    ) -> None:
        self.folder, self.generate, self.pool = folder, generate, pool
        self.writing: list[Future[None]] = []

    def __call__(self, examples: list[Example], sample: int) -> list[np.ndarray]:
        paths = [self.folder / f"{stem(example, sample)}.png" for example in examples]
        pictures = {path: np.array(read(path)) for path in paths if path.exists()}
        if len(pictures) < len(paths):  # The whole batch again, so that rounding is as in an unbroken run.
            fresh = dict(zip(paths, self.generate(examples, sample), strict=True))
            self.flush()
            self.writing = [self.pool.submit(self.save, path, fresh[path]) for path in paths if path not in pictures]
            pictures = fresh | pictures
        return [pictures[path] for path in paths]

    @staticmethod
    def save(path: Path, picture: np.ndarray) -> None:
        write(path, images.png(Image.fromarray(picture)))

    def flush(self) -> None:
        """Wait for the writes, and raise what went wrong in them."""
        for future in self.writing:
            future.result()


class Supplied:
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
        name = stem(example, sample) if self.is_unchecked else exported_stem(example, sample)
        require(
            name in self.paths,
            f"{self.folder} lacks {name}, the image for row {example.id}. Use the --data, --limit and --samples of "
            "the export. If the data has changed since then, export it and generate again.",
        )
        picture = read(self.paths[name])
        real = self.task.framed(example.original)
        shapes = (1.0, real.width / real.height)
        require(
            any(abs(picture.width / picture.height / shape - 1) < 0.02 for shape in shapes),
            f"{self.paths[name]} is {picture.width} x {picture.height}, so it does not cover its square condition. "
            "Generate square images, and do not crop them.",
        )
        return images.squash(picture, self.task.size).copy()

    def flush(self) -> None:
        pass


Pictures = Kept | Supplied  # Called with examples and a sample's number.
