"""The variance experiment's table and figure."""

from typing import Any

import numpy as np

from cpo import plots
from cpo.report import markdown_table

NAMES = {
    "variance": "Var[d], pooled",
    "variance_fixed": "Var[d], example, ε and t fixed",
    **{f"variance_t{low}": f"Var[d], t {low} to {low + 199}" for low in range(0, 1000, 200)},
    "snr": "signal-to-noise of d",
    "gradient_variance": "variance of ∇d",
    "gradient_snr": "signal-to-noise of ∇d",
}
COLOURS = {"cpo": "tab:blue", "dpo": "tab:orange"}


def cell(values: dict[str, Any], key: str) -> str:
    low, high = values[f"{key}_ci"]
    return f"{values[key]:.2g} ({low:.2g} to {high:.2g})" + " unresolved" * (low <= 0 <= high)


def higher(results: dict[str, Any], key: str) -> str:
    low, high = results["difference"][f"{key}_ci"]
    return "DPO" if low > 0 else "CPO" if high < 0 else "unresolved"


def network_table(results: dict[str, Any]) -> str:
    keys = [key for key in NAMES if key in results["difference"]]
    rows = ([NAMES[key], cell(results["cpo"], key), cell(results["dpo"], key), higher(results, key)] for key in keys)
    return markdown_table(["", "CPO", "DPO", "higher"], rows)


def text(results: dict[str, Any]) -> str:
    columns = ("correlation", "strength", "closed_form", "monte_carlo")
    linear = [[f"{row[key]:.3g}" for key in columns] for row in results["linear"] if row["strength"] in (0, 0.75, 2)]
    terms = {"control": "a: V_ctrl", "cross": "b: V_cross", "nuisance": "c: V_nuis"}
    sections = [
        "Linear-Gaussian model: Var[Δs]. Strength 0 is CPO's case, Eq. 27.",
        markdown_table(["correlation", "nuisance strength", "Eq. 25", "Monte Carlo"], linear),
        f"The network on {results['examples']} curated prompts, with 95% intervals.",
        network_table(results),
        "Drawn pairs: Var[d] = a + 2bs + cs² at nuisance strength s.",
        markdown_table(["term", "fit"], ([name, cell(results["sweep"], key)] for key, name in terms.items())),
    ]
    return "\n\n".join(sections)


def points(axes: Any, x: Any, y: Any, intervals: Any, **style: Any) -> None:
    axes.vlines(x, *np.transpose(intervals), color=style["color"])
    axes.plot(x, y, "o", **style)


def draw_linear(axes: Any, results: dict[str, Any]) -> None:
    for correlation in sorted({row["correlation"] for row in results["linear"]}):
        rows = [row for row in results["linear"] if row["correlation"] == correlation]
        s, exact, sampled = ([row[key] for row in rows] for key in ("strength", "closed_form", "monte_carlo"))
        (line,) = axes.plot(s, exact, label=f"DPO, correlation {correlation:g}")
        axes.plot(s, sampled, ".", color=line.get_color())
    axes.axhline(exact[0], color="black", linestyle="--", label="CPO (Eq. 27)")
    axes.set(title="Linear model: Eq. 25 (lines), sampled (dots)", xlabel="nuisance strength", ylabel="Var[Δs]")
    axes.legend()


def draw_methods(axes: Any, results: dict[str, Any], labels: dict[str, str], **settings: Any) -> None:
    keys = [key for key in labels if key in results["difference"]]
    for offset, (name, colour) in zip((-0.1, 0.1), COLOURS.items(), strict=True):
        y, intervals = ([results[name][key + suffix] for key in keys] for suffix in ("", "_ci"))
        points(axes, np.arange(len(keys)) + offset, y, intervals, color=colour, label=name.upper())
    axes.set_xticks(range(len(keys)), [labels[key] for key in keys])
    axes.set(xlim=(-0.5, len(keys) - 0.5), **settings)
    axes.legend()


def draw_variance(axes: Any, results: dict[str, Any]) -> None:
    labels = {"variance": "pooled", "variance_fixed": "all but\npair fixed"}
    labels |= {f"variance_t{low}": f"t {low}\nto {low + 199}" for low in range(0, 1000, 200)}
    draw_methods(axes, results, labels, title="Curated pairs: variance", ylabel="Var[d]", yscale="log")


def draw_snr(axes: Any, results: dict[str, Any]) -> None:
    labels = {"snr": "d: |mean| / deviation", "gradient_snr": "∇d: ‖mean‖² / variance"}
    axes.set_yscale("symlog", linthresh=1e-3)  # An estimate near zero may be negative.
    draw_methods(axes, results, labels, title="Curated pairs: signal-to-noise", ylabel="ratio (higher is cleaner)")


def draw_sweep(axes: Any, results: dict[str, Any]) -> None:
    sweep, s = results["sweep"], np.linspace(0, 1, 50)
    points(axes, sweep["strengths"], sweep["variance"], sweep["variance_ci"], color="black", label="measured")
    axes.plot(s, sweep["control"] + 2 * sweep["cross"] * s + sweep["nuisance"] * s**2, label="a + 2bs + cs²")
    axes.set(title="Drawn pairs: fixed control error", xlabel="nuisance strength s", ylabel="Var[d]", ylim=0)
    axes.legend(loc="upper left")


def figure(results: dict[str, Any]) -> Any:
    canvas, panels = plots.figure(2, 2, (11, 7.5))
    for axes, draw in zip(panels.flat, (draw_linear, draw_sweep, draw_variance, draw_snr), strict=True):
        draw(axes, results)
    return canvas
