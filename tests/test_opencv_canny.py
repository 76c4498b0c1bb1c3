"""OpenCV's Canny as detector and judge, and the warning about edge maps that another detector made."""

import io
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import CPU, common, lines, photographs, results, rows, run
from PIL import Image

from cpo import presets
from cpo.errors import UserError

OPENCV = "opencv:100,200"
CURATE = "--task canny --tiny --sampler-steps 2 --hold-out 0 --data own"
EVALUATE = "--task canny --tiny --sampler-steps 2 --fid-model none --clip-model none --data own"


def edges(file, low=100, high=200):
    """As diffusers' documentation makes them."""
    return cv2.Canny(np.array(Image.open(file).convert("RGB")), low, high)


def with_stored_maps(draw=edges):
    photographs("own/images", range(4))
    Path("own/canny").mkdir()
    for path in Path("own/images").glob("*.png"):
        Image.fromarray(draw(path)).save(f"own/canny/{path.name}")


def test_curated_winners_are_opencvs_edges():
    photographs("own", range(4))
    curated = rows(run("curate", f"{CURATE} --detector opencv:50,150"))
    assert len(curated) == 4
    for row in curated:
        winner = np.array(Image.open(io.BytesIO(row["winner"]["bytes"])).convert("L"))
        assert winner.any() and np.array_equal(winner, edges(io.BytesIO(row["image"]["bytes"]), 50, 150))


def test_the_score_is_the_f1_of_opencvs_edges(capsys):
    with_stored_maps()
    run("evaluate", f"{EVALUATE} --export given")
    photographs("theirs", range(4, 8), captions=False)
    names = [line["outputs"][0] for line in lines("given/prompts.jsonl")]
    expected = []
    for name, real, other in zip(names, range(4), sorted(Path("theirs").iterdir()), strict=True):
        wanted = edges(f"own/images/{real:03}.png") > 0
        Image.blend(Image.open(f"own/images/{real:03}.png"), Image.open(other), 0.3).save(other)
        found = edges(other.rename(f"theirs/{name}")) > 0
        expected.append(200 * (wanted & found).sum() / (wanted.sum() + found.sum()))
    capsys.readouterr()

    out = run("evaluate", f"{EVALUATE} --judge {OPENCV} --generated theirs --controlnet")
    assert results(out)["oracle"] == 100 and results(out)["protocol"]["opencv_version"] == cv2.__version__
    assert 5 < np.mean(expected) < 95 and results(out)["rows"][0]["score"] == pytest.approx(np.mean(expected))
    assert "disagree" not in capsys.readouterr().out


def test_stored_maps_from_opencv_are_recognised(capsys):
    with_stored_maps()
    oracle = results(run("evaluate", EVALUATE))["oracle"]
    said = capsys.readouterr().out
    assert f"disagree with --judge kornia:0.1,0.2: by it, the first 4 real images score F1 {oracle:.0f} " in said
    assert f"give --detector {OPENCV} --judge {OPENCV}" in said

    run("curate", CURATE, "kornia")
    assert "stored edge maps disagree with --detector kornia" in capsys.readouterr().out
    run("curate", f"{CURATE} --detector {OPENCV}", "opencv")
    assert "disagree" not in capsys.readouterr().out


def test_stored_maps_of_unknown_making(capsys):
    with_stored_maps(lambda path: cv2.dilate(edges(path), np.ones((2, 2))))
    run("curate", CURATE)
    assert "detect them anew with --condition-column none" in capsys.readouterr().out
    run("curate", f"{CURATE} --condition-column none", "anew")
    assert "disagree" not in capsys.readouterr().out


def test_a_detector_that_is_not_the_judge(capsys):
    photographs("own", range(4))
    run("evaluate", f"{EVALUATE} --detector {OPENCV} --judge kornia:0.1,0.2")
    assert f"The edge maps of --detector {OPENCV} disagree with --judge kornia" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["opencv", "opencv:0.1,0.2", "opencv:200,100", "kornia:100,200", "cv2:100,200"])
def test_wrong_thresholds_are_refused(name):
    with pytest.raises(UserError, match=f"'{name}' is no Canny detector.*{OPENCV}"):
        presets.task(common("canny"), CPU).model(name)
