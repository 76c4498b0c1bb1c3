"""results.md: our rows, the paper's, and why the two may not be comparable."""

import csv
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from cpo.settings import preset

PAPER = Path(__file__).with_name("paper.csv")  # Tables 1, 2, 4, 5 and 10 of the CPO paper.


def paper_rows(task: str) -> list[dict[str, str]]:
    return [row for row in csv.DictReader(PAPER.read_text().splitlines()) if row["task"] == task]


def reduction_of(score: str) -> str:
    """The key of a score's error reduction."""
    return "error_reduction" if score == "score" else f"{score}_error_reduction"


def label(name: str, cfg: float | None) -> str:
    return name if cfg is None else f"{name}, CFG {cfg:g}"


def escape(text: str) -> str:
    """Users' text stays text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(text.split()))


def markdown_table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def number(row: dict[str, Any], key: str) -> str:
    """A value with its interval, if it has one."""
    value, interval = row[key], row.get(f"{key}_ci")
    if value is None:
        return "-"
    digits = 1 if key.endswith("error_reduction") else 4 if 0 < abs(value) <= 1 and key != "fid" else 2
    return f"{value:.{digits}f}" + (f" ({interval[0]:.{digits}f} to {interval[1]:.{digits}f})" if interval else "")


def table(results: dict[str, Any], text: Callable[[str], str] = str) -> str:
    """One table for the main score, and one for each further score of the task."""
    tables = []
    for key in results["oracles"]:
        extras = ["fid", "clip"] * (key == "score")
        columns = [key, reduction_of(key), *extras]
        header = ["model", results["protocol"]["metric"] if extras else key, "error reduction, %", "FID", "CLIP"]
        rows = [
            [text(label(row["controlnet"], row["cfg"])), *(number(row, column) for column in columns)]
            for row in results["rows"]
        ]
        rows.append(["oracle (real images)", number(results["oracles"], key), *["-"] * (len(columns) - 1)])
        tables.append(markdown_table(header[: len(columns) + 1], rows))
    return "\n\n".join(tables)


def departures(protocol: dict[str, Any]) -> list[str]:
    """How this evaluation differs from the paper's."""
    paper = preset(protocol["task"])
    expected = {key: paper[key] for key in ("base_model", "resolution", "detector")}
    expected |= {"data": paper["evaluation_data"], "samples": 4, "sampler_steps": 20, "control_scale": 1.0}
    expected |= {"negative_prompt": "", "fid_model": "inception", "clip_model": "openai/clip-vit-base-patch16"}
    expected |= {} if paper["judge"] == "auto" else {"judge": paper["judge"]}
    notes = [f"{key} is {protocol[key]!r}, not {value!r}." for key, value in expected.items() if protocol[key] != value]
    if protocol["limit"] or protocol["bad_rows"]:
        notes.append(f"A subset: {protocol['prompts']:,} prompts. FID in particular depends on the count.")
    if other := [cfg for cfg in protocol["cfg"] if cfg != 7.5]:
        notes.append(f"CFG {other} compares only with the paper's rows at the same scale.")
    if protocol["tiny"]:
        notes.insert(0, "This is the miniature. Its scores, FID and CLIP come from its own small models.")
    return notes


def markdown(results: dict[str, Any], caveats: list[str]) -> str:
    protocol = results["protocol"]
    direction = "Higher" if protocol["higher_is_better"] else "Lower"
    parts = [
        f"# {protocol['task']}",
        f"{protocol['prompts']:,} prompts from {escape(protocol['data'])}, {protocol['samples']} image(s) each. "
        f"{direction} {protocol['metric']} is better. Brackets are 95% paired bootstrap intervals over prompts. "
        "Error reduction is against the first model at the same CFG.",
        "## Measured here",
        table(results, escape),
    ]
    if notes := departures(protocol) + caveats:
        parts += ["## Not comparable with the paper", "\n".join(f"- {escape(note)}" for note in notes)]
    columns = {"method": "method", "table": "table", "cfg": "CFG", "score": "score", "fid": "FID", "clip": "CLIP"}
    for name in [protocol["task"], *["humanart"] * (protocol["task"] == "pose")]:
        rows = ([row[key] or "-" for key in columns] for row in paper_rows(name))
        parts += [f"## The paper's figures: {name}", markdown_table(list(columns.values()), rows)]
    return "\n\n".join(parts) + "\n"
