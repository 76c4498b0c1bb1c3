"""The recipes of docs/extending.md, by the routes that users take."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, code_blocks, command, follow, free_port, lines, results, rows, run, settings

from cpo import images
from cpo.errors import UserError

INTERFACE, TASK, DETECTOR, OBJECTIVE, PER_PIXEL, OWN_LOSERS, BACKBONE = code_blocks("extending.md")
pytestmark = pytest.mark.usefixtures("plugins")


def plugin(code, name="my.py"):
    Path(name).write_text(code)
    return f"--plugin {name}"


@pytest.mark.slow
def test_the_python_interface(capsys):
    names = {}
    exec(INTERFACE, names)
    assert [picture.shape for picture in names["pictures"]] == [(64, 64, 3)] * 4
    assert all(60 < score < 90 for score in names["model"].score(names["examples"], names["pictures"]))
    assert names["curated"].pairs == 32 and len(names["trained"].log) == 10
    assert names["results"]["rows"][1]["difference"] > 0

    own = names["model"].example(names["examples"][0].original, names["examples"][0].prompt)
    assert np.abs(names["model"].generate([own])[0].astype(int) - names["pictures"][0]).max() <= 1
    with pytest.raises(UserError, match="no settings.*learning_rate"):
        names["cpo"].train(tiny=True, learning_rate=1)


@pytest.mark.slow
def test_the_new_task_learns_on_the_miniature(capsys):
    run("curate", f"{plugin(TASK)} --task brightness --tiny --limit 64", "triplets")
    trained = follow(capsys.readouterr().out.splitlines()[-1] + " --steps 30 --val-limit 16")
    assert trained.log[0]["alpha_r"] == pytest.approx(1)
    found = follow(capsys.readouterr().out.splitlines()[-1] + " --limit 32")
    assert found["oracle"] == 0 and found["rows"][1]["error_reduction_ci"][0] > 0


def test_a_new_task_inherits_no_triplets_and_no_controlnet():
    flags = f"{plugin(TASK)} --task brightness"
    with pytest.raises(UserError, match="No 'start' ControlNet.*--controlnet new"):
        settings("train", flags)
    assert settings("train", f"{flags} --controlnet mine").data == "runs/brightness/curate-cpo"
    with pytest.raises(UserError, match="curate.* --task brightness --plugin my.py --tiny"):
        run("train", f"{flags} --tiny")
    with pytest.raises(UserError, match="curated for --task canny"):
        run("train", f"{flags} --tiny --data miniature:pairs/canny/cpo-0")


@pytest.mark.slow
def test_a_new_control_type_from_nothing():
    plugin(TASK, "brightness.py")
    (commands,) = code_blocks("extending.md", "bash")
    *_, found = map(follow, commands.splitlines())
    assert found["rows"][1]["error_reduction_ci"][0] > 0


def test_the_new_detector():
    flags = f"{plugin(DETECTOR)} --task canny --tiny --sampler-steps 2 --limit 2"
    ours, usual = rows(run("curate", f"{flags} --detector sobel")), rows(run("curate", flags, "usual"))
    edges = [np.asarray(images.decode(made[0]["winner"])).mean() for made in (ours, usual)]
    assert edges[0] > 1.2 * edges[1] > 0  # Sobel's are not thinned.
    assert results(run("evaluate", f"{flags} --detector sobel --judge sobel", "scores"))["oracle"] == 100


def test_the_new_objective_has_cpos_data_and_rates():
    for size in ("", "--tiny"):
        ipo, cpo = (settings("train", f"{plugin(OBJECTIVE)} {size} --objective {name}") for name in ("ipo", "cpo"))
        assert (ipo.data, ipo.lr, ipo.steps, ipo.target) == (cpo.data, cpo.lr, cpo.steps, 0.01)


@pytest.mark.slow
def test_it_trains_under_torchrun_with_its_own_flag():
    flags = f"{plugin(OBJECTIVE)} --tiny --objective ipo --target 0.02 --reg-weight 0 --steps 8 --val-data none"
    launch = ["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    done = command(
        "-m", "torch.distributed.run", *launch, ROOT / "train.py", *f"{flags} --device cpu --out out".split()
    )
    assert done.returncode == 0, done.stderr
    log = lines("out/log.jsonl")
    assert log[0]["loss"] == pytest.approx(0.02 / 4, rel=1e-3) and log[-1]["loss"] < log[0]["loss"]
    assert json.loads(Path("out/settings.json").read_text())["target"] == 0.02
    with pytest.raises(UserError, match="target was 0.02"):
        run("train", flags.replace("0.02", "0.03"))
    plugin(OBJECTIVE.replace("square", "abs"))
    with pytest.raises(UserError, match="plugin_my_sha256 was"):
        run("train", flags)


def test_the_loss_on_per_pixel_errors_is_cpos_where_the_conditions_differ_everywhere():
    flags = "--tiny --task canny --steps 1 --val-data none --regulariser shared"
    cpo = lines(run("train", flags, "cpo") / "log.jsonl")[0]
    local = lines(run("train", f"{flags} {plugin(PER_PIXEL)} --objective local", "local") / "log.jsonl")[0]
    assert 1.2 * cpo["d_theta"] < local["d_theta"] < 0.5 * cpo["d_theta"] and local["d_theta"] != cpo["d_theta"]
    everywhere = plugin(PER_PIXEL.replace("c_w != c_l", "c_w == c_w"))
    same = lines(run("train", f"{flags} {everywhere} --objective local") / "log.jsonl")[0]
    assert [same["d_theta"], same["loss"]] == pytest.approx([cpo["d_theta"], cpo["loss"]], rel=1e-3)


def test_an_objective_that_makes_its_own_losers_is_measured_on_them():
    flags = "--tiny --task canny --objective shifted --steps 3 --val-data none --resolution 32"
    log = lines(run("train", f"{plugin(OWN_LOSERS)} {flags}") / "log.jsonl")
    assert log[0]["alpha_r"] == pytest.approx(1) and 0.3 * log[0]["r"] < -log[0]["d_theta"] < 2 * log[0]["r"]
    assert json.loads(Path("out/settings.json").read_text())["automatic"] == ["lr", "beta", "margin", "anchor"]

    silent = OWN_LOSERS.replace("return train.cpo(", "return {'loss': train.cpo(").replace(", s)\n", ", s)['loss']}\n")
    with pytest.raises(UserError, match="--beta cannot be measured.*d_theta"):
        run("train", f"{plugin(silent)} {flags}", "silent")


def test_a_plugin_does_not_undo_an_edited_stage():
    edited = (ROOT / "train.py").read_text().replace("cpo=Objective(cpo)", "cpo=Objective(cpo, recipe={'steps': 7})")
    Path("edited.py").write_text(edited)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = command("edited.py", *plugin(OBJECTIVE).split(), "--dry-run", env=environment)
    assert json.loads(done.stdout)["steps"] == 7


def test_the_new_backbone():
    flags = f"{plugin(BACKBONE)} --tiny --objective diffusion --steps 1 --batch-size 64 --val-data none"
    noisy, usual = (lines(run("train", f"{flags} --backbone {name}", name) / "log.jsonl") for name in ("noisy", "sd15"))
    assert noisy[0]["loss"] < 0.7 * usual[0]["loss"]  # The noise is easier to find where there is more of it.


def test_a_missing_plugin():
    with pytest.raises(UserError, match="--plugin absent.py does not exist"):
        settings("train", "--plugin absent.py")
