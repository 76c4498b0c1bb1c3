"""Labels mean what their files say, and a layout that says too little is refused with the flag that settles it."""

import io
import json
import ntpath
import os
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import data, rows, run, settings
from PIL import Image, ImageCms
from test_layouts import BODY_25, JOINTS, coco, openpose, photo, prompts, put, put_all, put_lines, read, ring

import cpo
from cpo import images
from cpo.data.formats import files, folders, paths, sources, tables
from cpo.errors import UserError
from cpo.tasks import segmentation
from cpo.tasks.keypoints import NAMES

CURATE = "--tiny --sampler-steps 1 --hold-out 0"


def ids(source="in", *args, **changes):
    return [example.id for example in read(source, *args, **changes)]


def grey(level):
    return Image.new("L", (64, 64), level)


# Lists


@pytest.mark.parametrize("line", ["{}/{}.jpg", "{}/{}", "./images/{}/{}.jpg", "D:\\set\\images\\{}\\{}.jpg"])
def test_lists_are_matched_by_path(line):
    put_all(" ".join(f"images/clip{clip}/{frame}.jpg" for clip in "123" for frame in "01"))
    put("train.txt", "\n".join(line.format(f"clip{clip}", frame) for clip in "12" for frame in "01"))
    put("val.txt", "\n".join(line.format("clip3", frame) for frame in "01"))
    assert ids() == [f"images/clip{clip}/{frame}.jpg" for clip in "12" for frame in "01"]
    assert ids("in:val") == ["images/clip3/0.jpg", "images/clip3/1.jpg"]


def test_a_line_that_fits_several_pictures_is_refused():
    put_all("clip1/0.jpg clip2/0.jpg")
    put("val.txt", "0.jpg\n")
    with pytest.raises(UserError, match="'0.jpg' in val.txt may mean clip1/0.jpg, clip2/0.jpg"):
        data("in")


def test_a_picture_in_two_lists_is_not_trained_on():
    put_all("a.jpg b.jpg")
    put("train.txt", "a\nb\n"), put("test.txt", "b\n")
    assert (ids(), ids("in:test")) == (["a.jpg"], ["b.jpg"])


# Which pictures are the photographs


def test_two_folders_with_the_same_names():
    for name in "01":
        put(f"output/{name}.png"), put(f"input/{name}.png", grey(77))
    with pytest.raises(UserError, match="'input' and 'output' hold pictures with the same names.*--image-column"):
        run("curate", f"{CURATE} --task canny --data in")
    made = rows(run("curate", f"{CURATE} --task canny --data in --image-column output"))
    assert [images.decode(row["image"]).tobytes() for row in made] == [photo().tobytes()] * 2
    for flags in ({}, {"image_column": "Output"}):
        assert [example.label.max() for example in read("in", "depth", condition_column="input", **flags)] == [77, 77]
    assert len(read(condition_column="none")) == 4


def test_validation_data_takes_the_same_folder_flags(capsys):
    for index in range(4):
        for place, offset in (("first", 0), ("second", 4)):
            put(f"{place}/output/{index}.png", photo(index + offset)), put(f"{place}/input/{index}.png", ring())
    flags = "--objective diffusion --steps 1 --batch-size 2 --lr 1e-4 --image-column output --condition-column input"
    run("train", f"--tiny --task canny --sampler-steps 1 --data in/first --val-data in/second {flags}")
    assert "in/second: 4 images; 0 with a caption; 4 with a condition (from 'input')" in capsys.readouterr().out


def test_a_subfolder_with_its_parents_names():
    put_all("0.jpg 1.jpg processed/0.png processed/1.png")
    with pytest.raises(UserError, match="--condition-column processed"):
        data("in")
    assert ids(condition_column="processed") == ["0.jpg", "1.jpg"]


@pytest.mark.parametrize(
    ("names", "count"),
    [
        (" ".join(f"clip{clip}/{frame}.jpg" for clip in "1234" for frame in "01"), 8),
        ("cats/0.jpg cats/1.jpg cats/2.jpg dogs/0.jpg dogs/1.jpg", 5),
        (" ".join(f"{kind}/{name}.jpg {kind}/{name}.txt" for kind in ("cats", "dogs") for name in "01"), 4),
    ],
)
def test_numbered_frames_and_classes_are_photographs(names, count):
    put_all(names)
    assert data("in").count == count


@pytest.mark.parametrize("folder", ["", "output/"])
def test_openposes_own_output(folder):
    record = openpose(BODY_25)
    scores = record["people"][0]["pose_keypoints_2d"]
    scores[2], scores[3 * 15 + 2] = 0.06, 0.04  # The nose and the right eye.
    put_all(f"frames/0.jpg {folder or 'frames/'}0_rendered.png")
    put(f"{folder or 'frames/'}0_keypoints.json", record)
    (example,) = read("in", "pose")
    expected = JOINTS.copy()
    expected[NAMES.index("right_eye")] = 0
    assert example.id == "frames/0.jpg"
    np.testing.assert_array_equal(example.label.keypoints, [expected])


def put_tar(fields):
    """Two samples. The first field is the photograph."""
    Path("in").mkdir(exist_ok=True)
    with tarfile.open("in/0.tar", "w") as shard:
        for key in ("part/a", "part/b"):
            for field in fields.split():
                picture = photo() if field == fields.split()[0] else grey(77)
                content = f"{key[-1]}{field.removesuffix('txt')}".encode() if "txt" in field else images.png(picture)
                member = tarfile.TarInfo(f"{key}.{field}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize(
    ("fields", "flags", "caption"),
    [
        ("image.jpg depth.png txt", {}, "a"),
        ("jpg depth.png canny.png caption.txt", {}, "acaption."),
        ("photo.jpg depth.png photo.txt", {}, "aphoto."),
        ("target.jpg source.png prompt.txt", {}, "aprompt."),
        ("jpg mine.png txt long.txt", {"condition_column": "mine", "prompt_column": "long"}, "along."),
        ("jpg png txt", {"image_column": "jpg", "condition_column": "png"}, "a"),
    ],
)
def test_a_tars_samples_are_grouped_up_to_the_first_dot(fields, flags, caption):
    put_tar(fields)
    first, _ = read("in", "depth", **flags)
    assert (first.id, first.prompt) == (f"part/a.{fields.split()[0]}", caption)
    assert first.original.tobytes() == photo().tobytes() and (first.label == 77).all()


def test_a_tar_with_one_picture_a_sample_and_one_that_does_not_say_which():
    put_tar("left.jpg txt")
    assert prompts() == "ab"
    put_tar("left.jpg right.jpg")
    with pytest.raises(UserError, match="'left' and 'right' hold pictures with the same names"):
        data("in")


# Classes and joints


def put_panoptic(categories, top, bottom, name="annotations/panoptic_default"):
    picture = Image.new("RGB", (64, 64), (1, 1, 0))
    picture.paste((2, 0, 0), (0, 32, 64, 60))
    picture.paste((0, 0, 0), (0, 60, 64, 64))
    put(f"{name}/0.png", picture)
    segments = [{"id": 257, "category_id": top}, {"id": 2, "category_id": bottom}]
    content = {
        "images": [{"id": 1, "file_name": "0.jpg"}],
        "annotations": [{"image_id": 1, "file_name": "0.png", "segments_info": segments}],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
    }
    put(f"{name}.json", content)


@pytest.mark.parametrize(("task", "sky", "person"), [("ade20k", 3, 13), ("cocostuff", 120, 1)])
def test_cvats_classes_are_matched_by_name(task, sky, person):
    put("images/default/0.jpg")
    put_panoptic({1: "Sky", 2: "person", 3: "never used"}, 1, 2)
    assert read("in", task)[0].label[[0, 40, 63], 0].tolist() == [sky, person, 0]


def test_ade20k_counted_from_zero():
    put("images/validation/0.jpg")
    put_panoptic({0: "wall", 6: "road, route"}, 0, 6, "ade20k_panoptic_val")
    (made,) = rows(run("curate", f"{CURATE} --task ade20k --data in/ade20k_panoptic_val.json"))
    assert np.asarray(images.decode(made["winner"]))[[0, 40, 63], 0].tolist() == [1, 7, 0]


def test_ids_written_as_text_and_a_class_without_a_name():
    put("images/default/0.jpg")
    put_panoptic({"1": "sky", 2: "tree", 3: None}, 1, "2")
    assert read("in", "ade20k")[0].label[[0, 40], 0].tolist() == [3, 5]
    put_panoptic({1: "sky", 3: None}, 1, 3)
    with pytest.raises(UserError, match="'id 3' is not one of"):
        read("in", "ade20k")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("result.json", coco(["nsoe", *NAMES[1:]]), "joints that are not COCO's, such as .'Nsoe'"),
        ("result.json", f"// Exported\n{json.dumps(coco(NAMES))}", "result.json is not valid JSON"),
        ("metadata.csv", "file_name,text\n", "metadata.csv lists no pictures"),
    ],
)
def test_a_spoilt_file_of_labels_is_not_passed_over(name, content, message):
    put("0.png"), put(name, content)
    with pytest.raises(UserError, match=message):
        data("in", "pose")


def test_an_unknown_class_is_refused():
    put("images/default/0.jpg")
    put_panoptic({1: "background", 2: "water tower"}, 1, 2)
    with pytest.raises(UserError, match="'water tower' is not one of ade20k's classes"):
        read("in", "ade20k")


def test_the_data_sets_own_class_lists(real):
    ade20k = [line.split(",")[-1] for line in (real / "ade20k/objectInfo150.csv").read_text().splitlines()[1:]]
    panoptic = [entry["name"] for entry in json.loads((real / "photos/panoptic_categories.json").read_text())]
    assert [segmentation.class_named(name, "ade20k") for name in ade20k] == list(range(1, 151))
    assert [segmentation.class_named(name, "panoptic") for name in panoptic] == list(range(1, 134))


def test_label_studios_joints_are_read_only_where_their_order_is_known():
    def export(name, joints):
        """The numbers are in model_index order, which is COCO's, whatever the list of names says."""
        category = {"id": 1, "name": name, "supercategory": "default", "keypoints": joints, "skeleton": []}
        put("result.json", coco(NAMES, "../../media/upload/1/0.png") | {"categories": [category]})

    put("images/0.png")
    export("default", sorted(NAMES))
    with pytest.raises(UserError, match="Label Studio.*model_index order"):
        run("curate", f"{CURATE} --task pose --data in")
    export("default", NAMES)
    np.testing.assert_array_equal(read("in", "pose")[0].label.keypoints, [JOINTS])
    put("result.json", coco(sorted(NAMES)))
    np.testing.assert_array_equal(read("in", "pose")[0].label.keypoints, [JOINTS])


# Captions


@pytest.mark.parametrize(
    ("stage", "flags"),
    [
        ("curate", ""),
        ("evaluate", "--clip-model none --fid-model none"),
        ("train", "--objective diffusion --steps 1 --batch-size 2 --lr 1e-4 --val-data none"),
    ],
)
def test_cut_captions_are_counted(stage, flags, capsys):
    """The miniature reads 16 tokens, of which two mark the start and the end."""
    for index, words in enumerate([14, 15, 40, 0]):
        put(f"{index}.png", photo(index)), put(f"{index}.txt", "red " * words)
    run(stage, f"--tiny --task canny --sampler-steps 1 --data in {flags}")
    assert "in 2 of 4 rows, the caption is cut at the text encoder's 16 tokens" in capsys.readouterr().out


# Colour profiles


def swapped_profile():
    """sRGB with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_photographs_profile_is_applied_and_a_labels_is_not(mode):
    Path("in/depth").mkdir(parents=True)
    colour = Image.new("RGB", (64, 64), (204, 102, 51))
    for name in ("in/0.png", "in/depth/0.png"):
        colour.convert(mode).save(name, icc_profile=swapped_profile())
    (example,) = read("in", "depth", colour_profiles=True)
    assert example.image[0, 0] == pytest.approx([51, 102, 204], abs=1)
    assert example.original.getpixel((0, 0)) == pytest.approx([51, 102, 204], abs=1)
    assert example.label[0, 0] == colour.convert("L").getpixel((0, 0))


def test_a_profile_is_applied_once_to_curated_data_and_a_damaged_one_is_ignored():
    Path("in").mkdir()
    for name, profile in (("a.webp", swapped_profile()), ("b.webp", b"damaged")):
        Image.new("RGB", (64, 64), (204, 102, 51)).save(f"in/{name}", icc_profile=profile, lossless=True)
    a, b = cpo.load(task="canny", tiny=True, data=run("curate", f"{CURATE} --task canny --data in")).examples(2)
    assert a.image[0, 0] == pytest.approx([51, 102, 204], abs=1) and b.image[0, 0].tolist() == [204, 102, 51]


@pytest.mark.parametrize("stage", ["curate", "train", "evaluate"])
def test_profiles_are_ignored_on_the_papers_data_only(stage):
    put("0.png")
    assert settings(stage, "--data in").colour_profiles and not settings(stage, "").colour_profiles


# Paths from other machines


@pytest.mark.parametrize("root", ["D:\\sets\\train\\", "\\\\server\\share\\", "/home/ada/train/"])
@pytest.mark.parametrize("flags", [{}, {"image_dir": "in/images"}])
def test_absolute_paths_from_another_machine(root, flags):
    put("images/a/0.png"), put("images/0.png", photo(1)), put("depth/a/0.png", grey(77))
    put_lines("list.jsonl", [{"image": f"{root}images\\a\\0.png", "depth": f"{root}depth\\a\\0.png", "text": "a"}])
    (example,) = read("in/list.jsonl", "depth", **flags)
    assert example.original.tobytes() == photo().tobytes() and (example.label == 77).all()
    assert not data("in/list.jsonl", **flags).source.splits


def test_a_missing_condition_is_not_taken_from_the_photographs():
    put("images/0.png")
    put_lines("list.jsonl", [{"image": "D:\\images\\0.png", "depth": "D:\\depth\\0.png"}])
    with pytest.raises(UserError, match="cannot read 0.png"):
        read("in/list.jsonl", "depth", image_dir="in/images")


def test_windows_path_rules(monkeypatch):
    """The readers get Windows' os.path, so each path that they make absolute comes back with backslashes."""
    windows = SimpleNamespace(**vars(os) | {"path": ntpath, "sep": "\\"})
    for module in (files, folders, paths, sources, tables):
        monkeypatch.setattr(module, "os", windows)
    put("images/a/0.png"), put("depth/a/0.png", grey(77))
    put("metadata.csv", "file_name,text\nimages\\a\\0.png,a\n")
    assert ntpath.abspath("in").startswith("\\") and (read("in", "depth")[0].label == 77).all()
    assert data("in", "depth").describe().endswith("1 with a caption; 1 with a condition (from 'depth')")
