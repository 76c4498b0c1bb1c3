"""The commands as users type them: from a clone, installed, and in the docs and notebooks."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, code_blocks, command, data, follow, install, lines, results, settings
from PIL import Image

import cpo
import train
from cpo.errors import UserError
from cpo.miniature import FOLDER


def test_dry_run_prints_the_settings_and_loads_nothing():
    done = command("-X", "importtime", ROOT / "train.py", "--task", "lineart", "--lr", "1e-6", "--dry-run")
    printed = json.loads(done.stdout)
    assert (printed["batch_size"], printed["margin"], printed["lr"]) == (256, 0.05, 1e-6)
    assert not re.search(r"\| +(diffusers|transformers|datasets|matplotlib)$", done.stderr, re.MULTILINE)
    assert not list(Path().iterdir())


def test_an_error_is_one_line():
    done = command(ROOT / "curate.py", "--tiny", "--data", "./nowhere")
    assert (
        done.returncode == 1 and done.stderr.startswith("Error: './nowhere' does not") and done.stderr.count("\n") == 1
    )


@pytest.mark.parametrize("flags", ["--task poses", "--steps 0", "--lr nan", "--limit 0", "--backbone flux --task pose"])
def test_bad_flags(flags):
    with pytest.raises(UserError, match=flags.split()[0].removeprefix("--")):
        settings("train", flags)


def test_other_objectives_have_their_own_defaults():
    dpo, reward = (settings("train", f"--task lineart --objective {name}") for name in ("dpo", "reward"))
    assert (dpo.lr, dpo.batch_size, dpo.steps, dpo.warmup, dpo.prompt_dropout) == (2.048e-5, 2048, 2000, 500, 0.2)
    assert (reward.lr, reward.batch_size, reward.reward_weight) == (1e-5, 256, 10)
    assert (reward.controlnet, reward.data) == ("lllyasviel/control_v11p_sd15_lineart", "limingcv/MultiGen-20M_train")


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_the_docs_commands_parse_and_their_links_resolve(page, plugins):
    Path("brightness.py").write_text(code_blocks("extending.md")[1])
    text = page.read_text().replace("\\\n", " ")
    for stage, flags in re.findall(
        r"^(?:python|torchrun .*?) (curate|train|evaluate|loss)\.py([^#\n]*)", text, re.MULTILINE
    ):
        assert settings(stage, flags).out
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], anchor


def test_the_miniature_is_small():
    assert sum(path.stat().st_size for path in FOLDER.rglob("*") if path.is_file()) < 32e6


@pytest.mark.slow
def test_the_wheel():
    environment = install(ROOT)
    requirements = next(Path("site").glob("*/METADATA")).read_text()
    assert not re.search(r"^Requires-Dist: (jupyter|pytest|ipywidgets)[^;\n]*$", requirements, re.MULTILINE)
    code = "import cpo.stages.train; print(cpo.load(tiny=True).s.task, cpo.stages.train.__file__)"
    task, file = command("-c", code, env=environment).stdout.split()
    assert task == "pose" and Path(file).is_relative_to(Path("site").resolve())

    Path("my.py").write_text(code_blocks("extending.md")[3])
    flags = "--plugin my.py --objective ipo --target 0.04 --reg-weight 0 --tiny --steps 1 --val-limit 2 --out out"
    done = command("site/bin/cpo", "train", *flags.split(), env=environment)
    assert done.stdout.splitlines()[-1].startswith("Next: cpo evaluate"), done.stderr
    assert lines("out/log.jsonl")[0]["loss"] == pytest.approx(0.01, rel=1e-3)


@pytest.mark.slow
def test_three_stages_on_photographs_from_the_wheel(real):
    environment = install(ROOT)
    line = f"cpo curate --task canny --tiny --data {real / 'photos'}"
    for more in ([], ["--steps", 20], []):
        done = command("site/bin/cpo", *shlex.split(line)[1:], *more, env=environment)
        assert done.returncode == 0, done.stderr
        line = done.stdout.splitlines()[-1].removeprefix("Next: ")
    found = results("runs/canny-tiny/cpo/evaluation")
    protocol = found["protocol"]  # Half of the held-out photographs chose the model.
    assert protocol["prompts"] - protocol["left_out_as_seen"] in (0, 1) and protocol["prompts"] >= 7
    assert len(found["rows"]) == 12 and all(10 < row["score"] < 70 for row in found["rows"])


@pytest.mark.slow
def test_the_demo_installed_from_git_and_offline():
    environment = install(f"git+{ROOT.as_uri()}") | {"HF_HUB_OFFLINE": "1"}
    done = command("site/bin/cpo", "demo", "--out", "demo", env=environment)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^\$ cpo (\w+)", done.stdout, re.MULTILINE) == ["curate", "train", "evaluate"]
    line = r"The error in mean OKS that CPO removed, in percent: ([\d.]+) .*samples.png$"
    printed, promised = (
        re.search(line, text, re.MULTILINE) for text in (done.stdout, (ROOT / "README.md").read_text())
    )
    assert float(printed[1]) == pytest.approx(float(promised[1]), abs=5)  # Another processor rounds otherwise.
    assert results("demo/evaluate")["rows"][1]["mean_oks_error_reduction_ci"][0] > 25


@pytest.mark.slow
def test_the_benchmarks_full_size_path_in_parts():
    """At 512 px on SD1.5's layers, as on a GPU, but with few channels."""
    sizes = [f"--{name}=1" for name in ("rounds", "steps", "images", "sampler-steps")]
    flags = ["--narrow", "--device=cpu", "--out=out", "--triplets=1", "--regulariser=fresh", *sizes]
    for part, added in (("train", "train_at_1_ratio"), ("sample", "sample_ratio"), ("commands", "evaluate_share")):
        done = command(ROOT / "benchmarks/speed.py", *flags, "--only", part)
        assert done.returncode == 0, done.stderr
        found = json.loads(Path("out/speed.json").read_text())
        assert found[added] > 0 and found["train_first_epoch_at_1"] > 0 and found["resolution"] == 512
    (printed,) = re.findall(r"^\| Sampling, images/s +\| (\S+) +\| (\S+) +\| (\S+) ", done.stdout, re.MULTILINE)
    theirs, ours, ratio = map(float, printed)
    assert ratio == pytest.approx(ours / theirs, rel=0.02) == found["sample_ratio"]


def test_a_misspelt_default_raises(plugins):
    train.OBJECTIVES["typo"] = train.Objective(train.cpo, recipe={"learning_rate": 1.0})
    with pytest.raises(TypeError, match="learning_rate"):
        settings("train", "--objective typo")


def test_the_reading_path_is_as_long_as_the_docs_say():
    text = (ROOT / "docs/extending.md").read_text().partition("Read these")[2].partition("###")[0]
    length = sum((ROOT / name).read_text().count("\n") for name in re.findall(r"\]\(\.\./(.*?)\)", text))
    assert length == pytest.approx(int(re.search(r"about ([\d,]+) lines", text)[1].replace(",", "")), rel=0.1)


@pytest.mark.slow
def test_the_page_on_your_own_controlnet(real):
    flowers = data(real / "flowers:validation")
    Path("my_photos").mkdir()
    for example in flowers.examples(range(41)):
        example.original.resize((128, 96)).save(f"my_photos/{example.index}.jpg")
        Path(f"my_photos/{example.index}.txt").write_text(example.prompt)
    Path("my_photos/40.jpg").rename("new_photo.jpg"), Path("my_photos/40.txt").unlink()
    shutil.copy(FOLDER / "controlnet-photos/diffusion_pytorch_model.safetensors", "mine.safetensors")

    small = "--tiny --base-model miniature:photos"
    guided, with_cpo, scoring = code_blocks("your_controlnet.md", "bash")
    curating, training = with_cpo.splitlines()
    quick = "--steps 20 --val-limit 16 --sampler-steps 5"
    assert follow(f"{curating} {small}").pairs == 36
    follow(f"{training} {small} {quick} --fid-budget 0.1")
    follow(f"{guided.strip()} {small} {quick} --fid-budget 0.1")
    found = follow(f"{scoring.strip()} {small} --samples 2")
    stock = {row["label"]: row for row in found["rows"] if (row["control_scale"], row["control_side"]) == (1, "both")}
    assert found["protocol"]["prompts"] == 2 and stock["after"]["difference"] > 3

    (code,) = code_blocks("your_controlnet.md")
    swaps = {
        "stable-diffusion-v1-5/stable-diffusion-v1-5": str(FOLDER / "photos"),
        "512": "64",
        "7.5": "2",
        ": 20,": ": 10,",
    }
    swaps |= {
        '"cuda"': '"cpu"',
        "float16": "float32",
        '1.0, "both"': '1.5, "prompted"',
        "edges, **": "edges, latents=noise, **",
    }
    for published, ours in swaps.items():
        assert published in code
        code = code.replace(published, ours)
    flags = {"base_model": "miniature:photos", "detector": "opencv:100,200", "controlnet": "tuned/controlnet"}
    model = cpo.load(task="canny", tiny=True, crop=True, control_scale=1.5, control_side="prompted", **flags)
    exec(code, names := {"noise": model.backbone.starting_noise([(0, 0)])})
    example, edges = model.example("new_photo.jpg", "a photo of a sunflower"), np.asarray(names["edges"])
    assert (example.c == edges).mean() > 0.95  # They are resized a little differently.
    example.condition = edges
    (ours,) = model.generate([example])
    assert np.abs(np.asarray(Image.open("result.png")).astype(int) - ours).max() <= 2
