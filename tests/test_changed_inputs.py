"""Stored work is never combined with changed inputs."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import data, lines, photographs, rows, run
from safetensors.torch import load_file, save_file

from cpo.errors import UserError
from cpo.miniature import FOLDER, scenes

SHARED = "--task canny --tiny --sampler-steps 1"
STAGES = {
    "curate": SHARED,
    "train": f"{SHARED} --objective diffusion --steps 1 --batch-size 2 --val-data none",
}


def table(count=3):
    photographs("photos", range(count), captions=False)
    Path("table.csv").write_text("image,text\n" + "".join(f"photos/{i:03}.png,red\n" for i in range(count)))
    return "table.csv"


def alter(file):
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file({name: 1.01 * tensor if tensor.is_floating_point() else tensor for name, tensor in weights.items()}, file)


@pytest.mark.parametrize("stage", STAGES)
def test_a_tables_picture_is_replaced(stage):
    flags = f"{STAGES[stage]} --data {table()}"
    run(stage, flags)
    scenes.scene("test", 0)["image"].save("photos/001.png")
    with pytest.raises(UserError, match="data_sha256 was"):
        run(stage, flags)


@pytest.mark.parametrize("stage", STAGES)
def test_the_base_model_is_replaced_in_place(stage):
    shutil.copytree(FOLDER / "stable-diffusion", "base")
    flags = f"{STAGES[stage]} --data scenes-2:train --base-model base"
    run(stage, flags)
    alter("base/unet/diffusion_pytorch_model.safetensors")
    with pytest.raises(UserError, match="base_model_s"):
        run(stage, flags)


def test_the_detector_is_replaced_in_place():
    shutil.copytree(FOLDER / "pose-detector", "detector")
    flags = "--tiny --sampler-steps 1 --detector detector"
    run("curate", f"{flags} --limit 2")
    alter("detector/diffusion_pytorch_model.safetensors")
    with pytest.raises(UserError, match="detector_sha256 was"):
        run("curate", f"{flags} --limit 4")


def test_a_caption_is_edited_to_the_same_length_before_the_limit_is_raised():
    flags = f"{SHARED} --data {photographs('photos', range(4))}"
    run("curate", f"{flags} --limit 2")
    caption = Path("photos/000.txt")
    caption.write_text(caption.read_text()[::-1])
    with pytest.raises(UserError, match="data_sha256 was"):
        run("curate", flags)


def test_a_copy_of_the_work_continues():
    os.mkdir("here"), os.chdir("here")
    flags = f"{SHARED} --data {table()}"
    run("curate", f"{flags} --limit 2")
    shutil.copytree(".", "../there", copy_function=shutil.copyfile), os.chdir("../there")
    assert len(rows(run("curate", flags))) == 3


def test_training_keeps_its_limit():
    run("train", "--tiny --steps 1 --batch-size 2 --val-data none --limit 4")
    with pytest.raises(UserError, match="limit was 4 and is now None"):
        run("train", "--tiny --steps 1 --batch-size 2 --val-data none")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--task pose", "--task canny"),
        ("--resolution 32", "--resolution 64"),
        ("--detector kornia:0.2,0.4", "--detector kornia:0.1,0.2"),
        ("--crop", "--crop False"),
    ],
)
def test_triplets_hold_only_for_the_settings_that_drew_them(flags, cause):
    run("curate", f"{SHARED} --limit 2", "curated")
    shutil.copy("curated/train-000000.parquet", "moved.parquet")
    for source in ("curated", "'curated/*.parquet'", "moved.parquet"):
        with pytest.raises(UserError, match=f"curated for {cause}"):
            run("train", f"{SHARED} --data {source} {flags}")


def test_outputs_inside_the_data_do_not_change_it():
    flags = f"{SHARED} --data {photographs('photos', range(3))}"
    run("evaluate", f"{flags} --export photos/inputs")
    for _ in range(2):
        assert len(rows(run("curate", flags, "photos/runs/curated"))) == 3
        run("evaluate", flags, "photos/scores")
    assert len(lines("photos/inputs/prompts.jsonl")) == data("photos").count == 3
    with pytest.raises(UserError, match="Choose an empty folder"):
        run("curate", flags, "photos")
