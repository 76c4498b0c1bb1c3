"""Several control scales and sides in one evaluation, the quality budget, and the closing sentence."""

import csv
import json
import re
import shutil
from pathlib import Path

import cv2
import diffusers
import numpy as np
import pytest
from helpers import data, lines, photographs, results, run, settings
from PIL import Image

import cpo
from cpo.errors import UserError
from cpo.evaluation import figures, verdict
from cpo.metrics import bootstrap
from cpo.miniature import FOLDER

SMALL = "--tiny --task canny --sampler-steps 3 --clip-model none"


def amplified(factor, folder):
    """The starting ControlNet with its output multiplied: what --control-scale gives with no training."""
    net = diffusers.ControlNetModel.from_pretrained(FOLDER / "controlnet-canny")
    for parameter in [*net.controlnet_down_blocks.parameters(), *net.controlnet_mid_block.parameters()]:
        parameter.data *= factor
    net.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    models = f"--controlnet start {amplified(2, folder / 'double')} --labels start double"
    free = "--cfg 1 2 --control-scale 0.5 1 --control-side both prompted"
    return run("evaluate", f"{SMALL} --data {photographs(folder / 'photos', range(3))} {models} {free}", folder / "out")


def by_setting(found):
    return {(row["label"], row["cfg"], row["control_scale"], row["control_side"]): row for row in found["rows"]}


def test_each_row_is_what_that_setting_gives_alone(grid):
    rows = by_setting(results(grid))
    assert len(rows) == 16
    setting = {"cfg": 2, "control_scale": 0.5, "control_side": "prompted"}
    model = cpo.load(task="canny", tiny=True, sampler_steps=3, data=grid.parent / "photos", **setting)
    examples = model.examples(3)
    alone = np.mean(model.score(examples, model.generate(examples)))
    assert rows["start", 2, 0.5, "prompted"]["score"] == pytest.approx(alone)
    assert rows["start", 2, 0.5, "both"]["score"] != pytest.approx(alone, abs=0.5)
    for side in ("both", "prompted"):
        assert rows["double", 2, 0.5, side]["score"] == pytest.approx(rows["start", 2, 1, side]["score"], abs=0.1)


def test_differences_are_from_the_first_model_at_that_cfg_with_its_first_scale_and_side(grid):
    rows = by_setting(results(grid))
    for (_, cfg, *_), row in rows.items():
        assert row["difference"] == pytest.approx(row["score"] - rows["start", cfg, 0.5, "both"]["score"])


def test_at_cfg_1_the_sides_share_their_images(grid):
    rows = by_setting(results(grid))
    assert rows["start", 1, 1, "prompted"] == rows["start", 1, 1, "both"] | {"control_side": "prompted"}
    assert len(list(grid.glob("images/*"))) == 12


def test_a_report_on_a_users_data_has_no_paper_and_no_empty_column_and_ends_with_the_sentence(grid):
    text = (grid / "results.md").read_text()
    header = next(line for line in text.splitlines() if line.startswith("| model"))
    titles = ["model", "CFG", "scale", "side", "F1", "difference", "error reduction, %", "FID", "colour shift"]
    assert [cell.strip() for cell in header.strip("|").split("|")] == [*titles, "budget"]
    assert "paper" not in text and text.splitlines()[-1] == results(grid)["conclusion"][0]
    assert "its best setting tried" in text.splitlines()[-1] and "no free setting" not in text


def test_the_figure_has_every_row_with_its_interval(grid):
    found = results(grid)
    canvas = figures.tradeoff(data("scenes:test").task, found)
    for axes, cfg in zip(canvas.axes, (1, 2), strict=True):
        drawn = [bars.get_segments()[0].flatten().tolist() for bars in axes.collections]
        rows = [row for row in found["rows"] if row["cfg"] == cfg]
        assert sorted(drawn) == sorted([r["fid"], r["score_ci"][0], r["fid"], r["score_ci"][1]] for r in rows)
    assert (grid / "tradeoff.pdf").read_bytes().startswith(b"%PDF")
    assert Image.open(grid / "samples.png").width < 1700  # Each model's first and best setting, not all sixteen.


def test_a_gain_that_a_free_setting_also_gives_is_not_one(capsys):
    flags = f"{SMALL} --fid-model none --limit 8 --controlnet {amplified(0.5, 'half')} start"
    assert results(run("evaluate", flags))["verdicts"][1]["outcome"] == "gain"
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("Prefer start at CFG 2, scale 1, both sides, which beats half")
    assert re.search("no free setting.*--control-scale 1 1.5 2 --control-side both prompted.$", last)

    found = results(run("evaluate", f"{flags} --control-scale 1 2 4"))
    assert capsys.readouterr().out.splitlines()[-1].startswith("Prefer half at CFG 2, scale 4, both sides (its best")
    assert found["verdicts"][1]["difference"] == pytest.approx(0, abs=0.1)


def test_magenta_images_are_no_gain_however_well_they_follow(capsys):
    flags = f"{SMALL} --fid-model none --data {photographs('photos', range(4))}"
    run("evaluate", f"{flags} --export inputs")
    Path("magenta").mkdir()
    for row in lines("inputs/prompts.jsonl"):
        pixels = np.array(Image.open(f"photos/{row['id']}")) + [30, -15, 0]  # About as bright, so edges stay.
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"magenta/{row['outputs'][0]}")
    found = results(run("evaluate", f"{flags} --generated magenta"))
    start, magenta = found["rows"]
    assert magenta["difference_ci"][0] > 0 and found["verdicts"][1]["outcome"] == "over budget"
    assert re.match("Prefer start .* to magenta, .* budget .colour", capsys.readouterr().out.splitlines()[-1])

    def mean_lab(paths):
        pictures = [np.array(Image.open(path), np.float32) / 255 for path in paths]
        return np.mean([cv2.cvtColor(one, cv2.COLOR_RGB2Lab) for one in pictures], axis=(0, 1, 2))

    shift = np.linalg.norm(mean_lab(Path("magenta").iterdir()) - mean_lab(Path("out").glob("images/*/*.png")))
    assert (start["colour_shift"], magenta["colour_shift"]) == pytest.approx((0, shift), abs=0.2)
    allowed = results(run("evaluate", f"{flags} --generated magenta --colour-budget {shift + 1}"))
    assert allowed["verdicts"][1]["outcome"] == "gain"


@pytest.mark.parametrize(
    ("tuned", "outcome", "row", "difference"),
    [
        ([(20, 10.0, 0), (15, 10.5, 6)], "gain", 4, -5),  # The budget's own limits are within it.
        ([(22, 10.0, 0), (10, 10.6, 0)], "loss", 3, 2),
        ([(20, 10.0, 0), (10, 10.0, 6.1)], "unresolved", 3, 0),
        ([(12, 11.0, 0), (10, 10.0, 7)], "over budget", 4, -10),
        ([(12, 11.0, 0), (10, 10.6, 0)], "trade", 4, -10),
        ([(22, 11.0, 0), (25, 10.6, 0)], "over budget", 3, 2),
    ],
)
def test_the_verdict_on_a_score_where_lower_is_better(tuned, outcome, row, difference):
    """Rows are (RMSE, FID, colour shift). The start's best is its second: the third is over the budget."""
    table = [(30, 10.0, 0), (20, 10.4, 2), (5, 12.0, 2), *tuned]
    rows = [{"label": "start" if i < 3 else "tuned", "fid": r[1], "colour_shift": r[2]} for i, r in enumerate(table)]
    s = settings("evaluate", "")
    for one in rows:
        one["over_budget"] = verdict.over_budget(one, rows[0], s)
    weights, rng = bootstrap.weights(50, 0), np.random.default_rng(0)
    by_prompt = [rmse + np.linspace(-30, 30, 50) + rng.permutation(np.linspace(-1, 1, 50)) for rmse, *_ in table]
    resampled = [weights @ errors / weights.sum(1) for errors in by_prompt]
    start, found = verdict.decide(data("scenes:test", "depth").task, rows, resampled, 50)
    assert (start["row"], found["row"], found["outcome"]) == (1, row, outcome)
    assert found["difference_ci"] == pytest.approx([difference - 0.23, difference + 0.23], abs=0.08)  # Paired.


@pytest.mark.parametrize(("stage", "sides"), [("curate", ""), ("train", ""), ("evaluate", "both")])
def test_a_backbone_without_sides_refuses_the_prompted_one(stage, sides):
    with pytest.raises(UserError, match="--backbone flux has no unprompted half"):
        settings(stage, f"--task canny --backbone flux --controlnet . --control-side {sides} prompted")


def test_names_stay_apart_and_show_no_folders(tmp_path):
    for owner, task in (("acme", "canny"), ("zenith", "pose")):
        shutil.copytree(FOLDER / f"controlnet-{task}", f"clients/{owner}/run/controlnet")
    models = f"{tmp_path}/clients/acme/run/controlnet clients/zenith/run/controlnet"
    flags = f"{SMALL} --fid-model none --data {photographs('clients/acme/photos', range(2))} --controlnet {models}"

    def published(out):
        text = "".join((out / name).read_text() for name in ("results.md", "results.csv"))
        assert not re.search("clients|acme|zenith", text + json.dumps(results(out)["conclusion"]))
        return text, [row["label"] for row in csv.DictReader((out / "results.csv").read_text().splitlines())]

    text, labels = published(run("evaluate", flags))
    assert labels == ["run/controlnet (1)", "run/controlnet (2)"] and "prompts from photos," in text
    text, labels = published(run("evaluate", f"{flags} --labels '../lr 1/2' ' =1+1'"))
    assert labels == ["../lr 1/2", "' =1+1"] and "| ../lr 1/2 " in text
