"""On a user's data, controlnet/ is the model to use."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import finish, follow, lines, photographs, run, same_weights, weights
from safetensors.torch import load_file, save_file

from cpo.errors import UserError
from cpo.miniature import FOLDER
from cpo.runtime import runs
from cpo.training.validation import Candidate

SMALL = "--task canny --tiny --sampler-steps 3 --resolution 32"
GUIDED = f"{SMALL} --objective guided --data photos --batch-size 4 --val-limit 8"
START = FOLDER / "controlnet-canny/diffusion_pytorch_model.safetensors"


@pytest.fixture(autouse=True)
def photos(in_scratch_folder):
    photographs("photos", range(40))


def chosen(out="out"):
    return json.loads(Path(out, "validation/candidates.json").read_text())["known"]["result"]


def test_the_result_is_the_best_checkpoint_within_budget_and_other_pictures_score_it(capsys):
    run("train", f"{GUIDED} --steps 9 --val-every 3 --keep 3 --save-every 3 --fid-budget 9 --colour-budget None")
    best = max(lines("out/validation.jsonl")[1:], key=lambda row: row["score"])
    assert (chosen()["step"], chosen()["blend"]) == (best["step"], 1)
    assert same_weights("out", f"out/checkpoint-{best['step']}") and same_weights("out", "out/best")

    results = follow(capsys.readouterr().out.splitlines()[-1])
    assert results["protocol"]["left_out_as_seen"] == best["prompts"] and results["protocol"]["prompts"] >= 2
    tried = {(row["control_scale"], row["control_side"]) for row in results["rows"]}
    assert tried == {(scale, side) for scale in (1, 1.5, 2) for side in ("both", "prompted")}


def test_a_checkpoint_over_budget_is_blended_with_the_start():
    flags = f"{GUIDED} --steps 6 --fid-budget 9"
    shift = lines(run("train", f"{flags} --colour-budget None", "free") / "validation.jsonl")[-1]["colour_shift"]
    run("train", f"{flags} --colour-budget {0.7 * shift}")
    blend, start, last = chosen()["blend"], load_file(START), weights("free")
    assert 0 < blend < 1 and not lines("out/validation.jsonl")[-1]["within_budget"]
    torch.testing.assert_close(
        weights("out"), {name: (1 - blend) * start[name].float() + blend * last[name] for name in last}
    )
    assert f"blend {blend:g}" in Path("out/controlnet/README.md").read_text()


@pytest.mark.parametrize("pictures", [40, 5])
def test_a_ruinous_run_stops_early_and_publishes_nothing(pictures, capsys):
    """Five pictures are too few to hold any out."""
    flags = f"{GUIDED} --data {photographs('some', range(pictures))} --lr 0.3 --steps 50 --val-every 2 --save-every 2"
    for _ in range(2):  # The same command again does not go on.
        with pytest.raises(UserError, match="was left alone"):
            run("train", flags)
        assert len(lines("out/log.jsonl")) <= 6 and not Path("out/controlnet").exists()
    assert "does only harm" in capsys.readouterr().out


def test_a_run_without_a_clear_gain_says_so(capsys):
    run("train", f"{GUIDED} --steps 1 --lr 1e-7")
    assert "There is no clear gain" in capsys.readouterr().out and weights("out")


def test_a_gross_loss_is_clear_on_two_pictures():
    def scored(*scores):
        return Candidate(0, 1.0, {}, dict(zip("ab", scores, strict=True)), [0, 0, 0])

    assert scored(47, 7).is_clearly_worse(scored(48, 48))  # Its interval reaches far above zero.
    assert not scored(49, 45).is_clearly_worse(scored(48, 48))


@pytest.mark.slow
def test_the_choice_is_the_same_after_resuming_and_on_two_ranks():
    flags = f"{GUIDED} --val-every 2 --fid-budget 9 --colour-budget None"
    run("train", f"{flags} --steps 2", "resumed"), run("train", f"{flags} --steps 4", "resumed")
    assert same_weights(run("train", f"{flags} --steps 4"), "resumed")
    finish("train", f"{flags} --steps 4", "two", 2)
    assert runs.read_settings(Path("two"))["lr"] == runs.read_settings(Path("out"))["lr"]
    assert chosen("two")["values"] == pytest.approx(chosen()["values"], rel=0.02)


def test_a_finished_run_without_checkpoints_is_not_started_again():
    flags = f"{GUIDED} --lr 1e-5 --fid-budget 9"
    run("train", f"{flags} --steps 2")
    shutil.rmtree("out/checkpoint-2"), shutil.copytree("out", "before")
    with pytest.raises(UserError, match="checkpoints are gone.*--controlnet out/controlnet"):
        run("train", f"{flags} --steps 3")
    assert same_weights("out/best", "before/best") and lines("out/log.jsonl") == lines("before/log.jsonl")


def test_the_measured_learning_rate_makes_the_step_that_it_promises(plugins):
    Path("my.py").write_text(
        "from cpo.stages import loss, train\n"
        "def watched(models, batch, s):\n"
        "    x_t, c = batch.noisy(models.backbone), batch.condition\n"
        "    (now,), (start,) = models.policy((x_t, c)), models.reference((x_t, c))\n"
        "    effect = loss.denoising_error(start, models.reference.without_control(x_t, c))\n"
        "    return train.guided(models, batch, s) | {'change': loss.denoising_error(now, start), 'effect': effect}\n"
        "train.OBJECTIVES['watched'] = train.Objective(watched, ('images',), (), step_size=0.05)\n"
    )
    flags = f"{SMALL} --plugin my.py --objective watched --anchor 0 --data photos --steps 2 --val-data none"
    _, second = lines(run("train", flags) / "log.jsonl")
    assert (second["change"] / second["effect"]) ** 0.5 == pytest.approx(0.05, rel=0.35)


def test_a_controlnet_without_an_effect_has_no_rate_to_measure():
    shutil.copytree(START.parent, "blind")
    zeroed = {name: w * ("controlnet_" not in name) for name, w in load_file(START).items()}
    save_file(zeroed, Path("blind", START.name))
    with pytest.raises(UserError, match="has no effect.*--objective diffusion"):
        run("train", f"{GUIDED} --controlnet blind")
