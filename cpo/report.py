"""Numbers and tables as text, and the paper's figures, for the stages and the notebooks."""

import csv
import re
from collections.abc import Iterable
from contextvars import ContextVar
from pathlib import Path

from cpo.settings import Json

PAPER = Path(__file__).with_name("paper.csv")  # Tables 1, 2, 4, 5 and 10 of the CPO paper.
IN_NOTEBOOK = ContextVar("in_notebook", default=False)


def for_a_terminal(text: str) -> str:
    """A command, or a table as text. A stage that runs in a notebook leaves these out."""
    return "" if IN_NOTEBOOK.get() else text


def paper_rows(task: str) -> list[dict[str, str]]:
    return [row for row in csv.DictReader(PAPER.read_text().splitlines()) if row["task"] == task]


def derived(score: str, figure: str) -> str:
    """The key of a score's difference or error reduction."""
    return figure if score == "score" else f"{score}_{figure}"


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


def digits_for(scores: list[float]) -> int:
    """Scores from 0 to 1 need more decimals than percentages."""
    return 4 if max(map(abs, scores)) <= 1 else 2
