"""CPO from Python. Keyword arguments are the commands' flags, with underscores. Nothing loads until it is called.

model = cpo.load(task="pose", tiny=True)
pictures = model.generate(model.examples(4))
"""

import atexit
import importlib
import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cpo.curation.job import Curated
    from cpo.interactive import Loaded
    from cpo.settings import Json
    from cpo.training.monitor import Trained


def load(**flags: object) -> "Loaded":
    """One ControlNet, ready to generate, with its task and data. Takes evaluate.py's flags."""
    from cpo.interactive import Loaded

    return Loaded(importlib.import_module("cpo.stages.evaluate").STAGE.settings(**flags))


def _run(name: str, stage: Any, flags: "Json") -> Any:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel"):
        return stage(**flags)
    from cpo import notebook

    return notebook.run(name, lambda: stage(**flags))


def curate(**flags: object) -> "Curated":
    return _run("curate", importlib.import_module("cpo.stages.curate").STAGE, flags)


def train(**flags: object) -> "Trained":
    return _run("train", importlib.import_module("cpo.stages.train").STAGE, flags)


def evaluate(**flags: object) -> "Json":
    """Returns what results.json holds."""
    return _run("evaluate", importlib.import_module("cpo.stages.evaluate").STAGE, flags)


def measure_variance(**flags: object) -> "Json":
    """loss.py's experiment. Returns what variance.json holds."""
    return _run("loss", importlib.import_module("cpo.stages.loss").stage(), flags)


def scratch() -> Path:
    """A new folder that is deleted when Python exits: an `out` for a notebook cell that is run again and again."""
    folder = tempfile.mkdtemp(prefix="cpo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
