"""Evaluation's tables: our rows, the paper's, and why the two may not be comparable."""

import csv
import io
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from cpo.runtime import hub
from cpo.settings import Json

PAPER = Path(__file__).with_name("paper.csv")  # Tables 1, 2, 4, 5 and 10 of the CPO paper.


def paper_rows(task: str) -> list[dict[str, str]]:
    return [row for row in csv.DictReader(PAPER.read_text().splitlines()) if row["task"] == task]


def derived(score: str, figure: str) -> str:
    """The key of a score's difference or error reduction."""
    return figure if score == "score" else f"{score}_{figure}"


def row_of(models: list[Json], of_mean: Json) -> Json:
    """A label's row. With several seeds: the figures of their mean, each with its deviation, and the seeds' rows."""
    if len(models) == 1:
        return models[0]
    row = models[0] | of_mean | {"controlnet": models[0]["label"], "images": sum(one["images"] for one in models)}
    for key in ("fid", "clip", *(key for key in of_mean if not key.endswith("_ci"))):
        values = [model[key] for model in models]
        is_known = None not in values
        row[f"{key}_sd"] = float(np.std(values, ddof=1)) if is_known else None
        if key not in of_mean:
            row[key] = float(np.mean(values)) if is_known else None
    return row | {"seeds": models}


def label(name: str, cfg: float | None) -> str:
    return hub.public(name) if cfg is None else f"{hub.public(name)}, CFG {cfg:g}"


def escape(text: str) -> str:
    """Users' text stays text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(text.split()))


def markdown_table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def number(row: Json, key: str, digits: int = 2) -> str:
    """A value, with its deviation over seeds and its interval if it has them."""
    if row[key] is None:
        return "-"
    digits = 1 if key.endswith("error_reduction") else digits
    text = f"{row[key]:z.{digits}f}"
    if row.get(f"{key}_sd") is not None:
        text += f" ± {row[f'{key}_sd']:.{digits}f}"
    if interval := row.get(f"{key}_ci"):
        text += f" ({interval[0]:z.{digits}f} to {interval[1]:z.{digits}f})"
    return text


def table(results: Json, text: Callable[[str], str] = str) -> str:
    """One table for the main score, and one for each further score of the task."""
    tables = []
    for key, oracle in results["oracles"].items():
        digits = 4 if max(abs(row[key]) for row in results["rows"]) <= 1 else 2
        columns = {
            key: results["protocol"]["metric"] if key == "score" else key,
            derived(key, "difference"): "difference",
            derived(key, "error_reduction"): "error reduction, %",
        }
        if key == "score":
            columns |= {"fid": "FID", "clip": "CLIP"}
        rows = []
        for row in results["rows"]:
            cells = [number(row, column, 2 if column in ("fid", "clip") else digits) for column in columns]
            rows.append([text(label(row["label"], row["cfg"])), *cells])
        rows.append(["oracle (real images)", f"{oracle:.{digits}f}", *["-"] * (len(columns) - 1)])
        tables.append(markdown_table(["model", *columns.values()], rows))
    return "\n\n".join(tables)


def as_csv(results: Json) -> str:
    """One line a row, with each interval in two columns."""
    lines = []
    for row in results["rows"]:
        line = {"label": row["label"], "controlnet": row["controlnet"], "seeds": len(row.get("seeds", [row]))}
        for key in ("label", "controlnet"):  # A spreadsheet would run a name that begins like a formula.
            line[key] = re.sub(r"^(?=[=+\-@\t\r])", "'", hub.public(row[key]))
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
        said.append(f"{hub.public(folder)} has plain numbers as names, so its images may belong to other rows.")
    return said


def departures(protocol: Json, paper: Json) -> list[str]:
    """How this evaluation differs from the `paper`'s settings."""
    said = []
    if protocol["tiny"]:
        said.append("This is the miniature. Its scores, FID and CLIP come from its own small models.")
    for key, value in paper.items():
        if protocol[key] != value:
            ours = hub.public(protocol[key]) if isinstance(value, str) else protocol[key]
            said.append(f"{key} is {ours!r}, not {value!r}.")
    if protocol["limit"] or protocol["bad_rows"] or protocol["left_out_as_seen"]:
        said.append(f"A subset: {protocol['prompts']:,} prompts. FID in particular depends on the count.")
    if other := [cfg for cfg in protocol["cfg"] if cfg != 7.5]:
        said.append(f"CFG {other} compares only with the paper's rows at the same scale.")
    return said


def markdown(results: Json, paper: Json, caveats: list[str]) -> str:
    protocol = results["protocol"]
    direction = "Higher" if protocol["higher_is_better"] else "Lower"
    parts = [
        f"# {escape(protocol['task'])}",
        f"{protocol['prompts']:,} prompts from {escape(hub.public(protocol['data']))}, {protocol['samples']} image(s) "
        f"each. {direction} {protocol['metric']} is better. Brackets are 95% paired bootstrap intervals over prompts, "
        "and ± is the standard deviation over seeds. Difference and error reduction are against the first model at "
        "the same CFG. There is no error reduction where that model is not clearly short of the oracle.",
        "## Measured here",
        table(results, escape),
        *map(escape, notes(protocol)),
    ]
    if paper:
        if reasons := departures(protocol, paper) + caveats:
            parts += ["## Not comparable with the paper", "\n".join(f"- {escape(reason)}" for reason in reasons)]
        columns = {"method": "method", "table": "table", "cfg": "CFG", "score": "score", "fid": "FID", "clip": "CLIP"}
        for name in ["pose", "humanart"] if protocol["task"] == "pose" else [protocol["task"]]:
            rows = ([row[key] or "-" for key in columns] for row in paper_rows(name))
            parts += [f"## The paper's figures: {name}", markdown_table(list(columns.values()), rows)]
    return "\n\n".join(parts) + "\n"
