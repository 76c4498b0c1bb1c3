"""Evaluation's charts: control against FID (the paper's Fig. 6), and each measure against CFG (its Fig. 7)."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cpo import plots
from cpo.evaluation import names, verdict
from cpo.settings import Json
from cpo.tasks import Task

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FILES = ("tradeoff.png", "tradeoff.pdf", "cfg.png", "cfg.pdf")
PRINT_DPI = 200
# Okabe and Ito's colours, which colour-blind readers can tell apart. The first model is grey.
COLOURS = ("#555555", "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "osD^vP*Xph"
LINES = {"both": "-", "prompted": "--", None: ""}  # By control side. Another method's images have none.
SIZE = 5.0  # Of a marker, unless its size shows a setting.
BUDGET_LINE: Json = {"color": "black", "linestyle": ":", "linewidth": 0.9}
HALO: Json = {"color": "#F0E442", "marker": "o", "markersize": 12, "alpha": 0.7, "linestyle": "", "zorder": 1}


def styles_of(results: Json) -> dict[str, Json]:
    """A colour and a marker for each label."""
    return {
        label: {"color": COLOURS[i % len(COLOURS)], "marker": MARKERS[i % len(MARKERS)]}
        for i, label in enumerate(names.of_models(results))
    }


def curves(rows: list[Json], along: str) -> list[list[Json]]:
    """The rows of each model and side, in the order of the setting `along`."""
    groups: dict[tuple[str, str], list[Json]] = {}
    for row in sorted(rows, key=lambda row: row[along] or 0):
        groups.setdefault((row["label"], row["control_side"]), []).append(row)
    return list(groups.values())


def draw_curve(axes: "Axes", rows: list[Json], x: str, y: str, style: Json, sizes: list[float]) -> None:
    """With the intervals of `y`. A point that is over the quality budget is hollow."""
    colour, line = style["color"], LINES[rows[0]["control_side"]]
    axes.plot([row[x] for row in rows], [row[y] for row in rows], color=colour, linestyle=line, linewidth=1.3)
    for row, size in zip(rows, sizes, strict=True):
        if interval := row.get(f"{y}_ci"):
            axes.vlines(row[x], *interval, color=colour, linewidth=0.9, alpha=0.45)
        fill = "white" if row["over_budget"] else colour
        axes.plot(row[x], row[y], markerfacecolor=fill, markersize=size, zorder=3, **style)


def finish(canvas: "Figure", results: Json, rows: list[Json], more: dict[str, Json]) -> None:
    """Tidy the panels, and put the legend below them: the models, the marks that `rows` use, and `more`."""
    from matplotlib.lines import Line2D

    shown = names.of_models(results)
    entries: list[tuple[str, Json]] = [
        (plots.wrap(shown[label], 32), style | {"linestyle": ""}) for label, style in styles_of(results).items()
    ]
    if any(row["control_side"] == "prompted" for row in rows):
        entries += [("both sides", {"linestyle": LINES["both"]}), ("prompted side", {"linestyle": LINES["prompted"]})]
    if any(row["over_budget"] for row in rows):
        entries.append(("over the quality budget", {"marker": "o", "markerfacecolor": "white", "linestyle": ""}))
    entries += more.items()
    plain: Json = {"color": "black", "linewidth": 1}
    handles = [Line2D([], [], **plain | style) for _, style in entries]
    columns = int(canvas.get_figwidth() / 1.7)
    legend = canvas.legend(
        handles, [text for text, _ in entries], loc="outside lower center", ncols=columns, fontsize=8, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    for axes in canvas.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        axes.grid(linewidth=0.4, alpha=0.4)
        axes.locator_params("x", nbins=5)
        axes.margins(0.08)


def tradeoff(task: Task, results: Json) -> "Figure":
    """A row of panels for each score. Curves run along the control scale, in a panel for each CFG, or along CFG."""
    protocol, rows, scores, styles = results["protocol"], results["rows"], list(results["oracles"]), styles_of(results)
    along = "control_scale" if len(protocol["control_scale"]) > 1 else "cfg"
    columns = protocol["cfg"] if along == "control_scale" else [None]
    best = [rows[one["row"]] for one in results["verdicts"]] if len(rows) > len(styles) else []
    values = sorted({row[along] for row in rows} - {None})
    sizes = dict(zip(values, np.linspace(3.5, 7, len(values)), strict=True)) if len(values) > 1 else {}

    size = (1.6 + 3.0 * len(columns), 0.9 + 2.7 * len(scores) + 0.1 * len(styles))
    canvas, panels = plots.figure(len(scores), len(columns), size, sharex=True, sharey="row")
    for (i, j), axes in np.ndenumerate(panels):
        key, cfg = scores[i], columns[j]
        own = [row for row in rows if cfg is None or row["cfg"] in (cfg, None)]
        for curve in curves(own, along):
            draw_curve(axes, curve, "fid", key, styles[curve[0]["label"]], [sizes.get(r[along], SIZE) for r in curve])
        for row in own:
            if row in best and not row["over_budget"]:
                axes.plot(row["fid"], row[key], **HALO)
        axes.axvline(verdict.fid_limit(rows[0], protocol["fid_budget"]), **BUDGET_LINE)
        axes.set_title(f"CFG {cfg:g}" if cfg is not None and i == 0 else "", fontsize=9)
        axes.set(xlabel="FID ↓", ylabel=f"{task.name_of(key)} {'↑' if task.higher_is_better else '↓'}")
        axes.label_outer()

    name = "control scale" if along == "control_scale" else "CFG"
    marks = {f"{name} {value:g}": {"marker": "o", "markersize": one, "linestyle": ""} for value, one in sizes.items()}
    marks[f"first FID + {100 * protocol['fid_budget']:g}%"] = BUDGET_LINE
    if best:
        marks["a model's best setting"] = HALO
    finish(canvas, results, rows, marks)
    return canvas


def against_cfg(task: Task, results: Json) -> "Figure":
    """A panel for each measure, at the first control scale."""
    first, styles = results["rows"][0], styles_of(results)
    rows = [row for row in results["rows"] if row["control_scale"] == first["control_scale"]]
    titles = {key: task.name_of(key) for key in results["oracles"]}
    titles |= {key: title for key, title in (("fid", "FID"), ("clip", "CLIP score")) if first[key] is not None}
    canvas, (panels,) = plots.figure(1, len(titles), (0.6 + 3.0 * len(titles), 3.3 + 0.1 * len(styles)))
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        for curve in curves(rows, "cfg"):
            draw_curve(axes, curve, "cfg", key, styles[curve[0]["label"]], [SIZE] * len(curve))
        axes.set(xlabel="CFG scale", ylabel=title)
    finish(canvas, results, rows, {})
    return canvas


def save(task: Task, results: Json, out: Path) -> None:
    """Those charts that have something to show, as PNG and PDF."""
    for name in FILES:  # An earlier command's charts would not match the new table.
        (out / name).unlink(missing_ok=True)
    rows, charts = results["rows"], {}
    if len(rows) > 1 and rows[0]["fid"] is not None:
        charts["tradeoff"] = tradeoff(task, results)
    if len({row["cfg"] for row in rows} - {None}) > 1:
        charts["cfg"] = against_cfg(task, results)
    for name, canvas in charts.items():
        plots.save(canvas, out / f"{name}.png", PRINT_DPI)
        plots.save(canvas, out / f"{name}.pdf")
