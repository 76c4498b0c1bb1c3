"""Each notebook runs, and runs again with each of its knobs turned."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import pytest
from helpers import ROOT, free_port, install

import cpo
from cpo.errors import UserError

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
KNOB = re.compile(r"^(\w+) = .*  # Knob: try (.*)$", re.MULTILINE)
DRAW = """
import ipywidgets
from cpo import plots
from cpo.notebook import with_sliders


def draw(slope):
    figure, ((axes,),) = plots.figure(1, 1, (1, 1))
    axes.plot([0, 1, 2], [0, slope, 1])
    return figure
"""
SLIDERS = "sliders = with_sliders(draw, slope=ipywidgets.FloatSlider(1, max=3))"
MOVE_SLIDERS = """
for slider in sliders.values():
    slider.value = slider.options[-1] if hasattr(slider, "options") else slider.value / 2
"""


def figures(cell):
    return [output["data"]["image/png"] for output in cell.get("outputs", []) if "image/png" in output.get("data", {})]


def read(path):
    import nbformat

    return nbformat.read(path, 4)


def execute(cells, folder=".", **options):
    """Run the cells in a kernel, save the notebook, and open it again."""
    import nbclient
    import nbformat

    notebook = nbformat.v4.new_notebook(cells=cells)
    client = nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}})
    client.store_widget_state = False  # As JupyterLab saves by default.
    client.allow_errors = options.pop("allow_errors", False)
    nbformat.write(client.execute(**options), "saved.ipynb")
    return read("saved.ipynb").cells


def code(*sources):
    from nbformat.v4 import new_code_cell

    return [new_code_cell(source) for source in sources]


def shown(cell):
    outputs = cell.get("outputs", [])
    return "".join(output.get("text", "") + output.get("data", {}).get("text/markdown", "") for output in outputs)


def links(path):
    """Relative to the project's folder, and without their anchors."""
    text = "\n".join(cell.source for cell in read(path).cells if cell.cell_type == "markdown")
    targets = re.findall(r"\]\((?!http)([^)#\s]+\.\w+)[^)]*\)", text)
    return [os.path.normpath(f"notebooks/{target}") for target in targets]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_saved_figures_show_without_a_kernel(path):
    cells, text = read(path).cells, path.read_text()
    assert path.stat().st_size < 2e6 and any(KNOB.search(cell.source) for cell in cells)
    assert all(figures(cell) for cell in cells if "with_sliders(" in cell.source or KNOB.search(cell.source))
    assert not re.search("jupyter.widget|/tmp/|Next: |stderr", text)
    assert links(path) and all((ROOT / link).is_file() for link in links(path))


def test_a_model_is_not_measured_on_another_tasks_data():
    with pytest.raises(UserError, match="follows pose, not canny"):
        cpo.measure_variance(task="canny", controlnet="miniature:controlnet-pose", out="out")
    trained = cpo.train(task="pose", tiny=True, steps=1, batch_size=2, val_data="none", out="trained")
    with pytest.raises(UserError, match="follows pose, not canny"):
        cpo.measure_variance(task="canny", controlnet=trained.controlnet, out="out")


@pytest.mark.slow
def test_links_open_from_the_server_that_make_starts():
    (words,) = re.findall(r"\$\(BIN\)/jupyter (.*)", (ROOT / "Makefile").read_text())
    port, private = free_port(), {f"JUPYTER_{name}_DIR": os.path.abspath(name) for name in ("CONFIG", "RUNTIME")}
    options = f"--no-browser --allow-root --ip=127.0.0.1 --port={port} --IdentityProvider.token=test".split()
    jupyter = Path(sys.executable).with_name("jupyter")
    server = subprocess.Popen([jupyter, *words.split(), *options], cwd=ROOT, env=os.environ | private)

    def opened(link):
        for _ in range(120):
            try:
                url = f"http://127.0.0.1:{port}/api/contents/{link}?token=test&content=0"
                return json.load(build_opener(ProxyHandler({})).open(url))["path"]
            except URLError as error:
                assert isinstance(error.reason, ConnectionRefusedError), link
                time.sleep(0.5)

    try:
        every = sorted({link for path in NOTEBOOKS for link in links(path)})
        assert "loss.py" in every and [opened(link) for link in every] == every
    finally:
        server.terminate()
        server.wait()


@pytest.mark.slow
def test_what_a_kernel_shows_and_saves():
    stage = 'import cpo; made = cpo.curate(task="canny", tiny=True, limit=4, sampler_steps={}, out=cpo.scratch())'
    cells = code(DRAW + SLIDERS, SLIDERS, MOVE_SLIDERS, *map(stage.format, (1, 0)))
    still, moved, _, curated, wrong = execute(cells, env=os.environ | {"PYTHONPATH": str(ROOT)}, allow_errors=True)

    assert len(figures(still)) == len(figures(moved)) == 1 and figures(still) != figures(moved)
    assert not any(
        "widget" in kind for output in moved.outputs if figures({"outputs": [output]}) for kind in output.data
    )
    assert "curating: 100%" in shown(curated) and re.search(r"\| 4 +\| 1 ", shown(curated))
    assert not re.search(r"Next|train\.py|cpo-\w{8}", shown(curated))
    (error,) = wrong.outputs
    assert len(error.traceback) == 1 and error.traceback[0].startswith("Error: sampler_steps ")


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_with_the_installed_package_and_every_knob_turned(path, request):
    cells, pairs = read(path).cells, []
    for position, cell in enumerate(cells.copy()):  # Afterwards, as a student would.
        if cell.cell_type == "code" and KNOB.search(cell.source):
            pairs.append((position, len(cells)))
            cells += code(KNOB.sub(r"\1 = \2", cell.source))
    if any("with_sliders(" in cell.source for cell in cells):
        cells += code(MOVE_SLIDERS)

    os.mkdir("class")
    if "flowers.fetch" in path.read_text():
        Path("class/flowers").symlink_to(request.getfixturevalue("real") / "flowers")
    done = execute(cells, "class", env=install(ROOT))  # Raises if a cell, or one of its asserts, fails.
    for first, again in pairs:
        assert figures(done[again]) and figures(done[again]) != figures(done[first])
    assert not any("Traceback" in shown(cell) for cell in done)  # As a slider's error would be shown.
