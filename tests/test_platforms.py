"""What Windows, Colab and a Mac need, as far as Linux can show it."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, command, photographs, run

from cpo.commands import hints
from cpo.errors import UserError

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="It reads Linux's list of mapped files.")
def test_a_resumed_checkpoint_is_not_mapped_when_it_is_deleted(monkeypatch):
    flags = "--task canny --tiny --batch-size 2 --limit 2 --val-data none --save-every 1 --keep 1"
    run("train", f"{flags} --steps 1")
    delete, deleted, mapped = shutil.rmtree, [], []

    def rmtree(path, **options):
        deleted.extend(Path(path).rglob("*.safetensors"))
        mapped.extend(line for line in Path("/proc/self/maps").read_text().splitlines() if f"{Path.cwd()}/out" in line)
        delete(path, **options)

    monkeypatch.setattr(shutil, "rmtree", rmtree)
    run("train", f"{flags} --steps 2")
    assert deleted and not Path("out/checkpoint-1").exists() and mapped == []


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"D:\sets\kites", r"D:\sets\kites"),
        (r"C:\My Photos\it's", r'''"C:\My Photos\it's"'''),
        ("C:\\My Photos\\", r'"C:\My Photos\\"'),
        ("opencv:100,200", '"opencv:100,200"'),
        ("black&white", '"black&white"'),
        ('a "sign"', '"a ""sign"""'),
        ("", '""'),
    ],
)
def test_quoting_for_windows(monkeypatch, word, quoted):
    monkeypatch.setattr(hints, "ON_WINDOWS", True)
    assert hints.quoted(word) == quoted


def test_the_next_command_on_windows(monkeypatch, capsys):
    monkeypatch.setattr(hints, "ON_WINDOWS", True)
    flags = f"--task canny --tiny --sampler-steps 1 --data {photographs('own', range(2))} --detector opencv:100,200"
    run("curate", flags, "'my triplets'")
    line = capsys.readouterr().out.rpartition("Next: ")[2]
    assert '--data "my triplets"' in line and '--detector "opencv:100,200"' in line and "'" not in line


def test_a_macs_gpu_is_refused_with_the_remedy():
    import cpo

    with pytest.raises(UserError, match="Mac's GPU is not supported. Use --device cpu"):
        cpo.curate(task="canny", tiny=True, device="mps", out="out")


def first_cell(path):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    return "".join(next(cell for cell in cells if cell["cell_type"] == "code")["source"])


def test_every_notebook_begins_by_installing_what_is_missing():
    (beginning,) = {first_cell(path).partition("%matplotlib")[0] for path in NOTEBOOKS}
    assert "%pip install" in beginning


@pytest.mark.slow
def test_the_first_cell_installs_the_package():
    """Into ./site, from this clone. A folder named cpo, such as a clone beside the notebook, is not the package."""
    for folder in ("site", "content/cpo"):
        Path(folder).mkdir(parents=True)
    Path("content/cell.ipy").write_text(first_cell(NOTEBOOKS[0]) + "\nprint(loss.__file__)\n")
    pip = {
        "PIP_TARGET": os.path.abspath("site"),
        "PIP_NO_DEPS": "1",
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",
    }
    environment = os.environ | pip | {"PYTHONPATH": os.path.abspath("site"), "IPYTHONDIR": os.path.abspath("ipython")}
    done = command("-m", "IPython", "cell.ipy", cwd="content", env=environment, input=f"{ROOT}\n")
    assert os.path.abspath("site/cpo/stages/loss.py") in done.stdout, done.stdout + done.stderr
