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


def as_format_2(folder, rows):
    saved = json.loads((folder / "settings.json").read_text())
    del saved[contents.KEY], saved["split_rule"]
    old = {"format": 2, "data": "photos", "data_fingerprint": "0" * 16, "data_contents": {rows: "0" * 16}}
    (folder / "settings.json").write_text(json.dumps(saved | old))


def test_an_earlier_releases_fingerprint_is_unchecked(capsys):
    """Its run also goes on where a new one would be asked which of two folders has the photographs."""
    photographs("photos/cats", range(2), captions=False)
    as_format_2(run("curate", f"{FLAGS} --limit 2"), 2)
    photographs("photos/dogs", range(2), captions=False)
    with pytest.raises(UserError, match="same names"):
        run("curate", FLAGS, "new")
    assert len(rows(run("curate", FLAGS))) == 4
    assert "unchecked whether the data has changed" in capsys.readouterr().out
    assert len(rows(run("curate", FLAGS))) == 4 and "unchecked" not in capsys.readouterr().out


def test_an_earlier_releases_count_of_rows_is_checked():
    photographs("photos", range(2))
    as_format_2(run("curate", FLAGS), 3)
    with pytest.raises(UserError, match="has 2 rows to use, but had 3"):
        run("curate", FLAGS)
