"""Sheets of pictures, and figures as files. Captions and paths are always drawn as plain text."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from cpo.runtime.writing import write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Picture = np.ndarray | Image.Image
DPI = 110


def figure(rows: int, columns: int, size: tuple[float, float], **sharing: Any) -> tuple["Figure", np.ndarray]:
    from matplotlib.figure import Figure

    canvas = Figure(size, layout="constrained")
    return canvas, canvas.subplots(rows, columns, squeeze=False, **sharing)


def encoded(canvas: "Figure", kind: str, dpi: int) -> bytes:
    import matplotlib

    buffer = io.BytesIO()
    with warnings.catch_warnings(), matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse Type 3 fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A caption in a script that the font lacks.
        canvas.savefig(buffer, format=kind, dpi=dpi, bbox_inches="tight")
    return buffer.getvalue()


def as_png(canvas: "Figure") -> bytes:
    return encoded(canvas, "png", DPI)


def save(canvas: "Figure", path: Path, dpi: int = DPI) -> None:
    """As PNG or PDF, by the path's suffix."""
    write(path, encoded(canvas, path.suffix.removeprefix("."), dpi))


def wrap(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=4, placeholder="…")


def wrap_title(title: str, width: int) -> str:
    """Keeps the title's own line breaks, and breaks paths at a /."""
    return "\n".join(wrap(line.replace("/", "/ "), width).replace("/ ", "/") for line in title.splitlines())


def sheet(rows: Sequence[Sequence[Picture]]) -> np.ndarray:
    """Pictures in rows, as one picture."""
    pictures = [[Image.fromarray(np.asarray(cell)).convert("RGB") for cell in row] for row in rows]
    side = 256 if pictures[0][-1].width > 128 else 128
    cells = np.full((len(rows), side + 4, len(rows[0]), side + 4, 3), 255, np.uint8)
    for i, row in enumerate(pictures):
        for j, picture in enumerate(row):
            method = Image.Resampling.NEAREST if picture.width < side else Image.Resampling.BICUBIC
            cells[i, 2:-2, j, 2:-2] = np.asarray(picture.resize((side, side), method))
    return cells.reshape(len(rows) * (side + 4), -1, 3)


def grid(rows: Sequence[Sequence[Picture]], titles: Sequence[str], captions: Sequence[str] = ()) -> "Figure":
    """Pictures in rows, a title above each column and a caption beside each row."""
    pixels = sheet(rows)
    height, width = pixels.shape[0] / DPI, pixels.shape[1] / DPI
    canvas, ((axes,),) = figure(1, 1, (width + (1.8 if captions else 0), height + 0.5))
    axes.imshow(pixels, extent=(-0.5, len(titles) - 0.5, len(rows) - 0.5, -0.5))
    style = {"fontsize": 8, "parse_math": False}
    letters = pixels.shape[0] // len(rows) // 7
    axes.set_xticks(range(len(titles)), [wrap_title(title, letters) for title in titles], **style)
    axes.set_yticks(range(len(captions)), [wrap(caption, 24) for caption in captions], **style)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.set_frame_on(False)
    return canvas
