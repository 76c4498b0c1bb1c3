"""Folders of generated images: ours, which are kept and reused, and other methods'."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from pathlib import Path

import numpy as np
from PIL import Image

from cpo import images, runs
from cpo.data.examples import Example
from cpo.errors import BadRow, UserError, require


def stem(example: Example, sample: int) -> str:
    return f"{example.index:06}_{sample}"


def read(path: Path) -> Image.Image:
    try:
        return images.rgb(images.decode(path))
    except BadRow as error:
        raise UserError(f"{path}: {error}. Generate it again; ours are remade once deleted.") from None


class Kept:
    """Generates only the batches that are not on disk. Files are written while the next batch is sampled."""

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
            self.writing = [self.pool.submit(self.write, path, fresh[path]) for path in paths if path not in pictures]
            pictures = fresh | pictures
        return [pictures[path] for path in paths]

    @staticmethod
    def write(path: Path, picture: np.ndarray) -> None:
        runs.write(path, images.png(Image.fromarray(picture)))

    def flush(self) -> None:
        """Wait for the writes, and raise what went wrong in them."""
        for future in self.writing:
            future.result()


class Supplied:
    """Another method's images, at any size and in any format."""

    def __init__(self, folder: Path, size: int) -> None:
        require(folder.is_dir(), f"--generated {folder} is not a folder.")
        paths = [path for path in folder.iterdir() if path.suffix.lower() in images.SUFFIXES]
        self.folder, self.size, self.paths = folder, size, {path.stem: path for path in paths}
        require(len(self.paths) == len(paths), f"Two images in {folder} differ only in their extension. Keep one.")

    def __call__(self, examples: list[Example], sample: int) -> list[np.ndarray]:
        stems = [stem(example, sample) for example in examples]
        missing = [name for name in stems if name not in self.paths]
        require(not missing, f"{self.folder} lacks {missing[:3]}. Use the --data, --limit and --samples of the export.")
        return [images.squash(read(self.paths[name]), self.size).copy() for name in stems]

    def flush(self) -> None:
        pass
