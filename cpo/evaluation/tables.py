"""results.md and results.csv: our rows, the paper's, and why the two may not be comparable."""

import csv
import io
import re
from collections.abc import Callable

from cpo.evaluation import names
from cpo.evaluation.names import without_folders
from cpo.report import derived, digits_for, escape, markdown_table, number, paper_rows
from cpo.settings import Json
from cpo.tasks import Task


def column(rows: list[Json], key: str, digits: int = 2) -> list[str]:
    return [number(row, key, digits) for row in rows]


def budget_column(results: Json) -> list[str]:
    """Marks the rows that are over the quality budget, and each model's best if it has several."""
    rows = results["rows"]
    best = [one["row"] for one in results["verdicts"]] if len(rows) > len(results["verdicts"]) else []
    cells = ["best" if i in best else "-" for i in range(len(rows))]
    for i, row in enumerate(rows):
        if row["over_budget"]:
            cells[i] = f"over: {', '.join(row['over_budget'])}"
    return cells


def table(results: Json, text: Callable[[str], str] = str) -> str:
    """One table for the main score, and one for each further score of the task. Empty columns are left out."""
    rows, shown, tables = results["rows"], names.of_models(results), []
    for key, oracle in results["oracles"].items():
        digits = digits_for([row[key] for row in rows])
        metric = results["protocol"]["metric"] if key == "score" else key
        columns = {
            "model": [text(shown[row["label"]]) for row in rows],
            "CFG": ["-" if row["cfg"] is None else f"{row['cfg']:g}" for row in rows],
            "scale": ["-" if row["cfg"] is None else f"{row['control_scale']:g}" for row in rows],
            "side": [row["control_side"] or "-" for row in rows],
            metric: column(rows, key, digits),
        }
        if len(rows) > 1:
            columns["difference"] = column(rows, derived(key, "difference"), digits)
            columns["error reduction, %"] = column(rows, derived(key, "error_reduction"))
        if key == "score":
            columns["FID"] = column(rows, "fid")
            columns["colour shift"] = column(rows, "colour_shift", 1) if len(rows) > 1 else ["-"]
            columns["CLIP"] = column(rows, "clip")
            columns["budget"] = budget_column(results)
        columns = {title: cells for title, cells in columns.items() if set(cells) != {"-"} or title == "model"}
        real = {"model": "oracle (real images)", metric: f"{oracle:.{digits}f}"}
        lines = [*map(list, zip(*columns.values(), strict=True)), [real.get(title, "-") for title in columns]]
        tables.append(markdown_table(list(columns), lines))
    return "\n\n".join(tables)


def as_cell(text: str) -> str:
    """A spreadsheet would run text that begins like a formula."""
    return f"'{text}" if re.match(r"\s*[=+\-@\t\r]", text) else text


def as_csv(results: Json) -> str:
    """One line a row, with each interval in two columns."""
    lines, shown = [], names.of_models(results)
    for row in results["rows"]:
        controlnet = shown[row["label"]] if row["controlnet"] == row["label"] else without_folders(row["controlnet"])
        line: Json = {"label": as_cell(shown[row["label"]]), "controlnet": as_cell(controlnet)}
        line |= {"seeds": len(row.get("seeds", [row])), "over_budget": " ".join(row["over_budget"])}
        for key, value in row.items():
            if key.endswith("_ci"):
                name = key.removesuffix("_ci")
                line[f"{name}_low"], line[f"{name}_high"] = value or (None, None)
            else:
                line.setdefault(key, value)
        lines.append(line)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for line in lines for key in line)))
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()


def notes(protocol: Json) -> list[str]:
    """What a reader of the table must know."""
    prompts, captions, dimensions = protocol["prompts"], protocol["captions"], protocol["fid_dimensions"]
    said = []
    if count := protocol["left_out_as_seen"]:
        said.append(f"Left out {count:,} rows that a model was trained or chosen on; {prompts:,} were scored.")
    if count := protocol["scored_though_seen"]:
        said.append(f"This is the training split: a model was trained or chosen on {count:,} of these rows.")
    if captions == 0:
        said.append("No row has a caption, so there is no CLIP score.")
    elif captions is not None and captions < prompts:
        said.append(f"CLIP is over the {captions:,} of {prompts:,} rows that have a caption.")
    if dimensions and prompts < (enough := max(2 * dimensions, 256)):
        said.append(
            f"FID on {prompts:,} images is too small a count (fewer than {enough:,}): it is biased upwards, "
            "so compare it only within this table."
        )
    for folder in protocol["unchecked_folders"]:
        said.append(f"{without_folders(folder)} has plain numbers as names, so its images may belong to other rows.")
    return said


def departures(protocol: Json, paper: Json) -> list[str]:
    """How this evaluation differs from the `paper`'s settings."""
    said = []
    if protocol["tiny"]:
        said.append("This is the miniature. Its scores, FID and CLIP come from its own small models.")
    for key, value in paper.items():
        if protocol[key] != value and not key.startswith("control_"):
            ours = without_folders(protocol[key]) if isinstance(value, str) else protocol[key]
            said.append(f"{key} is {ours!r}, not {value!r}.")
    if protocol["control_scale"] != [1] or protocol["control_side"] != ["both"]:
        said.append("Only rows at control scale 1, on both sides, compare with the paper's.")
    if protocol["limit"] or protocol["bad_rows"] or protocol["left_out_as_seen"]:
        said.append(f"A subset: {protocol['prompts']:,} prompts. FID in particular depends on the count.")
    if other := [cfg for cfg in protocol["cfg"] if cfg != 7.5]:
        said.append(f"CFG {other} compares only with the paper's rows at the same scale.")
    return said


def beside_the_paper(protocol: Json, paper: Json, caveats: list[str]) -> list[str]:
    """The report's sections on the paper's own figures."""
    parts = []
    if reasons := departures(protocol, paper) + caveats:
        parts += ["## Not comparable with the paper", "\n".join(f"- {escape(reason)}" for reason in reasons)]
    columns = {"method": "method", "table": "table", "cfg": "CFG", "score": "score", "fid": "FID", "clip": "CLIP"}
    for name in ["pose", "humanart"] if protocol["task"] == "pose" else [protocol["task"]]:
        rows = ([row[key] or "-" for key in columns] for row in paper_rows(name))
        parts += [f"## The paper's figures: {name}", markdown_table(list(columns.values()), rows)]
    return parts


def markdown(task: Task, results: Json, paper: Json) -> str:
    """`paper` holds the paper's settings, and is empty unless the task and the data are published ones."""
    protocol = results["protocol"]
    direction = "Higher" if task.higher_is_better else "Lower"
    parts = [
        f"# {escape(protocol['task'])}",
        f"{protocol['prompts']:,} prompts from {escape(without_folders(protocol['data']))}, {protocol['samples']} "
        f"image(s) each. {direction} {task.metric} is better. Brackets are 95% paired bootstrap intervals over "
        "prompts, and ± is the standard deviation over seeds. Difference and error reduction are against the first "
        "model at the same CFG, with its first scale and side. There is no error reduction where that model is not "
        "clearly short of the oracle.",
        "Colour shift is the distance of the images' mean Lab colour from the first row's. A row is over the quality "
        f"budget if that exceeds {protocol['colour_budget']:g}, or if its FID is more than "
        f"{100 * protocol['fid_budget']:g}% above the first row's. A model's best setting has the best "
        f"{escape(task.name_of(task.ranking))} within the budget.",
        "## Measured here",
        table(results, escape),
        *map(escape, notes(protocol)),
        *(beside_the_paper(protocol, paper, task.caveats()) if paper else []),
        "## Conclusion",
        *map(escape, results["conclusion"]),
    ]
    return "\n\n".join(parts) + "\n"
