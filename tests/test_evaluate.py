import hashlib
import re
import shutil
from pathlib import Path

import diffusers
import pytest
from helpers import ROOT, finish, lines, results, run
from PIL import Image

from cpo import plots, report
from cpo.errors import UserError
from cpo.miniature import FOLDER, scenes

SMALL = "--tiny --sampler-steps 3 --data scenes-7:test"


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
    assert copy | {"controlnet": "start"} == start and copy["mean_oks_error_reduction_ci"] == [0, 0]
    assert wrong["mean_oks_error_reduction"] == pytest.approx(
        100 * (wrong["mean_oks"] - start["mean_oks"]) / (found["oracles"]["mean_oks"] - start["mean_oks"])
    )
    digest = hashlib.sha256(Path("a|b$/diffusion_pytorch_model.safetensors").read_bytes()).hexdigest()
    assert found["protocol"]["controlnets"]["start"]["sha256"] == digest
    text = (out / "results.md").read_text()
    assert all(part in text for part in (r"a\|b\$", "87.98", "45.71", "This is the miniature", "sampler\\_steps is 3"))
    assert {path.name for path in out.glob("*.png")} == {"samples.png", "cfg.png", "tradeoff.png"}


def test_the_papers_own_protocol_has_no_departures():
    from dataclasses import asdict

    from helpers import settings

    protocol = asdict(settings("evaluate", "--task hed")) | {"bad_rows": [], "prompts": 100}
    assert report.departures(protocol) == []
    assert "subset" in report.departures(protocol | {"limit": 100})[0]


def test_captions_stay_text_in_plots():
    caption = r"$5 | <b> and \bad{ $6"
    figure = plots.grid([[Image.new("RGB", (64, 64))]], [caption], [caption])
    plots.save(figure, Path("grid.png"))  # As mathematics, the caption would not parse.
    assert figure.axes[0].get_yticklabels()[0].get_text() == caption


def test_a_failing_metric_costs_no_generation(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("cpo.quality.Clip.scores", lambda *_: 1 / 0)
        run("evaluate", SMALL)
    monkeypatch.setattr("cpo.backbones.base.Backbone.generate", lambda *_, **__: pytest.fail("generated again"))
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
    Path("real/000003_0.png").unlink()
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
