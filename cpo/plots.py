"""Figures for curate.py and evaluate.py. Captions and paths are always drawn as plain text."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cpo import runs


def figure(rows: int, columns: int, size: tuple[float, float]) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    canvas = Figure(size, layout="constrained")
    return canvas, canvas.subplots(rows, columns, squeeze=False)


def save(canvas: Any, path: Path) -> None:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A caption in a script that the font lacks.
        canvas.savefig(buffer, format="png", dpi=110, bbox_inches="tight")
    runs.write(path, buffer.getvalue())


def wrap(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=4, placeholder="…")


def grid(rows: Sequence[Sequence[Any]], titles: Sequence[str], captions: Sequence[str] = ()) -> Any:
    """Pictures in rows, a title above each column and a caption beside each row."""
    pictures = [[Image.fromarray(np.asarray(cell)).convert("RGB") for cell in row] for row in rows]
    side = 256 if pictures[0][0].width > 128 else 128
    sheet = np.full((len(rows), side + 4, len(titles), side + 4, 3), 255, np.uint8)
    for i, row in enumerate(pictures):
        for j, picture in enumerate(row):
            method = Image.Resampling.NEAREST if picture.width < side else Image.Resampling.BICUBIC
            sheet[i, 2:-2, j, 2:-2] = np.asarray(picture.resize((side, side), method))
    inches = (side + 4) / 110
    canvas, ((axes,),) = figure(1, 1, (inches * len(titles) + 1.8 * bool(captions), inches * len(rows) + 0.5))
    axes.imshow(sheet.reshape(len(rows) * (side + 4), -1, 3), extent=(-0.5, len(titles) - 0.5, len(rows) - 0.5, -0.5))
    style = {"fontsize": 8, "parse_math": False}
    titles = [wrap(title.replace("/", "/ "), side // 6).replace("/ ", "/") for title in titles]  # Paths break at a /.
    axes.set_xticks(range(len(titles)), titles, **style)
    axes.set_yticks(range(len(captions)), [wrap(caption, 24) for caption in captions], **style)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.set_frame_on(False)
    return canvas


def save_curves(results: dict[str, Any], out: Path) -> None:
    """cfg.png (the paper's Fig. 7) with several CFG scales; tradeoff.png (Fig. 6) with several ControlNets."""
    rows = sorted((row for row in results["rows"] if row["cfg"] is not None), key=lambda row: row["cfg"])
    names, scales = (list(dict.fromkeys(row[key] for row in rows)) for key in ("controlnet", "cfg"))
    labels = {"score": results["protocol"]["metric"], "fid": "FID", "clip": "CLIP score"}
    if len(scales) > 1:
        canvas, (panels,) = figure(1, 3, (11, 3.4))
        for axes, (key, label) in zip(panels, labels.items(), strict=True):
            for name in names:
                axes.plot(scales, [row[key] for row in rows if row["controlnet"] == name], "o-")
            axes.set(xlabel="CFG scale", ylabel=label)
        for text in panels[0].legend(names, fontsize=7).get_texts():
            text.set_parse_math(False)
        save(canvas, out / "cfg.png")
    if len(names) > 1 and rows[0]["fid"] is not None:
        canvas, ((axes,),) = figure(1, 1, (7, 4.5))
        for scale in scales:
            points = [(row["fid"], row["score"]) for row in rows if row["cfg"] == scale]
            axes.plot(*zip(*points, strict=True), "o-", label=f"CFG {scale:g}")
            for name, point in zip(names, points, strict=True):
                axes.annotate(name, point, (4, 4), textcoords="offset points", fontsize=7, parse_math=False)
        axes.set(xlabel="FID", ylabel=labels["score"])
        axes.legend()
        save(canvas, out / "tradeoff.png")
