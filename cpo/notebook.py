"""Sliders for the notebooks."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from cpo import plots

if TYPE_CHECKING:
    from ipywidgets import ValueWidget, VBox
    from matplotlib.figure import Figure

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def with_sliders(draw: Callable[..., "Figure"], **sliders: "ValueWidget") -> "VBox":
    """Show draw(**values), and redraw it as a slider moves. A viewer without widgets shows the first figure."""
    import ipywidgets
    from IPython.display import display

    picture = ipywidgets.Image(format="png")

    def redraw(_: object = None) -> None:
        picture.value = plots.as_png(draw(**{name: slider.value for name, slider in sliders.items()}))

    for name, slider in sliders.items():
        slider.description, slider.continuous_update = name, False
        slider.observe(redraw, "value")
    redraw()
    box = ipywidgets.VBox([*sliders.values(), picture])
    view = {"version_major": 2, "version_minor": 0, "model_id": box.model_id}  # The same in ipywidgets 7 and 8.
    display({WIDGET_VIEW: view, "image/png": bytes(picture.value), "text/plain": "A figure with sliders"}, raw=True)
    return box
