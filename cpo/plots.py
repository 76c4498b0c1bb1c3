"""Figures for curate.py and evaluate.py. Captions and paths are always drawn as plain text."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from cpo import report
from cpo.runtime.writing import write
from cpo.settings import Json

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Picture = np.ndarray | Image.Image
DPI = 110
MARKERS = "osD^vP*Xph"


def figure(rows: int, columns: int, size: tuple[float, float]) -> tuple["Figure", np.ndarray]:
    from matplotlib.figure import Figure

    canvas = Figure(size, layout="constrained")
    return canvas, canvas.subplots(rows, columns, squeeze=False)


def as_png(canvas: "Figure") -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A caption in a script that the font lacks.
        canvas.savefig(buffer, format="png", dpi=DPI, bbox_inches="tight")
    return buffer.getvalue()


def save(canvas: "Figure", path: Path) -> None:
    write(path, as_png(canvas))


def wrap(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=4, placeholder="…")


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
    letters = pixels.shape[0] // len(rows) // 6
    titles = [wrap(title.replace("/", "/ "), letters).replace("/ ", "/") for title in titles]  # Paths break at a /.
    axes.set_xticks(range(len(titles)), titles, **style)
    axes.set_yticks(range(len(captions)), [wrap(caption, 24) for caption in captions], **style)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.set_frame_on(False)
    return canvas


def draw_models(axes: "Axes", models: dict[str, list[Json]], x: str, y: str) -> None:
    """A colour and a marker for each model. A line joins only one model's CFG scales."""
    for i, rows in enumerate(models.values()):
        points = [(row[x], row[y]) for row in rows if row[y] is not None]
        axes.plot(*np.reshape(points, (-1, 2)).T, marker=MARKERS[(i + i // 10) % 10], color=f"C{i}", alpha=0.85)


def save_panels(models: dict[str, list[Json]], x: str, ys: list[str], names: dict[str, str], path: Path) -> None:
    """One panel for each of `ys` against `x`, with the legend beside them."""
    canvas, (panels,) = figure(1, len(ys), (3.6 * len(ys) + 2.6, max(3.4, 0.3 * len(models))))
    for axes, y in zip(panels, ys, strict=True):
        draw_models(axes, models, x, y)
        axes.set(xlabel=names[x], ylabel=names.get(y, y))
    labels = [wrap(report.label(name, None), 36) for name in models]
    for text in canvas.legend(panels[0].lines, labels, loc="outside right upper", fontsize=8).get_texts():
        text.set_parse_math(False)
    save(canvas, path)


def save_curves(results: Json, out: Path) -> None:
    """cfg.png (the paper's Fig. 7) with several CFG scales; tradeoff.png (Fig. 6) with several models."""
    rows, scores = results["rows"], list(results["oracles"])
    models: dict[str, list[Json]] = {row["label"]: [] for row in rows}
    for row in sorted(rows, key=lambda row: row["cfg"] or 0):
        models[row["label"]].append(row)
    names = {"score": results["protocol"]["metric"], "fid": "FID", "clip": "CLIP score", "cfg": "CFG scale"}
    quality = [key for key in ("fid", "clip") if rows[0][key] is not None]
    for stale in ("cfg.png", "tradeoff.png"):
        (out / stale).unlink(missing_ok=True)
    if guided := {name: own for name, own in models.items() if len(own) > 1}:
        save_panels(guided, "cfg", scores + quality, names, out / "cfg.png")
    if len(models) > 1 and "fid" in quality:
        save_panels(models, "fid", scores, names, out / "tradeoff.png")
