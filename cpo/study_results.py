"""What the benchmarks measured, and the study's table and figure as the docs and notebooks show them."""

import json
from typing import TYPE_CHECKING

from cpo import miniature, plots, variance_report
from cpo.report import markdown_table
from cpo.runtime.writing import write
from cpo.settings import Json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FOLDER = miniature.FOLDER.with_name("results")
CASES = {
    "flowers": "Canny on photographs",
    "canny": "Drawn Canny",
    "ade20k": "Drawn segmentation",
    "pose": "Drawn pose",
}
METRICS = {"flowers": "F1", "canny": "F1", "ade20k": "mIoU", "pose": "mean OKS"}
METHODS = {
    "start": "Untrained, best settings",
    "cpo_paper": "CPO, the paper's loss",
    "cpo": "CPO, our defaults",
    "dpo": "DPO",
    "reward": "ControlNet++",
    "guided": "Guided (ours)",
    "guided_reward": "Guided reward (ours)",
}
VARIANTS = {
    "tuned": "As tuned",
    "constants": "With the paper's beta and margin",
    "low_noise": "On t < 200 alone",
    "few": "On 102 triplets, as many as DPO's pairs",
}
STYLES = {  # A colour and a marker.
    "start": ("black", "X"),
    "cpo_paper": ("C0", "o"),
    "cpo": ("C9", "o"),
    "dpo": ("C1", "^"),
    "reward": ("C4", "v"),
    "guided": ("C2", "s"),
    "guided_reward": ("C3", "D"),
}


def load(name: str) -> Json:
    return dict(json.loads((FOLDER / f"{name}.json").read_bytes()))


def save(name: str, results: Json) -> None:
    """With five significant digits."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    write(FOLDER / f"{name}.json", json.dumps(rounded) + "\n")


def fid_change(row: Json) -> str:
    return f"{row['fid_ratio'] - 1:+z.0%}" if abs(row["fid_ratio"] - 1) > 0.095 else f"{row['fid_ratio'] - 1:+z.1%}"


def with_fid(row: Json) -> str:
    """The error reduction, and the change in FID from the start's."""
    return f"{row['reduction']:z.0f}% ({fid_change(row)})"


def league_table() -> str:
    """The error reduction with the change in FID, and the whole job's time."""
    results = [load(case) for case in CASES]
    rows = []
    for method, name in METHODS.items():
        cells = [with_fid(result["methods"][method]) if method in result["methods"] else "-" for result in results]
        rows.append([name, *cells, f"{results[0]['methods'][method]['seconds']:.0f} s"])
    rows.append(["*Real images through the VAE*", *(f"*{result['vae']['reduction']:.0f}%*" for result in results), ""])
    return markdown_table(["", *CASES.values(), "Job on photographs"], rows)


def variants_table() -> str:
    results = [load(case) for case in CASES]
    rows = [[name, *(with_fid(result["variants"][key]) for result in results)] for key, name in VARIANTS.items()]
    return markdown_table(["CPO", *CASES.values()], rows)


def ratios_table() -> str:
    """CPO's figure over DPO's."""
    ratios = [load(case)["variance"]["ratio"] for case in CASES]
    rows = [
        [variance_report.NAMES[key], *(variance_report.cell(ratio, key) for ratio in ratios)]
        for key in ("variance_fixed", "variance", "snr", "gradient_snr")
    ]
    return markdown_table(["CPO / DPO", *CASES.values()], rows)


def league_figure() -> "Figure":
    """Control against FID, with each method's mean, its 95% interval over prompts, and its seeds as dots."""
    canvas, (panels,) = plots.figure(1, len(CASES), (13, 4.2))
    for axes, (case, title) in zip(panels, CASES.items(), strict=True):
        result = load(case)
        for method, row in result["methods"].items():
            colour, marker = STYLES[method]
            x, y = row["fid_ratio"], row["reduction"]
            for seed in row.get("seeds", ()):
                axes.plot(seed["fid_ratio"], seed["reduction"], ".", color=colour, markersize=3)
            axes.vlines(x, *row["reduction_ci"], color=colour)
            layer = 4 if method == "start" else 3  # Other methods often land on the same spot.
            axes.plot(x, y, marker, color=colour, markersize=7, label=METHODS[method], zorder=layer)
        axes.plot(1, 0, "X", color="black", markerfacecolor="white", markersize=7, label="Untrained, stock settings")
        axes.axhline(result["vae"]["reduction"], color="grey", linestyle="--", label="Real images through the VAE")
        limits = axes.get_xlim()
        axes.axvspan(1, 10, color="0.93", zorder=0)
        axes.set(title=f"{title} ({METRICS[case]})", xlabel="FID over the start's (grey is worse)", xlim=limits)
    panels[0].set(ylabel="error reduction, %")
    canvas.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return canvas
