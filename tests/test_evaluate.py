import csv
import hashlib
import re
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
from helpers import ROOT, finish, lines, photographs, results, run, settings
from PIL import Image

from cpo import plots, presets
from cpo.errors import UserError
from cpo.evaluation import tables
from cpo.miniature import FOLDER, scenes

SMALL = "--tiny --sampler-steps 3 --data scenes-7:test"


@pytest.mark.slow
def test_seven_prompts_on_one_two_or_three_processes():
    one, two, three = (results(finish("evaluate", f"{SMALL} --batch-size 2", f"on{n}", n)) for n in (1, 2, 3))
    assert one["rows"][0]["images"] == 7 == len(list(Path("on3").glob("images/*/*.png")))
    assert one["rows"] == two["rows"] == three["rows"]


def test_the_report():
    shutil.copytree(FOLDER / "controlnet-pose", "a|b$")
    out = run("evaluate", f"{SMALL} --controlnet start 'a|b$' miniature:controlnet-canny --cfg 1 2 --samples 2")
    found = results(out)
    assert [(row["cfg"], row["images"]) for row in found["rows"]] == [(1, 14)] * 3 + [(2, 14)] * 3
    start, copy, wrong = found["rows"][3:]
    assert copy | {"controlnet": "start", "label": "start"} == start and copy["mean_oks_error_reduction_ci"] == [0, 0]
    assert wrong["mean_oks_difference"] == pytest.approx(wrong["mean_oks"] - start["mean_oks"])
    assert wrong["mean_oks_error_reduction"] == pytest.approx(
        100 * (wrong["mean_oks"] - start["mean_oks"]) / (found["oracles"]["mean_oks"] - start["mean_oks"])
    )
    digest = hashlib.sha256(Path("a|b$/diffusion_pytorch_model.safetensors").read_bytes()).hexdigest()
    assert found["protocol"]["controlnets"]["start"]["sha256"] == digest
    text = (out / "results.md").read_text()
    assert all(part in text for part in (r"a\|b\$", "87.98", "45.71", "This is the miniature", "sampler\\_steps is 3"))
    assert {path.name for path in out.glob("*.png")} == {"samples.png", "cfg.png", "tradeoff.png"}


def test_the_papers_own_protocol_has_no_departures():
    protocol = settings("evaluate", "--task hed").values() | {"bad_rows": [], "prompts": 100, "left_out_as_seen": 0}
    paper = presets.paper_protocol("hed")
    assert (paper["samples"], paper["sampler_steps"], paper["resolution"]) == (4, 20, 512)
    assert tables.departures(protocol, paper) == []
    assert "subset" in tables.departures(protocol | {"limit": 100}, paper)[0]


def test_captions_stay_text_in_plots():
    caption = r"$5 | <b> and \bad{ $6"
    figure = plots.grid([[Image.new("RGB", (64, 64))]], [caption], [caption])
    plots.save(figure, Path("grid.png"))  # As mathematics, the caption would not parse.
    assert figure.axes[0].get_yticklabels()[0].get_text() == caption


def test_a_failing_metric_costs_no_generation(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("cpo.metrics.quality.Clip.scores", lambda *_: 1 / 0)
        run("evaluate", SMALL)
    monkeypatch.setattr("cpo.models.Model.generate", lambda *_, **__: pytest.fail("generated again"))
    assert results(run("evaluate", f"{SMALL} --clip-model none"))["rows"][0]["images"] == 7


def test_retrained_weights_get_new_images():
    scores = []
    for task in ("pose", "canny"):
        shutil.copytree(FOLDER / f"controlnet-{task}", "net", dirs_exist_ok=True)
        scores.append(results(run("evaluate", f"{SMALL} --controlnet net"))["rows"][0]["mean_oks"])
    assert scores[0] > scores[1] + 10


def test_a_non_finite_image_is_never_scored():
    net = diffusers.ControlNetModel.from_pretrained(FOLDER / "controlnet-pose")
    net.conv_in.bias.data[0] = float("nan")
    net.save_pretrained("broken")
    with pytest.raises(UserError, match="not finite"):
        run("evaluate", f"{SMALL} --controlnet broken")
    assert not list(Path("out").rglob("*.png"))


def test_another_methods_images():
    run("evaluate", f"{SMALL} --task canny --export inputs")
    Path("real").mkdir()
    for index, row in enumerate(lines("inputs/prompts.jsonl")):
        assert row["prompt"] == scenes.scene("test", index)["prompt"]
        scenes.scene("test", index)["image"].save(f"real/{row['outputs'][0]}")
    found = results(run("evaluate", f"{SMALL} --task canny --generated real"))["rows"][1]
    assert (found["score"], found["error_reduction"], found["fid"]) == pytest.approx((100, 100, 0), abs=1e-6)
    next(Path("real").glob("000003_0*")).unlink()
    with pytest.raises(UserError, match="lacks.*000003_0"):
        run("evaluate", f"{SMALL} --task canny --generated real --controlnet", "other")


def test_the_docs_t2i_adapter_example(model):
    adapter = diffusers.T2IAdapter(in_channels=1, channels=[16, 16], num_res_blocks=1)
    adapter.save_pretrained("adapter")
    flags = "--task canny --data scenes-2:test --resolution 64 --samples 2 --clip-model none --fid-model none"
    run("evaluate", f"{flags} --export inputs")
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/evaluation.md").read_text(), re.DOTALL)
    small = {
        "TencentARC/t2iadapter_canny_sd15v2": "adapter",
        "stable-diffusion-v1-5/stable-diffusion-v1-5": model("sd"),
    }
    for published, ours in (small | {'"cuda"': '"cpu"', "steps=50": "steps=2"}).items():
        assert published in code
        code = code.replace(published, str(ours))
    exec(code, {})
    (row,) = results(run("evaluate", f"{flags} --generated t2i-adapter --controlnet"))["rows"]
    assert (row["controlnet"], row["images"]) == ("t2i-adapter", 4) and 0 < row["score"] < 100


def copy_photographs_as_outputs(export, folder):
    Path(folder).mkdir()
    for row in lines(f"{export}/prompts.jsonl"):
        shutil.copy(f"photos/{row['id']}", f"{folder}/{row['outputs'][0]}")


def test_images_are_never_scored_against_another_rows_condition():
    flags = f"--tiny --task canny --data {photographs('photos', range(1, 5))}"
    run("evaluate", f"{flags} --export inputs")
    copy_photographs_as_outputs("inputs", "perfect")
    assert results(run("evaluate", f"{flags} --generated perfect --controlnet"))["rows"][0]["score"] == 100
    cropped = next(Path("perfect").iterdir())
    Image.open(cropped).crop((0, 0, 64, 48)).save(cropped)
    with pytest.raises(UserError, match="do not crop"):
        run("evaluate", f"{flags} --generated perfect --controlnet")
    photographs("photos", [0])
    with pytest.raises(UserError, match="export it and generate again"):
        run("evaluate", f"{flags} --generated perfect --controlnet", "later")


def test_models_with_one_label_are_seeds(tmp_path):
    names = f"start miniature:controlnet-pose {FOLDER / 'controlnet-ade20k'}"
    found = results(run("evaluate", f"{SMALL} --task canny --controlnet {names} --labels base =other =other"))
    base, other = found["rows"]
    scores = [seed["score"] for seed in other["seeds"]]
    assert (other["score"], other["score_sd"]) == pytest.approx((np.mean(scores), abs(np.diff(scores)[0]) / 2**0.5))
    assert other["difference"] == pytest.approx(np.mean(scores) - base["score"])
    table = list(csv.DictReader(Path("out/results.csv").read_text().splitlines()))
    assert [(row["label"], row["seeds"]) for row in table] == [("base", "1"), ("'=other", "2")]
    assert [float(table[1][f"score_{end}"]) for end in ("low", "high")] == other["score_ci"]
    with pytest.raises(UserError, match="each of the 3 models"):
        run("evaluate", f"{SMALL} --controlnet {names} --labels one")


def test_any_set_of_controlnets_may_share_a_folder_and_no_path_is_published(tmp_path):
    flags = f"--tiny --task canny --sampler-steps 2 --data {photographs(tmp_path / 'photos', range(3))}"
    for name in ("pose", "ade20k"):
        found = results(run("evaluate", f"{flags} --controlnet start {FOLDER / f'controlnet-{name}'}"))
        assert found["rows"][1]["controlnet"].endswith(name)
    assert len(list(Path("out/images").iterdir())) == 3
    for file in ("results.md", "results.csv"):
        assert not re.search(f"{tmp_path.parent}|{FOLDER}", Path("out", file).read_text().replace("\\", ""))


def test_clip_needs_captions_and_fid_says_when_its_count_is_small(capsys):
    flags = f"--tiny --task canny --sampler-steps 2 --data {photographs('photos', range(3), captions=False)}"
    assert results(run("evaluate", flags))["rows"][0]["clip"] is None
    printed = capsys.readouterr().out
    assert "no CLIP score" in printed and "FID on 3 images is too small a count" in printed
    photographs("photos", [0])
    mixed, alone = (results(run("evaluate", f"{flags} --limit {count}", f"out{count}")) for count in (3, 1))
    assert mixed["rows"][0]["clip"] == pytest.approx(alone["rows"][0]["clip"], abs=0.05)
