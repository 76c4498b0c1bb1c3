"""Every file is accounted for: splits, captions and labels, wherever people put them."""

import io
import json
import os
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import data, results, rows, run
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin

from cpo import images
from cpo.data import contents
from cpo.data.formats import parquet, row_groups
from cpo.errors import UserError
from cpo.miniature import scenes
from cpo.tasks.keypoints import NAMES


def photo(index=0):
    return scenes.scene("test", index)["image"]


def put(name, content=None):
    path = Path("in", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    elif isinstance(content, dict | list):
        path.write_text(json.dumps(content))
    else:
        (content or photo()).save(path)


def put_all(names):
    for name in names.split():
        put(name, "words" if name.endswith((".txt", ".md")) else None)


def put_lines(name, records):
    put(name, "".join(json.dumps(record) + "\n" for record in records))


def put_parquet(name, prompts, row_group_size=None, **columns):
    Path("in", name).parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"image": [images.png(photo())] * len(prompts), "text": list(prompts)} | columns)
    pq.write_table(table, Path("in", name), row_group_size=row_group_size)


def read(source="in", *args, **changes):
    opened = data(source, *args, **changes)
    opened.probe()
    return list(map(opened.parse, range(opened.count)))


def stems(source="in", **changes):
    return "".join(Path(example.id).stem[-1] for example in read(source, **changes))


def prompts(source="in", **changes):
    return "".join(example.prompt or "-" for example in read(source, **changes))


# Splits


@pytest.mark.parametrize(
    "names",
    [
        "train/a.png train/b.png val/c.png README.md cover.png extras/x.png",
        "images/training/a.png images/training/b.png images/validation/c.png",
        "set/train2017/a.png set/train2017/b.png set/val2017/c.png set/test2017/d.png",
        "Train/images/a.png Train/images/b.png Valid/images/c.png",
        "cats/train/a.png dogs/train/b.png dogs/val/c.png",
        "train_images/a.png train_images/b.png val_images/c.png",
        "ADE_train_a.png ADE_train_b.png ADE_val_c.png",
        "a.png b.png val/c.png",
    ],
)
def test_splits_by_folder_and_name(names):
    put_all(names)
    assert (stems(), stems(split="validation"), stems("in:val"), stems("in:train")) == ("ab", "c", "c", "ab")
    assert contents.digest(data("in"), 1) != contents.digest(data("in:val"), 1)
    assert data("in", share=0.5).has_split("validation")
    with pytest.raises(UserError, match="no split 'nonsense'.*train, validation"):
        data("in:nonsense")


def test_splits_by_lists():
    put_all("JPEGImages/a.jpg JPEGImages/b.jpg JPEGImages/c.jpg JPEGImages/d.jpg")
    put("ImageSets/train.txt", "a\nb\n")
    put("ImageSets/val.txt", "./JPEGImages/c.jpg\n")
    assert (stems(), stems("in:val")) == ("ab", "c")
    assert data("in").describe().endswith("not used: 1 in no split")


@pytest.mark.parametrize("names", ["bus/a.png train/b.png", "train_station/a.png test_tube/b.png", "a.png test_b.png"])
def test_what_only_looks_like_a_split(names):
    put_all(names)
    assert sorted(stems()) == sorted(stems("in:train")) == sorted(stems(split="validation")) == ["a", "b"]
    with pytest.raises(UserError, match="no split 'validation'.*in:held-out"):
        data("in:validation")


def test_a_single_split_is_used_whole_and_test_stands_in_for_validation():
    put_all("val2017/a.png")
    assert stems() == "a" and data("in").source.split == "validation"
    with pytest.raises(UserError, match="no split 'train'"):
        data("in:train")
    Path("in/val2017").rename("in/test")
    put_all("train/b.png")
    assert stems(split="validation") == "a" and "split test" in data("in", split="validation").describe()


def by_column(name):
    split = ["train", "Val", "train"]
    put_all("0.png 1.png 2.png")
    records = [{"file_name": f"{i}.png", "text": "acb"[i], "split": split[i]} for i in range(3)]
    if name.endswith(".parquet"):
        put_parquet(name, "acb", split=split)
    elif name.endswith(".csv"):
        put(name, "file_name,text,split\n" + "".join(",".join(record.values()) + "\n" for record in records))
    else:
        put(name, records) if name.endswith(".json") else put_lines(name, records)


@pytest.mark.parametrize("name", ["metadata.csv", "all.jsonl", "list.json", "train.parquet"])
@pytest.mark.parametrize("limit", [None, 2])
def test_splits_by_column(name, limit):
    by_column(name)
    for source in ("in", f"in/{name}"):
        assert (prompts(source, limit=limit), prompts(f"{source}:validation", limit=limit)) == ("ab", "c")


def test_a_spreadsheets_spelling():
    put_all("a.png b.png c.png d.png")
    put("sheet.csv", "File Name,Split\na.png,Train.\nb.png, train\nc.png,trian\nd.png,\n")
    assert stems() == "ab" and data("in").describe().endswith("not used: 1 in no split, split 'trian'")


def test_splits_by_a_tables_name_or_its_pictures_folders():
    put_all("pictures/a.png pictures/b.png")
    put_lines("train.jsonl", [{"image": "pictures/a.png", "text": "a"}])
    put("val.csv", "file_name,caption\npictures/b.png,b\n")
    assert (prompts(), prompts("in:validation")) == ("a", "b")
    shutil.rmtree("in")
    put_all("train/a.png val/b.png")
    put("metadata.csv", "file_name,caption\ntrain/a.png,a\nval/b.png,b\n")
    assert (prompts(), prompts("in:validation")) == ("a", "b")


@pytest.mark.parametrize("source", ["in/pq [1]", "in/pq [1]/*.parquet"])
def test_parquet_splits_by_name(source):
    put_parquet("pq [1]/train.parquet", "ab")
    put_parquet("pq [1]/val.parquet", "c")
    put("pq [1]/README.md", "Three scenes.")
    assert (prompts(source), prompts(source, split="validation")) == ("ab", "c")
    with pytest.raises(UserError, match="no split 'test'"):
        data(f"{source}:test")


def test_the_stages_keep_to_their_splits():
    for index, split in enumerate(["train", "train", "train", "valid", "valid"]):
        put(f"images/{split}/{index}.png", photo(index))
    flags = "--task canny --tiny --data in --sampler-steps 1"
    assert [Path(row["id"]).stem for row in rows(run("curate", flags, "in/pairs"))] == ["0", "1", "2"]
    found = results(run("evaluate", f"{flags} --samples 1 --clip-model none --fid-model none", "in/scores"))
    assert found["protocol"]["prompts"] == 2 and "not used" not in data("in").describe()


# What is a photograph


@pytest.mark.parametrize(
    ("names", "is_read"),
    [
        ("images/0.png depth/0.png", True),
        ("scene/rgb/0.png scene/depth/0.png", True),
        ("holiday/0.png depth_maps/0.png", True),
        ("0.png 0_depth.png", True),
        ("images/0.png conditions/0_depth.png", True),
        ("images/0.png conditions/depth/0.png conditions/canny/0.png", True),
        ("target/0.png source/0.png", True),
        ("images/0.png whatever/0.png", False),
        ("holiday/0.png normal_maps/0.png", False),
        ("0.png 0_mask.png", False),
    ],
)
def test_a_condition_is_never_a_photograph(names, is_read):
    picture, *others = names.split()
    put(picture)
    for name in others:
        put(name, Image.new("L", (64, 64), 77 if is_read and "canny" not in name else 0))
    (example,) = read("in", "depth")
    assert example.id == picture
    if is_read:
        assert (example.label == 77).all()
    else:
        assert example.label is None and "not used: column '" in data("in", "depth").describe()


def test_any_folder_can_be_named_as_the_conditions():
    put_all("images/0.png whatever/0.png")
    assert read("in", "depth", condition_column="whatever")[0].label is not None


def test_class_folders_are_photographs():
    put_all("LICENSE.txt normal/a.jpg roses/b.jpg tulips/b.jpg")
    assert data("in").describe() == (
        "in: 3 images; 0 with a caption; 0 with a condition (all are detected); not used: LICENSE.txt"
    )


def test_a_limit_hides_no_leftovers():
    put_all("images/0.png images/1.png whatever/x.png")
    assert data("in", limit=1).describe().endswith("not used: whatever/x.png")


def test_labels_that_pair_with_nothing_stop_the_run():
    put_all("images/0.png images/1.png labels/first.png labels/1.png")
    with pytest.raises(UserError, match="labels/first.png match no picture.*images/0.png.*--condition-column none"):
        data("in", "ade20k")
    assert data("in", "ade20k", condition_column="none").count == data("in", "canny").count == 2
    put("metadata.csv", "file_name,text\nimages/0.png,a\nimages/1.png,b\n")
    with pytest.raises(UserError, match="labels/first.png match no picture"):
        data("in", "ade20k")
    put_all("labels/0.png")
    assert data("in", "ade20k").describe().endswith("2 with a condition (from 'labels'); not used: labels/first.png")


def test_a_stray_parquet_file_is_not_the_data():
    put_all("a.png b.png")
    put_parquet("old.parquet", "x")
    pq.write_table(pa.table({"caption": list("vwxyz")}), "in/statistics.parquet")
    assert stems() == "ab" and data("in").describe().endswith("not used: old.parquet, statistics.parquet")


def test_links_are_followed_once():
    put_all("a.png sub/b.png ../elsewhere/c.png")
    for link, target in {"in/loop": ".", "in/sub/up": "../..", "in/again": "sub", "in/out": "../elsewhere"}.items():
        os.symlink(target, link)
    os.symlink(".", "elsewhere/loop")
    assert [example.id for example in read()] == ["a.png", "out/c.png", "sub/b.png"]


def test_a_file_name_that_is_not_utf_8():
    put(os.fsdecode(b"caf\xe9.png"))
    (made,) = rows(run("curate", "--task canny --tiny --data in --sampler-steps 1"))
    assert made["id"] == "caf\\udce9.png"


def test_what_cannot_be_read_is_refused_with_its_cause():
    put("photos.zip", "")
    with pytest.raises(UserError, match="only photos.zip. Extract"):
        data("in")
    Path("in/a.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(UserError, match="HEIC cannot be read; convert"):
        read()


def test_a_png_with_much_metadata():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("history", "x" * 3_000_000, zip=True)
    photo().save("a.png", pnginfo=notes)
    assert images.decode(Path("a.png")).tobytes() == photo().tobytes()


# Captions and tables


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("images/0.caption", "a"),
        ("images/0.json", {"width": 64, "caption": "a"}),
        ("captions/0.txt", "a"),
        ("captions.json", {"images/0.png": "a", "images/1.png": ""}),
        ("prompt.json", '{"image": "0.png", "prompt": "a"}\n{"image": "1.png"}\n'),
    ],
)
def test_captions_are_found_and_counted(name, content):
    put_all("images/0.png images/1.png")
    put(name, content)
    assert prompts() == "a-"
    assert data("in").describe() == "in: 2 images; 1 with a caption; 0 with a condition (all are detected)"


def test_boxes_and_a_list_of_licences_are_no_captions():
    put_all("a.png b.png")
    put("a.txt", "0 0.5 0.5 0.2 0.2\n")
    put("credits.csv", "file_name,licence\na.png,CC0\n")
    assert prompts() == "--" and data("in").describe().endswith("not used: a.txt, credits.csv")


def test_a_table_speaks_for_its_own_folder_only():
    put_all("listed/a.png listed/x.png loose/b.png loose/c.png")
    put("listed/metadata.csv", "file_name,text\na.png,a\n")
    put("loose/b.txt", "b")
    assert prompts() == "ab-"
    assert data("in").describe().endswith("(all are detected); not used: listed/x.png")


def test_rival_tables_are_refused():
    put_all("a.png")
    for name in ("short.csv", "long.csv"):
        put(name, "file_name,text\na.png,a\n")
    with pytest.raises(UserError, match="several tables: long.csv, short.csv"):
        data("in")


@pytest.mark.parametrize(
    "record",
    [
        {"image": "pictures/0.png", "depth": "conditions/0.png"},
        {"target": "pictures/0.png", "source": "conditions/0.png"},
        {"source": "pictures/0.png", "control_depth": "0.png"},
        {"file_name": "pictures\\0.png", "conditioning_image_file_name": "conditions/0.png"},
        {"file_name": "pictures/0.png"},
    ],
)
def test_a_tables_conditions(record):
    put("pictures/0.png")
    put("conditions/0.png", Image.new("L", (64, 64), 77))
    put_lines("lists/all.jsonl", [record | {"text": "a", "url": "https://example.org/0.png"}])
    (example,) = read("in", "depth")
    assert (example.label == 77).all() and example.original.tobytes() == photo().tobytes()
    assert data("in", "depth").describe().startswith("in: 1 images; 1 with a caption; 1 with a condition")
    assert "not used" not in data("in", "depth").describe()


def test_a_copy_holds_the_same_and_a_replaced_picture_does_not():
    put_all("a.png b.png")
    put_lines("metadata.jsonl", [{"file_name": name, "url": f"http://x/{name}"} for name in ("a.png", "b.png")])
    shutil.copytree("in", "copy")
    assert contents.digest(data("in"), 2) == contents.digest(data("copy"), 2)
    put("b.png", photo(1))
    assert contents.digest(data("in"), 2) != contents.digest(data("copy"), 2)
    assert contents.digest(data("in"), 1) == contents.digest(data("copy"), 1)


def test_a_large_table_is_not_held_in_memory_and_a_limit_parses_less():
    put_lines("big.jsonl", ({"image": f"{i}.png", "text": f"{i} {'word ' * 400}"} for i in range(10_000)))
    tracemalloc.start()
    opened = data("in/big.jsonl")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert opened.row(9_999)["text"].startswith("9999 ") and peak < Path("in/big.jsonl").stat().st_size / 2
    with open("in/big.jsonl", "a") as file:
        file.write("never parsed")
    assert data("in/big.jsonl", limit=10).count == 10


# Shards


def test_webdataset_shards():
    Path("in").mkdir()
    for name, keys in {"train-0.tar": "ab", "train-1.tar": "c", "val-0.tar": "d"}.items():
        with tarfile.open(f"in/{name}", "w") as shard:
            for key in keys:
                depth = images.png(Image.new("L", (64, 64), ord(key)))
                for suffix, content in {"png": images.png(photo()), "depth.png": depth, "txt": key.encode()}.items():
                    member = tarfile.TarInfo(f"{key}.{suffix}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))
    assert (prompts(), prompts("in/*.tar:val"), prompts("in/train-1.tar")) == ("abc", "d", "c")
    assert [chr(example.label[0, 0]) for example in read("in", "depth")] == list("abc")


def test_parquet_is_read_in_place_unless_its_groups_are_too_large(monkeypatch):
    put_parquet("all.parquet", "abcde", row_group_size=2)
    before = set(parquet.cache_folder().parent.rglob("*.arrow"))
    monkeypatch.setattr(row_groups, "KEPT_BYTES", 1)
    assert [data("in").row(index)["text"] for index in (4, 0, 3)] == list("ead")
    assert set(parquet.cache_folder().parent.rglob("*.arrow")) == before
    monkeypatch.setattr(parquet, "LARGEST_GROUP", 1)
    assert prompts() == "abcde" and len(set(parquet.cache_folder().parent.rglob("*.arrow")) - before) == 1


def test_parquet_that_names_its_pictures():
    put_all("images/a.png images/b.png")
    pq.write_table(pa.table({"file_name": ["images/b.png", "images/a.png"], "text": ["b", "a"]}), "in/metadata.parquet")
    assert stems() == prompts() == "ba" and "not used" not in data("in").describe()


def test_curated_shards_keep_their_origin(triplets):
    shutil.copytree(triplets, "in", ignore=shutil.ignore_patterns("*.json"))
    for source in ("in", "in/*.parquet", "in/train-000000.parquet"):
        assert data(source, "pose").source.origin["task"] == "pose"
    with pytest.raises(UserError, match="curated for --task pose"):
        run("train", "--task canny --tiny --data in/*.parquet")
    other = run("curate", "--task canny --tiny --data scenes-1:train --sampler-steps 1", "other")
    shutil.copy(other / "train-000000.parquet", "in/train-000009.parquet")
    with pytest.raises(UserError, match="--task pose, but .* for canny"):
        data("in", "pose")


# Poses

JOINTS = np.array([[10 + 2 * k, 40 - k, 1] for k in range(17)], float)  # In a picture of 64 x 64.
BODY_18 = [0, 0, 6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3]
BODY_25 = [*BODY_18[:8], 0, *BODY_18[8:], *[0] * 6]


def openpose(order, scale=1.0, **canvas):
    return {"people": [{"pose_keypoints_2d": (JOINTS[order] * [scale, scale, 0.9]).ravel().tolist()}]} | canvas


def yolo(joints):
    return " ".join(map(str, [0, 0.5, 0.5, 1, 1, *joints.ravel()])) + "\n"


def coco(names, file_name="0.png"):
    joints = [JOINTS[NAMES.index(name)].tolist() if name in NAMES else [1, 1, 1] for name in names]
    return {
        "images": [{"id": 5, "file_name": file_name, "width": 64, "height": 64}],
        "annotations": [
            {"image_id": 5, "category_id": 1, "keypoints": sum(joints, [])},
            {"image_id": 5, "category_id": 2, "bbox": [0, 0, 9, 9]},
        ],
        "categories": [{"id": 1, "keypoints": [name.replace("_", " ").title() for name in names]}, {"id": 2}],
    }


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels/0.txt", yolo(JOINTS / [64, 64, 0.5])),
        ("images/0.txt", yolo(JOINTS[:, :2] / 64)),
        ("images/0_keypoints.json", openpose(BODY_25)),
        ("images/0.json", [openpose(BODY_18, 1 / 64, canvas_width=512, canvas_height=512)]),
        ("openpose/0.json", openpose(BODY_18, 2, canvas_width=128, canvas_height=128)),
        ("keypoints/0.json", [JOINTS.tolist()]),
        ("annotations/person_keypoints_default.json", coco(NAMES[::-1])),
        ("result.json", coco(["neck", *NAMES], "images/0.png")),
        ("metadata.jsonl", {"file_name": "images/0.png", "pose": openpose(BODY_18)}),
    ],
)
def test_keypoints_in_every_form(name, content):
    put("images/0.png")
    put(name, content)
    (example,) = read("in", "pose")
    np.testing.assert_allclose(example.label.keypoints, [JOINTS])
    assert example.prompt == "" and data("in", "pose").describe().endswith("1 with a condition (from 'pose')")


def people(cell):
    put("0.png")
    put("metadata.jsonl", {"file_name": "0.png", "keypoints": np.asarray(cell).tolist()})
    return read("in", "pose")[0].label.keypoints


def test_pairs_confidences_and_joints_outside_the_picture():
    np.testing.assert_array_equal(people([JOINTS[:, :2]] * 3), [JOINTS] * 3)
    guessed = JOINTS * [1, 1, 0.9]
    guessed[15], guessed[16] = (3, 3, 0.02), (30, 200, 0.9)
    np.testing.assert_array_equal(people([guessed]), [[*JOINTS[:15], [0, 0, 0], [0, 0, 0]]])
    with pytest.raises(UserError, match="joints lie outside the picture, which is 64 x 64"):
        people([JOINTS * [4, 4, 1]])
    with pytest.raises(UserError, match="not N x 17 x 3"):
        people(np.ones((17, 18, 3)))


def test_a_coco_file_with_words_for_numbers():
    put("0.png")
    put("result.json", coco(NAMES) | {"images": [{"id": 5, "file_name": "0.png", "width": "N/A", "height": 64}]})
    with pytest.raises(UserError, match="not in COCO's format.*N/A"):
        data("in", "pose")


def test_joints_of_another_skeleton_are_refused():
    put("0.png")
    put("result.json", coco([f"corner_{letter}" for letter in "abcdefghijklmnopq"]))
    with pytest.raises(UserError, match="joints that are not COCO's"):
        data("in", "pose")


def test_a_coco_folder_gives_each_task_its_own_labels():
    for split in ("train2017", "val2017"):
        put(f"{split}/0.png")
        put(f"annotations/person_keypoints_{split}.json", coco(NAMES))
        put(f"annotations/captions_{split}.json", coco(NAMES) | {"annotations": [{"image_id": 5, "caption": split}]})
        segments = {"image_id": 5, "file_name": "0.png", "segments_info": [{"id": 7 + 256 * 2, "category_id": 3}]}
        put(f"annotations/panoptic_{split}.json", coco(NAMES) | {"annotations": [segments], "categories": []})
        put(f"annotations/panoptic_{split}/0.png", Image.new("RGB", (64, 64), (7, 2, 0)))
    assert (prompts(), prompts("in:val")) == ("train2017", "val2017")
    np.testing.assert_array_equal(read("in", "pose")[0].label.keypoints, [JOINTS])
    assert (read("in:val", "cocostuff")[0].label == 3).all()


def test_a_published_skeleton_is_scored_on_but_not_curated():
    stored = images.png(Image.new("RGB", (64, 64), "red"))
    put_parquet("all.parquet", "a", pose=[[JOINTS.tolist()]], control_pose=[stored])
    (scored,), (curated,) = read("in", "pose", "validation"), read("in", "pose", "train")
    assert (scored.c == (255, 0, 0)).all()
    np.testing.assert_array_equal(scored.target.keypoints, [JOINTS])
    np.testing.assert_array_equal(curated.c, data("in", "pose").task.draw(curated.label))


# Lines and depth


def ring(scale=1):
    drawing = Image.new("L", (64 * scale, 64 * scale))
    ImageDraw.Draw(drawing).ellipse([value * scale for value in (10, 10, 50, 50)], outline=255)
    return drawing


def ink(shade):
    return Image.merge("LA", [Image.new("L", (64, 64), shade), ring()])


@pytest.mark.parametrize("task", ["canny", "hed", "lineart"])
@pytest.mark.parametrize("drawing", [ring(), ImageOps.invert(ring()), ink(0), ink(255)])
def test_lines_become_white_on_black(task, drawing):
    put("images/0.png")
    put("conditions/0.png", drawing)
    np.testing.assert_array_equal(read("in", task)[0].label, ring())


def test_a_large_canny_map_keeps_its_strokes_closed():
    put("images/0.png")
    put("conditions/0.png", ring(5))
    edges = Image.fromarray(read()[0].label).copy()
    assert np.count_nonzero(edges) < 1.5 * np.count_nonzero(ring())
    ImageDraw.floodfill(edges, (0, 0), 100)
    assert edges.getpixel((30, 30)) == 0


def test_depth_in_unknown_units_is_refused():
    put("images/0.png")
    put("depth/0.png", Image.fromarray(np.full((64, 64), 2500, np.uint16)))
    with pytest.raises(UserError, match="looks like distances.*--condition-column none"):
        read("in", "depth")
    Path("in/depth/0.png").rename("in/depth/0.npy")
    with pytest.raises(UserError, match=r"a \.npy file.*--condition-column none"):
        read("in", "depth")
    assert read("in", "depth", condition_column="none")[0].label is None


def test_real_folders(real):
    def first_line(name, task, **changes):
        return data(real / name, task, **changes).describe().removeprefix(str(real / name))

    assert first_line("flowers", "canny").startswith(", split train: 2,902 images; 2,902 with a caption; 0 with")
    assert first_line("flowers", "canny", split="validation").startswith(", split validation: 256 images")
    assert first_line("photos", "cocostuff").startswith(": 144 images; 67 with a caption; 42 with a condition")
    assert first_line("coco_keypoints", "pose").startswith(": 11 images; 11 with a caption; 9 with a condition")
    assert first_line("ade20k", "ade20k").startswith(": 2 images; 0 with a caption; 2 with a condition")
