"""Put the stored results into the README and the docs.

    python benchmarks/tables.py

It rewrites the table under each `<!-- table: NAME -->` line, and draws the study's figure. tests/test_docs.py fails
when a page is out of date.
"""

import json
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from cpo import plots, study_results
from cpo.report import markdown_table, number
from cpo.settings import Json
from cpo.study_results import CASES, METHODS, METRICS, fid_change, with_fid

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MARKED = re.compile(r"(<!-- table: (.+) -->\n)(?:\|.*\n)*")
SPEEDS = {
    "train": "Training, triplets/s",
    "train_shared": "Training with `--regulariser shared`",
    "train_first_epoch": "Training in the first epoch",
    "sample": "Sampling, images/s",
}
COUNTS = {
    "published_train": "Published training step of 8",
    "train": "CPO, first epoch",
    "train_cached": "CPO, later epochs",
    "train_shared": "CPO, `--regulariser shared`, first epoch",
    "train_shared_cached": "CPO, `--regulariser shared`, later epochs",
    "guided": "Guided, first epoch",
    "guided_cached": "Guided, later epochs",
    "guided_reward": "Guided reward, first epoch, a step of 5",
    "published_train_one": "Published training step of 1",
    "train_one": "CPO",
    "train_one_recomputed": "CPO, activations recomputed",
    "published_sample": "Stock pipeline, 16 images",
    "sample": "Ours",
}
SHORT_NAMES = {"guidance_weight": "w", "reward_weight": "λ"}


def stored(name: str) -> Json:
    return dict(json.loads((RESULTS / f"{name}.json").read_bytes()))


def case(name: str) -> str:
    """All that the study measured for one miniature."""
    result, rows = study_results.load(name), []
    for method, row in result["methods"].items():
        reductions = [seed["reduction"] for seed in row.get("seeds", ())]
        seeds = f"{min(reductions):.0f} to {max(reductions):.0f}" if reductions else ""
        lead = "" if method == "start" else number(row, "over_free", 1)
        control = [f"{row['score']:.2f}", number(row, "reduction", 1), seeds, lead]
        quality = [fid_change(row), f"{row['colour_shift']:.1f}"]
        rows.append([METHODS[method], *control, *quality, f"{row['seconds']:.0f}"])
    vae = result["vae"]
    bound = [f"{vae['score']:.2f}", number(vae, "reduction", 1), "", "", fid_change(vae), "", ""]
    header = ["Error reduction, %", "Seeds", "Lead over untrained", "FID", "Colour shift", "Job, s"]
    return markdown_table(["", METRICS[name], *header], [*rows, ["Real images through the VAE", *bound]])


def choices() -> str:
    """What each search chose, with its numbers of training runs and of trials."""
    rows = []
    for name, title in CASES.items():
        for method, row in study_results.load(name)["methods"].items():
            search, point = row["search"], dict(row["search"]["chosen"]["point"])
            sampling = [str(point.pop(key)) for key in ("cfg", "control_scale", "control_side")]
            training = ", ".join(f"{SHORT_NAMES.get(key, key)} {value:g}" for key, value in point.items())
            effort = f"{search['runs'] if training else 0}, {search['trials']}" + ("" if search["is_a_peak"] else " *")
            rows.append([title if method == "start" else "", METHODS[method], training, *sampling, effort])
    return markdown_table(["", "Method", "Training", "CFG", "Scale", "Side", "Runs, trials"], rows)


def on_reward() -> str:
    results = {title: study_results.load(name) for name, title in CASES.items()}
    rows = [
        [title, with_fid(row["start"]), with_fid(row), number(row, "over_reward", 1)]
        for title, one in results.items()
        if (row := one.get("on_reward"))
    ]
    return markdown_table(["", "ControlNet++", "With CPO on top", "Lead"], rows)


def job() -> str:
    """Each method's whole job, as a share of the published recipe's."""
    results = [study_results.load(name) for name in CASES]

    def share(result: Json, method: str) -> str:
        row = result["methods"].get(method)
        return f"{row['seconds'] / result['published']['seconds']:.2f}" if row else "-"

    rows = [["The published recipe, seconds", *(f"{one['published']['seconds']:.0f}" for one in results)]]
    for method in ("cpo_paper", "cpo", "guided", "guided_reward"):
        rows.append([METHODS[method], *(share(one, method) for one in results)])
    return markdown_table(["", *CASES.values()], rows)


def defaults(*parts: str) -> str:
    rows = {}
    for row in (row for part in parts for row in stored(part)["rows"]):
        label = f"{row['task']}: {row['label']}" if "task" in row else row["label"]
        if "score" not in row:
            rows[label] = ["nothing published", "", "", ""]
        elif row["label"] == "start":
            rows[label] = [f"{row['score']:.2f}", "", "", ""]
        else:
            rows[label] = [
                f"{row['score']:.2f}",
                number(row, "difference"),
                fid_change(row),
                f"{row['colour_shift']:.1f}",
            ]
    header = ["", "Score", "Difference", "FID", "Colour shift"]
    return markdown_table(header, ([label, *cells] for label, cells in rows.items()))


def speed(results: Json) -> str:
    """From benchmarks/speed.py's results."""
    rows = []
    for key in (key.removesuffix("_ratios") for key in results if key.endswith("_ratios")):
        name, _, triplets = key.partition("_at_")
        title = SPEEDS[name] + (f", {triplets or 8} a step" if name != "sample" else "")
        ratios = results[f"{key}_ratios"]
        medians = [f"{results[key + suffix]:.3g}" for suffix in ("_baseline", "", "_ratio")]
        rows.append([title, *medians, f"{min(ratios):.2f} to {max(ratios):.2f}", str(len(ratios))])
    return markdown_table(["", "Published recipe", "Ours", "Ratio", "Range", "Rounds"], rows)


def counts(results: Json) -> str:
    """From benchmarks/counts.py's results."""
    results = results | {"train_shared_tflop": results["train_tflop_shared"]}
    formats = {"tflop": ".2f", "operators": ",", "moved_gb": ",.0f", "peak_gib": ".1f"}
    rows = [
        [title, *(format(results[f"{name}_{unit}"], style) for unit, style in formats.items())]
        for name, title in COUNTS.items()
    ]
    return markdown_table(["Counted", "TFLOP an example", "Operators", "GB moved", "Peak GiB"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "league": study_results.league_table,
    **{name: partial(case, name) for name in CASES},
    "choices": choices,
    "on reward": on_reward,
    "variants": study_results.variants_table,
    "variance": study_results.ratios_table,
    "job": job,
    "defaults on photographs": partial(defaults, "flowers", "mistakes"),
    "defaults on drawings": partial(defaults, "drawings"),
    "speed": lambda: speed(stored("cpu/speed")),
    "host": lambda: speed(stored("host/speed")),
    "counts": lambda: counts(stored("counts")),
}


def refreshed(text: str) -> str:
    return MARKED.sub(lambda marker: f"{marker[1]}{TABLES[marker[2]]()}\n", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(refreshed(page.read_text("utf-8")), "utf-8")
    plots.save(study_results.league_figure(), ROOT / "docs/league.png")
