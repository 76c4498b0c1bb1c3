"""Whether a model beats the first one, once each is sampled at its best setting. This is ours, not the paper's.

The CFG scale, the control scale and the side are free: they raise control with no training. A model's best setting
is the one with the most control among those whose images stay within a budget of quality.
"""

import numpy as np

from cpo import report
from cpo.evaluation import names
from cpo.metrics import bootstrap
from cpo.settings import EvaluationOptions, Json
from cpo.tasks import Task


def fid_limit(first: Json, budget: float) -> float:
    return float(first["fid"] + budget * abs(first["fid"]))


def over_budget(row: Json, first: Json, s: EvaluationOptions) -> list[str]:
    """The measures by which a row's images are too much worse than the first row's."""
    reasons = []
    if row["fid"] is not None and row["fid"] > fid_limit(first, s.fid_budget):
        reasons.append("FID")
    if row["colour_shift"] > s.colour_budget:
        reasons.append("colour")
    return reasons


def decide(task: Task, rows: list[Json], resampled: list[np.ndarray], prompts: int) -> list[Json]:
    """For each model, its best row and how that compares with the first model's best.

    `resampled` holds each row's ranking score under the bootstrap's weights.
    """
    sign = 1 if task.higher_is_better else -1

    def best_row(label: str) -> int:
        own = [i for i, row in enumerate(rows) if row["label"] == label]
        return max(own, key=lambda i: (not rows[i]["over_budget"], sign * resampled[i][0]))

    baseline, *others = map(best_row, dict.fromkeys(row["label"] for row in rows))
    verdicts = [{"label": rows[baseline]["label"], "row": baseline, "outcome": "baseline"}]
    for best in others:
        difference = bootstrap.estimate("difference", resampled[best] - resampled[baseline], prompts)
        gains = [sign * end for end in difference["difference_ci"] or [0]]
        if rows[best]["over_budget"] == ["FID"] and min(gains) > 0:
            outcome = "trade"
        elif rows[best]["over_budget"]:
            outcome = "over budget"
        elif min(gains) > 0:
            outcome = "gain"
        elif max(gains) < 0:
            outcome = "loss"
        else:
            outcome = "unresolved"
        verdicts.append({"label": rows[best]["label"], "row": best, "outcome": outcome} | difference)
    return verdicts


def cost(row: Json, other: Json) -> str:
    """One row's quality against another's."""
    colour = f"colour shift {row['colour_shift']:.1f} against {other['colour_shift']:.1f}"
    if row["fid"] is None:
        return f"{colour} and no FID measured"
    change = f" ({row['fid'] / other['fid'] - 1:+z.1%})" if other["fid"] > 1e-6 else ""
    return f"FID {row['fid']:z.2f} against {other['fid']:z.2f}{change} and {colour}"


def untried(results: Json) -> str:
    """The end of a sentence, if the first model was sampled in only one way at each CFG scale."""
    protocol = results["protocol"]
    if not protocol["controlnet"] or len(protocol["control_scale"]) * len(protocol["control_side"]) > 1:
        return ""
    sides = " --control-side both prompted" if protocol["has_sides"] else ""
    return f"; no free setting of control was tried, and one may do better: add --control-scale 1 1.5 2{sides}"


def conclusion(task: Task, results: Json) -> list[str]:
    """One sentence for each model after the first, with the best model's last. A lone model gets its best setting."""
    rows, shown, key, ending = results["rows"], names.of_models(results), task.ranking, untried(results)
    digits = report.digits_for([row[key] for row in rows])

    def at(row: Json) -> str:
        return " at ".join(filter(None, [shown[row["label"]], names.of_setting(row)]))

    def control(row: Json, other: Json) -> str:
        return f"{task.name_of(key)} is {row[key]:z.{digits}f} against {other[key]:z.{digits}f}"

    def merit(verdict: Json) -> tuple[bool, bool, float]:
        gain = verdict["difference"] if task.higher_is_better else -verdict["difference"]
        return verdict["outcome"] == "gain", not rows[verdict["row"]]["over_budget"], gain

    baseline, verdicts = rows[results["verdicts"][0]["row"]], sorted(results["verdicts"][1:], key=merit)
    if len(rows) == 1:
        return [f"Only {at(baseline)} was scored{ending}."]
    if not verdicts:
        sentence = f"Use {at(baseline)}, the best setting tried"
        if baseline is not rows[0]:
            sentence += f": against the first row, {control(baseline, rows[0])}, with {cost(baseline, rows[0])}"
        return [f"{sentence}{ending}."]

    sentences = []
    has_choice = sum(row["label"] == baseline["label"] for row in rows) > 1
    first = f"{at(baseline)} (its best setting tried)" if has_choice else at(baseline)
    for verdict in verdicts:
        row = rows[verdict["row"]]
        openings = {
            "gain": f"Prefer {at(row)}, which beats {first}",
            "loss": f"Prefer {first} to {at(row)}, which follows the condition less well",
            "unresolved": f"Prefer {first} to {at(row)}, which shows no clear gain",
            "trade": f"Prefer {first} to {at(row)}, unless its extra control is worth an FID over --fid-budget",
            "over budget": f"Prefer {first} to {at(row)}, which like all its settings tried is over the quality "
            f"budget ({' and '.join(row['over_budget'])})",
        }
        difference = f"a difference of {report.number(verdict, 'difference', digits)}"
        figures = f"{control(row, baseline)}, {difference}, with {cost(row, baseline)}"
        sentences.append(f"{openings[verdict['outcome']]}: {figures}")
    sentences[-1] += ending
    return [f"{sentence}." for sentence in sentences]
