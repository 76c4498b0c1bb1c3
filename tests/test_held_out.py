"""Pictures are held out by what they are, and a model is never scored on one that trained or chose it."""

import csv
import io
import json
import os
import shutil
from pathlib import Path

import imagehash
import numpy as np
import pytest
from helpers import data, follow, lines, photographs, results, rows, run, settings
from PIL import Image, ImageEnhance, ImageOps

from cpo.data import held_out_data, hold_out
from cpo.data.formats import origin
from cpo.errors import UserError
from cpo.miniature import FOLDER, scenes
from cpo.runtime import seen

SHARED = "--task canny --tiny --sampler-steps 1"
SHORT = "--steps 2 --batch-size 2 --val-limit 4 --lr 1e-4"
PLAIN = f"{SHARED} {SHORT} --objective diffusion"
CPO = f"{SHORT} --beta 100 --margin 0.1"  # Measuring these would take most of a test's time.
QUARTER = "--hold-out 0.25"


def ids(source, **options):
    opened = data(source, **options)
    return [opened.parse(index).id for index in range(opened.count)]


def numbers(names):
    """Which scenes these files show."""
    return {int(name.split("/")[-1][:3]) for name in names}


def next_command(capsys):
    return capsys.readouterr().out.splitlines()[-1]


def scored(command):
    protocol = follow(f"{command} --cfg 2 --control-scale 1 --control-side both --fid-model none")["protocol"]
    return protocol["data"], protocol["prompts"], protocol["left_out_as_seen"]


def compressed(picture):
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=60)
    return Image.open(buffer)


EDITS = {
    "-bright": lambda picture: ImageEnhance.Brightness(picture).enhance(1.3),
    "-mirrored": ImageOps.mirror,
    "-saved": compressed,
    "-resized": lambda picture: picture.resize((100, 80)),
}


def augment(folder, edits=EDITS):
    for path in list(Path(folder).glob("???.png")):
        for suffix, edit in edits.items():
            edit(Image.open(path)).save(path.with_stem(path.stem + suffix))


def validation_of(flags):
    s = settings("train", f"{SHARED} --objective diffusion {flags} --out out")
    opened = data(s.data, share=s.hold_out)
    validation = held_out_data.for_validation(s, opened)
    chosen = [validation.parse(index).id for index in range(validation.count)] if validation else None
    return chosen, held_out_data.for_scoring(s, opened)


# The line between the two sides


def test_the_two_sides_part_the_data_at_about_the_share():
    photographs("photos", range(400), captions=False)
    kept, held = ids("photos", share=0.1), ids("photos:held-out")
    assert sorted(kept + held) == ids("photos")
    assert abs(len(held) - 40) <= 3 * (400 * 0.1 * 0.9) ** 0.5
    assert ids("photos", share=0.1, limit=12) == kept[:12] and ids("photos:held-out", limit=20) == held[:20]
    assert set(held) < set(ids("photos:held-out-0.2"))


def test_adding_removing_and_renaming_moves_no_other_picture():
    held = numbers(ids(photographs("all", range(90)) + ":held-out-0.25"))
    for seed in range(4):
        chosen = np.random.default_rng(seed).permutation(90)[:50].tolist()
        Path(f"some-{seed}").mkdir()
        for place, number in enumerate(chosen):
            shutil.copy(f"all/{number:03}.png", f"some-{seed}/{place:03}.png")
        assert {chosen[place] for place in numbers(ids(f"some-{seed}:held-out-0.25"))} == held & set(chosen)


@pytest.mark.parametrize("limit", [None, 100])
def test_edited_copies_stay_with_their_picture(limit):
    augment(photographs("photos", range(40), captions=False))
    kept, held = ids("photos", share=0.25, limit=limit), ids("photos:held-out-0.25", limit=limit)
    assert len(held) == 5 * len(numbers(held)) > 0 and not numbers(held) & numbers(kept)


def test_brightened_and_mirrored_copies_move_nothing_whatever_their_names():
    held = numbers(ids(photographs("photos", range(80), captions=False) + ":held-out-0.25"))
    augment("photos", {suffix: EDITS[suffix] for suffix in ("-bright", "-mirrored")})  # They sort first.
    assert numbers(ids("photos:held-out-0.25")) == held


def test_real_photographs_and_their_copies(real):
    Path("photos").mkdir()
    for number, path in enumerate(sorted((real / "photos").rglob("*.jpg"))[:40]):
        Image.open(path).convert("RGB").reduce(2).save(f"photos/{number:03}.png", compress_level=1)
    augment("photos")
    opened = data("photos")
    twin, _ = hold_out.pictures(opened.source, "image", opened.rows, "darkest")
    shown = {(int(opened.row(row)["id"][:3]), group) for row, group in enumerate(twin)}
    assert len(shown) == len(set(twin)) == 40


def test_the_hash_is_imagehashs():
    opened = data(photographs("photos", [0]))
    bits = np.unpackbits(hold_out.look(opened.source, "image", 0).hashes[0].view(np.uint8))
    np.testing.assert_array_equal(bits, imagehash.phash(Image.open("photos/000.png"), 16).hash.ravel())


def test_pictures_are_hashed_once_and_with_a_limit_only_the_first(monkeypatch):
    Path("photos").mkdir()
    for number in range(150):  # Files of one size, so that only their names and times tell them apart.
        scenes.scene("tuning", number)["image"].save(f"photos/{number:03}.bmp")
    looked, look = [], hold_out.look
    monkeypatch.setattr(hold_out, "look", lambda *arguments: looked.append(1) or look(*arguments))
    assert data("photos", share=0.1, limit=9).count == 9 and len(looked) == 40
    held = ids("photos:held-out")
    assert data("photos", share=0.2).count < 150 and len(looked) == 40 + 150
    os.rename(f"photos/{held[0]}", "photos/last.bmp")
    assert ids("photos:held-out") == [*held[1:], "last.bmp"]


def test_a_broken_file_is_never_held_out():
    held = ids(photographs("photos", range(30)) + ":held-out-0.5")
    Path("photos/000a.png").write_bytes(b"broken")
    assert ids("photos:held-out-0.5") == held


def test_format_2_held_out_one_row_of_each_block():
    assert np.flatnonzero(hold_out.by_row(24, 0.25)).tolist() == [2, 5, 8, 12, 19, 23]


# Who gets the held-out pictures


def test_validation_takes_half_of_them_and_no_more_than_its_limit():
    held = ids(photographs("photos", range(60)) + ":held-out-0.25")
    chosen, scoring = validation_of(f"--data photos {QUARTER}")
    assert len(chosen) == len(held) // 2 and set(chosen) < set(held)
    assert scoring == {"data": "photos:held-out-0.25"}
    assert len(validation_of(f"--data photos {QUARTER} --val-limit 3")[0]) == 3


def test_a_validation_split_is_halved_unless_there_is_a_test_split():
    photographs("photos/train", range(30)), photographs("photos/val", range(30, 37))
    assert len(ids("photos", share=0.1)) == 30
    chosen, scoring = validation_of("--data photos")
    assert (len(chosen), scoring) == (3, {"data": "photos:validation"})
    photographs("photos/test", range(40, 42))
    chosen, scoring = validation_of("--data photos")
    assert (len(chosen), scoring) == (7, {"data": "photos:test"})


def test_a_handful_gives_up_none():
    assert len(ids(photographs("photos", range(19)), share=0.1)) == 19
    run("curate", f"{SHARED} --data photos --limit 2")
    assert validation_of("--data photos") == validation_of("--data out") == (None, None)
    with pytest.raises(UserError, match="carries no held-out pictures"):
        data("out:held-out")


@pytest.mark.slow
def test_from_a_folder_to_an_honest_score(capsys):
    Path("my.py").write_text("")
    flags = f"--detector kornia:0.15,0.3 --judge kornia:0.15,0.3 --resolution 32 --plugin my.py {QUARTER}"
    held = ids(photographs("a b", range(30)) + ":held-out-0.25")
    trained_on = {row["id"] for row in rows(run("curate", f"{SHARED} {flags} --data 'a b'"))}
    assert trained_on == set(ids("a b")) - set(held) and ids("out:held-out") == held

    trained, half = follow(f"{next_command(capsys)} {CPO}"), len(held) // 2
    assert (trained.validation[0]["data"], trained.validation[0]["prompts"]) == ("out:held-out", half)
    assert scored(next_command(capsys)) == ("out:held-out", len(held) - half, half)

    shutil.copytree("a b", "copy")
    scoring = f"{SHARED} --data copy --controlnet start {trained.controlnet}"
    protocol = results(run("evaluate", scoring, "scores"))["protocol"]
    assert (protocol["prompts"], protocol["left_out_as_seen"]) == (len(held) - half, len(trained_on) + half)
    protocol = results(run("evaluate", scoring.replace("copy", "copy:train"), "on-purpose"))["protocol"]
    assert (protocol["prompts"], protocol["scored_though_seen"]) == (30, len(trained_on) + half)
    with pytest.raises(UserError, match="trained or chosen on"):
        run("evaluate", scoring.replace("copy", photographs("few", sorted(numbers(trained_on))[:3])), "none")


@pytest.mark.slow
def test_five_captions_a_picture(capsys):
    held = ids(photographs("photos", range(16), captions=False) + ":held-out-0.25")
    with open("table.csv", "w", newline="") as file:
        captioned = [(f"photos/{number:03}.png", f"caption {n}") for n in range(5) for number in range(16)]
        csv.writer(file).writerows([("image", "caption"), *captioned])
    assert len(rows(run("curate", f"{SHARED} --data table.csv {QUARTER}"))) == 5 * (16 - len(held))
    half = len(held) // 2
    assert follow(f"{next_command(capsys)} {CPO}").validation[0]["prompts"] == half
    assert scored(next_command(capsys)) == ("out:held-out", 5 * (len(held) - half), 5 * half)


def test_copies_of_a_picture_that_chose_the_model_do_not_score_it(capsys):
    augment(photographs("photos", range(16), captions=False))
    held = numbers(ids("photos:held-out-0.25"))
    half = len(held) // 2
    assert lines(run("train", f"{PLAIN} --data photos {QUARTER}") / "validation.jsonl")[0]["prompts"] == half
    assert scored(next_command(capsys)) == ("photos:held-out-0.25", 5 * (len(held) - half), 5 * half)


def test_a_third_is_named_exactly(capsys):
    run("train", f"{PLAIN} --data {photographs('photos', range(20))} --hold-out {1 / 3!r}")
    name, prompts, left_out = scored(next_command(capsys))
    assert hold_out.parse(name).held_out == 1 / 3 and prompts + left_out == 20 - len(ids("photos", share=1 / 3))


def test_the_training_folder_as_validation_data():
    held = ids(photographs("photos", range(20)) + ":held-out-0.25")
    assert len(validation_of(f"--data photos {QUARTER} --val-data photos/")[0]) == len(held) // 2
    shutil.copytree("photos", "copy")
    with pytest.raises(UserError, match="Every row of the validation data.*is trained on"):
        run("train", f"{PLAIN} --data photos --val-data copy --hold-out 0")


@pytest.mark.slow
def test_a_model_trained_on_from_a_chosen_one_is_scored_on_the_same_pictures(capsys):
    flags = f"{PLAIN} --data {photographs('photos', range(20))} {QUARTER}"
    run("train", flags, "first")
    first = scored(next_command(capsys))
    run("train", f"{flags} --controlnet first/best/controlnet")
    assert scored(next_command(capsys)) == first


# Data that changes or moves


@pytest.mark.slow
def test_a_photograph_added_after_curating(capsys):
    held = ids(photographs("photos", range(1, 21)) + ":held-out-0.25")
    run("curate", f"{SHARED} --data photos {QUARTER}", "curated")
    run("train", f"{SHARED} {CPO} --data curated")
    photographs("photos", [0])
    assert [name for name in ids("photos:held-out-0.25") if name != "000.png"] == held
    run("train", f"{SHARED} {CPO} --data curated --steps 3")
    assert scored(next_command(capsys))[1] == len(held) - len(held) // 2
    photographs("photos", range(21, 25))
    with pytest.raises(UserError, match=r"has \d+ rows to use, but had \d+"):
        run("curate", f"{SHARED} --data photos", "curated")


def test_curated_data_is_moved_without_its_source(capsys, monkeypatch):
    held = ids(photographs("photos", range(20)) + ":held-out-0.25")
    shutil.move(run("curate", f"{SHARED} --data photos {QUARTER}"), "elsewhere/moved")
    shutil.rmtree("photos"), monkeypatch.chdir("elsewhere")
    first, *_ = lines(run("train", f"{SHARED} {CPO} --data moved") / "validation.jsonl")
    assert (first["data"], first["prompts"]) == ("moved:held-out", len(held) // 2)
    assert scored(next_command(capsys))[1] == len(held) - len(held) // 2


def assert_same_examples(carried, source):
    for a, b in zip(carried.examples(range(carried.count)), source.examples(range(source.count)), strict=True):
        assert (a.prompt, a.key) == (b.prompt, b.key) and a.prompt
        np.testing.assert_array_equal(a.c, b.c)


@pytest.mark.parametrize("task", ["pose", "ade20k"])
def test_carried_rows_keep_their_captions_and_labels(task):
    column, records = data("scenes:test", task).task.column, []
    for index, split in enumerate(["train", "train", "val", "val", "val", "test", "test"]):
        photographs("photos", [index], captions=False)
        label = scenes.scene("tuning", index)[column]
        if task == "ade20k":
            Image.fromarray(label).save(label := f"photos/{index}-map.png")
        records.append({"image": f"photos/{index:03}.png", "words": f"no. {index}", "mine": label, "split": split})
    Path("table.jsonl").write_text("\n".join(json.dumps(one, default=lambda array: array.tolist()) for one in records))
    flags = "--data table.jsonl --condition-column mine --prompt-column words"
    run("curate", f"--task {task} --tiny --sampler-steps 1 {flags}")
    for ours, theirs in (("held-out", "validation"), ("test", "test")):
        source = data(f"table.jsonl:{theirs}", task, condition_column="mine", prompt_column="words")
        assert_same_examples(data(f"out:{ours}", task), source)


def test_carried_coco_records(real):
    name = real / "coco_keypoints/person_keypoints.json"
    run("curate", f"--task pose --tiny --sampler-steps 1 --data {name} --hold-out 0.5")
    assert_same_examples(data("out:held-out", "pose"), data(f"{name}:held-out-0.5", "pose"))


@pytest.mark.parametrize(("stage", "flags", "more"), [("curate", SHARED, "--limit"), ("train", PLAIN, "--steps")])
def test_the_same_data_under_another_name_is_continued(stage, flags, more):
    shutil.copytree(photographs("trip", range(12)), "shoot-10:30")
    for count, name in enumerate(["trip", "trip/", "shoot-10:30", Path("trip").resolve()], 2):
        run(stage, f"{flags} {QUARTER} --data {name} {more} {count}")
    assert len(rows("out") or lines("out/log.jsonl")) == 5
    with pytest.raises(UserError, match="changed inputs|rows to use"):
        run(stage, f"{flags} {QUARTER} --data {photographs('other', range(20, 32))} {more} 6")


def test_a_colon_in_a_folders_name(capsys):
    run("train", f"{PLAIN} --data {photographs('shoot-10:30', range(20))} {QUARTER}")
    assert scored(next_command(capsys))[0] == "shoot-10:30:held-out-0.25"


# What a model remembers, and what is shared


@pytest.mark.slow
def test_a_model_remembers_what_its_start_and_dpos_conditions_came_from():
    photographs("first", range(3)), photographs("second", range(3, 6)), photographs("all", range(8))
    run("curate", f"{SHARED} --objective dpo --candidates 2 --data first", "pairs")
    run("train", f"{SHARED} {SHORT} --objective dpo --beta 100 --data pairs --val-data none", "one")
    run("train", f"{PLAIN} --data second --controlnet one/checkpoint-2/controlnet --val-data none", "two")
    assert results(run("evaluate", f"{SHARED} --data all --controlnet two/controlnet"))["protocol"]["prompts"] == 2


def test_large_data_is_remembered_as_it_is_met():
    run("train", f"{SHARED} --objective diffusion --data scenes-600:tuning --steps 2 --batch-size 5 --val-data none")
    assert len(seen.by("out/controlnet").trained) == 10


def test_the_folder_that_is_uploaded_holds_no_keys_of_pictures():
    run("train", f"{PLAIN} --data {photographs('photos', range(3))}")
    for folder in ("out/controlnet", "out/best/controlnet"):
        assert set(os.listdir(folder)) == {"README.md", "config.json", "diffusion_pytorch_model.safetensors"}
        assert len(seen.by(f"{folder}/diffusion_pytorch_model.safetensors").trained) == 3


def test_curated_data_names_no_folder():
    photographs("secret-disk/secret-shoot/secret-day", range(12))
    Path("secret-disk/secret-out").mkdir()
    os.symlink("secret-disk/secret-shoot", "secret-link"), os.symlink("secret-disk/secret-out", "secret-result")
    os.symlink(FOLDER / "stable-diffusion", "secret-base"), os.symlink(FOLDER / "controlnet-canny", "secret-net")
    Path("secret-disk/my.py").write_text("")
    models = "--base-model secret-base --controlnet secret-net --plugin secret-disk/my.py"
    out = run("curate", f"{SHARED} {models} --data {Path('secret-link').absolute()} --hold-out 0.5", "secret-result")
    assert (out / "held-out.zip").exists()
    for path in out.iterdir():
        assert b"secret" not in path.read_bytes() and os.getcwd().encode() not in path.read_bytes(), path
    names = [row["id"] for row in rows(out)] + ids(f"{out}:held-out")
    assert numbers(names) == set(range(12)) and "secret" not in "".join(names)
    with pytest.raises(UserError, match="curated for --resolution 64"):  # Its base model is still recognised.
        run("train", f"{SHARED} {models} --data {out} --resolution 32")


def test_triplets_need_the_base_model_that_made_them_unless_another_is_chosen():
    run("curate", f"{SHARED} --base-model miniature:photos --data {photographs('photos', range(2))}", "triplets")
    flags = f"{SHARED} {CPO} --data triplets --val-data none"
    for more in ("", "--backbone sd15"):
        with pytest.raises(UserError, match="curated for --base-model miniature:photos, but this run is for miniature"):
            run("train", f"{flags} {more}")
    assert len(lines(run("train", f"{flags} --base-model miniature:stable-diffusion") / "log.jsonl")) == 2


def test_flux_takes_the_triplets_of_stable_diffusion():
    made_with = settings("curate", "--task canny").values()
    origin.check(
        "triplets", made_with, settings("train", "--task canny --backbone flux --controlnet mine --resolution 1024")
    )
    with pytest.raises(UserError, match="curated for --resolution 512"):
        origin.check("triplets", made_with, settings("train", "--task canny --resolution 1024"))
