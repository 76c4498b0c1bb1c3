"""What changes in a notebook: a stage shows a progress bar and a table, and figures may have sliders."""

import html
import io
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, Any

from cpo import plots, variance_report
from cpo.evaluation import tables
from cpo.report import IN_NOTEBOOK, escape, markdown_table

if TYPE_CHECKING:
    from ipywidgets import ValueWidget
    from matplotlib.figure import Figure

VALIDATION_COLUMNS = {
    "step": "step",
    "score": "score",
    "mean_oks": "mean OKS",
    "fid": "FID",
    "colour_shift": "colour shift",
}


def table(stage: str, result: Any) -> str:
    """What a stage returned, in Markdown."""
    if stage == "curate":
        costs = [result.counts[key] / result.pairs for key in ("generations", "milliseconds", "bytes")]
        header = ["pairs", "generations a pair", "milliseconds a pair", "bytes a pair"]
        return markdown_table(header, [[f"{value:,.0f}" for value in (result.pairs, *costs)]])
    if stage == "train" and result.validation:
        keys = [key for key in VALIDATION_COLUMNS if key in result.validation[0]]
        rows = [[f"{round(row[key], 2):g}" for key in keys] for row in result.validation]
        return markdown_table([VALIDATION_COLUMNS[key] for key in keys], rows)
    if stage == "train":
        last = result.log[-1]
        return markdown_table(["steps", "learning rate"], [[str(last["step"]), f"{last['lr']:g}"]])
    if stage == "loss":
        return variance_report.network_table(result)
    return tables.table(result, escape) if "rows" in result else ""  # An export has no scores.


def run[R](stage: str, work: Callable[[], R]) -> R:
    """Warnings stay in sight. The stage's other messages are folded away under its table."""
    from IPython.display import Markdown, display

    printed, summary = io.StringIO(), ""
    outside = IN_NOTEBOOK.set(True)
    try:
        with redirect_stderr(sys.stdout), redirect_stdout(printed):  # Notebooks paint stderr, and so the bar, red.
            result = work()
        summary = table(stage, result)
        return result
    finally:
        IN_NOTEBOOK.reset(outside)
        messages = re.sub(r"\S*[/\\]cpo-\w{8}", "SCRATCH", printed.getvalue())  # The folders of cpo.scratch().
        lines = [line for line in messages.splitlines() if line]
        warnings = [f"**{escape(line)}**" for line in lines if line.startswith("Warning")]
        folded = f"<details><summary>Messages</summary><pre>{'<br>'.join(map(html.escape, lines))}</pre></details>"
        if lines or summary:
            display(Markdown("\n\n".join([*warnings, summary, folded])))


def with_sliders(draw: Callable[..., "Figure"], **sliders: "ValueWidget") -> dict[str, "ValueWidget"]:
    """Show draw(**values), and redraw it as a slider moves. The figure is no widget, so a saved notebook keeps it."""
    import ipywidgets
    from IPython.display import Image, display

    def picture() -> Image:
        return Image(plots.as_png(draw(**{name: slider.value for name, slider in sliders.items()})))

    display(ipywidgets.VBox(list(sliders.values())))
    shown = display(picture(), display_id=True)
    for name, slider in sliders.items():
        slider.description, slider.continuous_update = name, False
        slider.observe(lambda _: shown.update(picture()), "value")
    return sliders
