"""The fingerprint of data follows its contents, and neither its name nor its files' times."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import data, photographs, rows, run

from cpo.data import contents
from cpo.errors import UserError
from cpo.miniature import scenes

FLAGS = "--task canny --tiny --sampler-steps 1 --data photos"


def fingerprint(name):
    return contents.fingerprints(data(name), {})


@pytest.fixture
def sampled(monkeypatch):
    """A table of six rows, of which only rows 0 and 3 are read."""
    monkeypatch.setattr(contents, "STRETCHES", 2)
    monkeypatch.setattr(contents, "MOST_ROWS", 1)
    photographs("photos", range(6), captions=False)
    Path("photos/metadata.csv").write_text("image,text\n" + "".join(f"{i:03}.png,red {i}\n" for i in range(6)))


def test_large_data_is_the_same_under_any_name_and_in_a_copy(sampled):
    shutil.copytree("photos", "else/where", copy_function=shutil.copyfile)
    Path("link").symlink_to("photos")
    for name in ("photos/", "./photos", Path("photos").resolve(), "photos/metadata.csv", "link", "else/where"):
        assert fingerprint(name) == fingerprint("photos")


def test_changes_outside_the_sample_are_noticed(sampled, monkeypatch):
    read, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.name) or read_bytes(path))
    first = fingerprint("photos")
    assert [name for name in read if name.endswith(".png")] == ["000.png", "003.png"]
    scenes.scene("test", 0)["image"].save("photos/005.png")
    second = fingerprint("photos")
    table = Path("photos/metadata.csv")
    table.write_text(table.read_text().replace("red 4", "tan 4"))
    assert first != second != fingerprint("photos")


def test_the_scenes_splits_differ():
    assert fingerprint("scenes-4:train") != fingerprint("scenes-4:test")


def test_an_added_photograph_is_named_as_the_cause():
    photographs("photos", range(2))
    run("curate", FLAGS)
    photographs("photos", [2])
    with pytest.raises(UserError, match="photos has 3 rows to use, but had 2"):
        run("curate", FLAGS)


def test_an_earlier_releases_fingerprint_is_unchecked(capsys):
    photographs("photos", range(3))
    path = run("curate", f"{FLAGS} --limit 2") / "settings.json"
    saved = json.loads(path.read_text())
    del saved[contents.KEY]
    path.write_text(json.dumps(saved | {"data_fingerprint": "0" * 16, "data_contents": {"2": "0" * 16}}))
    assert len(rows(run("curate", FLAGS))) == 3
    assert "unchecked whether the data has changed" in capsys.readouterr().out
    assert list(json.loads(path.read_text())[contents.KEY]) == ["3"]
