"""Users' data, as people really save it."""

import io
import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
from helpers import data, results, rows, run
from PIL import Image, ImageOps

from cpo import images
from cpo.data import examples
from cpo.errors import BadRow, UserError
from cpo.miniature import scenes
from cpo.tasks.segmentation import PALETTES


def save(path, index=0, picture=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (picture or scenes.scene("test", index)["image"]).save(path, **options)


def read(source, *args, **changes):
    opened = data(source, *args, **changes)
    opened.probe()
    return list(map(opened.parse, range(opened.count)))


def prompts(source, **changes):
    return {example.id: example.prompt for example in read(source, **changes)}


def test_a_folder_with_litter_and_awkward_names():
    for name in ("a.JPG", "a.png", "sub dir/café 1.jpeg", "train/b.v2.png", "._a.jpg", ".thumbs/x.png"):
        save(f"in/{name}")
    Path("in/.DS_Store").write_bytes(b"\0"), Path("in/Thumbs.db").write_bytes(b"\0")
    Path("in/a.txt").write_bytes("\ufeffNA\r\n".encode())
    Path("in/a.png.txt").write_text("007")
    Path("in/sub dir/café 1.TXT").write_text("un café", encoding="utf-8")
    assert prompts("in") == {"a.JPG": "NA", "a.png": "007", "sub dir/café 1.jpeg": "un café", "train/b.v2.png": ""}


def test_a_users_own_settings_file_hides_nothing():
    save("in/camera/a.png"), save("in/runs/ours/preview.png")
    Path("in/settings.json").write_text("[]"), Path("in/camera/settings.json").write_text('{"format": "raw"}')
    Path("in/runs/ours/settings.json").write_text('{"format": 1, "stage": "curate"}')
    table().to_parquet("in/runs/ours/train-000000.parquet")
    assert list(prompts("in")) == ["camera/a.png"]
    with pytest.raises(UserError, match="not this stage's"):
        run("curate", "--tiny", "in")


def test_split_folders_are_kept_apart():
    save("in/train/a.png"), save("in/val/b.png")
    assert list(prompts("in")) == ["a.png"] and list(prompts("in", split="validation")) == ["b.png"]


CAPTIONS = {"a.png": "NA", "b.png": "007", "c.png": "", "d.png": "red, blue; green"}
TABLES = {
    "clean.csv": 'file_name,text\na.png,NA\nb.png,007\nc.png,\nd.png,"red, blue; green"\n',
    "excel.csv": '\ufeffFile_Name;Text\r\na.png;NA\r\n;\r\nb.png;007\r\n\r\nc.png;\r\nd.png;"red, blue; green"\r\n',
    "title.CSV": 'My pictures,\n\n"caption", "image"\nNA, a.png\n007,b.png\n,c.png\n"red, blue; green",d.png,\n',
    "tabs.tsv": "file_name\tprompt\na.png\tNA\nb.png\t007\nc.png\nd.png\tred, blue; green\n",
    "lines.jsonl": "\ufeff"
    + "\r\n\r\n".join(json.dumps({"File_Name": k, "captions": [v] if v else []}) for k, v in CAPTIONS.items()),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables(name):
    for file in CAPTIONS:
        save(f"in/{file}")
    Path("in/metadata").with_suffix(Path(name).suffix).write_bytes(TABLES[name].encode())
    assert prompts("in") == CAPTIONS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file_name,text\na.png,red, blue\n", "line 2: more cells.*double quotes"),
        (b'file_name,text\na.png,"red\nb.png,blue\n', "line 3"),
        (b"a.png,red\n", "no header.*--image-column"),
        ("file_name,text\na.png,café\n".encode("cp1252"), "Save it as UTF-8"),
        ("file_name,text\n".encode("utf-16-le"), "Save it as UTF-8"),
    ],
)
def test_ambiguous_tables_are_refused(content, message):
    Path("table.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        data("table.csv")


def table(count=5, image="image", text="text"):
    made = [scenes.scene("test", i) for i in range(count)]
    return datasets.Dataset.from_dict({image: [row["image"] for row in made], text: [row["prompt"] for row in made]})


@pytest.mark.parametrize(
    "source", ["one.parquet", "repo", "repo:train", "repo/data/train-*.parquet", "saved", "splits"]
)
@pytest.mark.parametrize("limit", [None, 3])
def test_arrow_formats(source, limit):
    table().to_parquet("one.parquet"), table().to_parquet("repo/data/train-00000-of-00001.parquet")
    table(2).to_parquet("repo/data/validation-00000-of-00001.parquet")
    table().save_to_disk("saved"), datasets.DatasetDict(train=table(), test=table(2)).save_to_disk("splits")
    found = read(source, limit=limit)
    assert [example.prompt for example in found] == list(table(limit or 5)["text"])
    np.testing.assert_array_equal(found[2].image, scenes.scene("test", 2)["image"])


def test_a_limit_reads_no_further_file():
    table(80).to_parquet("repo/data/train-00000-of-00002.parquet")
    Path("repo/data/train-00001-of-00002.parquet").write_text("never opened")
    assert len(read("repo", limit=4)) == 4


def test_column_names():
    table(image="Photo", text="words").to_parquet("in.parquet")
    with pytest.raises(UserError, match="No image column among Photo, words.*--image-column"):
        data("in.parquet")
    with pytest.raises(UserError, match="no column 'wrds'. It has: Photo, words"):
        data("in.parquet", image_column="photo", prompt_column="wrds")
    assert list(prompts("in.parquet", image_column="photo", prompt_column="words").values()) == list(table()["text"])


def test_the_published_multigen_triplets():
    shades = {"winner_canny": 255, "loser_canny": 0, "winner_hed": 200, "loser_hed": 50}
    columns = {name: [Image.new("RGB", (512, 512), (shade,) * 3)] for name, shade in shades.items()}
    datasets.Dataset.from_dict(columns | {"image": columns["loser_hed"], "prompt": ["x"]}).save_to_disk("in")
    (example,) = read("in", "hed")
    assert [np.unique(condition).tolist() for condition in (example.c, example.losing_condition)] == [[200], [50]]


def label_forms(ids):
    colours = Image.fromarray(np.uint8(PALETTES["ade20k"])[ids])
    ours, foreign = Image.fromarray(ids), Image.fromarray(ids)
    ours.putpalette(np.uint8(PALETTES["ade20k"]).tobytes())
    foreign.putpalette(np.random.default_rng(0).integers(256, size=768, dtype=np.uint8).tobytes())
    grey = Image.fromarray(ids)
    return [
        grey,
        Image.fromarray(ids.astype(np.uint16)),
        grey.convert("RGB"),
        ours,
        foreign,
        colours,
        colours.quantize(),
    ]


@pytest.mark.parametrize("form", range(7))
def test_label_maps_in_every_form_and_size(form):
    ids = scenes.scene("test", 0)["seg_map"]
    save("in/images/a.jpg", picture=Image.new("RGB", (320, 192)))
    save("in/labels/a.PNG", picture=label_forms(ids.repeat(3, 0).repeat(5, 1))[form])
    np.testing.assert_array_equal(read("in", "ade20k")[0].label, ids)
    assert set(np.unique(read("in", "ade20k", resolution=100)[0].label)) == set(np.unique(ids))
    assert read("in", "canny")[0].label is None  # Another task's labels are neither conditions nor pictures.


def test_road_or_skyscraper_when_only_the_colour_is_known():
    save("in/images/a.png"), save("in/labels/a.png", picture=Image.new("RGB", (64, 64), (140, 140, 140)))
    task, (example,) = data("in", "ade20k").task, read("in", "ade20k")
    found = [np.full((64, 64), label, np.uint8) for label in (7, 49, 8)]
    assert [task.score_one(one) for one in task.compare([example.target] * 3, found)] == [100, 100, 0]


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (Image.new("L", (64, 64), 200), "a.png: label id 200"),
        (Image.new("RGB", (64, 64), (7, 229, 230)), r"colour \(7, 229, 230\).*--snap-colours"),
        (Image.new("L", (64, 32), 1), "rotate or crop"),
    ],
)
def test_unknown_labels_are_refused(label, message):
    save("in/images/a.png"), save("in/labels/a.png", picture=label)
    with pytest.raises(UserError, match=message):
        read("in", "ade20k")
    if label.mode == "RGB":
        assert np.unique(read("in", "ade20k", snap_colours=True)[0].label).tolist() == [3]


def test_a_drawn_skeleton_is_not_silently_ignored():
    save("in/images/a.png"), save("in/conditions/a.png")
    with pytest.raises(UserError, match="--condition-column none"):
        read("in", "pose")
    assert read("in", "pose", condition_column="none")[0].label is None


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("label_is_tagged", [False, True])
def test_exif_keeps_image_and_label_aligned(orientation, label_is_tagged):
    upright = Image.fromarray(scenes.scene("test", 0)["seg_map"]).resize((64, 128), Image.Resampling.NEAREST)
    exif, undo = Image.Exif(), upright.copy()
    exif[274] = orientation
    undo.getexif()[274] = {6: 8, 8: 6}.get(orientation, orientation)
    stored = Image.fromarray(np.asarray(ImageOps.exif_transpose(undo)))
    save("in/images/a.png", picture=stored, exif=exif)
    save("in/labels/a.png", picture=stored, exif=exif) if label_is_tagged else save("in/labels/a.png", picture=upright)
    (example,) = read("in", "ade20k")
    np.testing.assert_array_equal(example.label, scenes.scene("test", 0)["seg_map"])
    assert (example.image[..., 0] == example.label).mean() > 0.85


def test_awkward_real_images(real):
    found = {example.id: example for example in read(real / "awkward")}
    portraits = [found[f"exif/Portrait_{n}.jpg"] for n in range(1, 9)]
    assert all(np.abs(e.image.astype(int) - portraits[0].image).mean() < 2 for e in portraits)
    cmyk = found["pillow/pil_sample_cmyk.jpg"].original
    assert np.array(cmyk.getpixel((0, 0))) == pytest.approx([255, 0, 0], abs=60) and max(cmyk.getpixel((99, 99))) < 30
    levels = np.asarray(Image.open(real / "awkward/pngsuite/basn0g16.png"))
    np.testing.assert_allclose(np.asarray(found["pngsuite/basn0g16.png"].original)[..., 0], levels / 257, atol=0.5)
    for name in ("basn4a08", "basn4a16", "basn6a08", "basn6a16", "tbbn3p08", "tbrn2c08"):
        assert found[f"pngsuite/{name}.png"].original.getpixel((0, 0)) == (255, 255, 255)


def test_sixteen_bit_depth_agrees_with_its_twin():
    deep = np.random.default_rng(0).integers(65536, size=(64, 64)).astype(np.uint16)
    for name, depth in (("a", deep), ("b", (deep >> 8).astype(np.uint8))):
        save(f"in/images/{name}.png"), save(f"in/conditions/{name}.png", picture=Image.fromarray(depth))
    a, b = read("in", "depth")
    assert np.abs(a.label.astype(int) - b.label).max() <= 1


def test_a_huge_image_is_refused_before_decoding(monkeypatch):
    content = images.png(Image.new("1", (9000, 9000)))
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("decoded"))
    with pytest.raises(BadRow, match="9000 x 9000 is past the limit"):
        images.decode(content)


def break_files(count, broken):
    for i in range(count):
        save(path := Path(f"in/{i:02}.jpg"), i)
        if i in broken:
            path.write_bytes(path.read_bytes()[:-200])


def test_a_truncated_image_is_named_counted_and_skipped(capsys):
    break_files(6, [2])
    out = run("curate", "--task canny --tiny --data in --sampler-steps 1")
    assert [row["id"] for row in rows(out)] == ["00.jpg", "01.jpg", "03.jpg", "04.jpg", "05.jpg"]
    assert rows(out)[0]["image"]["bytes"] == Path("in/00.jpg").read_bytes()
    run("train", "--task canny --tiny --objective diffusion --data in --steps 2 --batch-size 6 --val-data none", "t")
    printed = capsys.readouterr()
    assert (
        printed.err.count("Skipping row 02.jpg") == 2 and "bad rows: 1" in printed.out and "1 bad rows" in printed.out
    )


def test_many_bad_rows_stop_the_run():
    break_files(6, range(4))
    with pytest.raises(UserError, match="4 rows of in are bad"):
        run("curate", "--task canny --tiny --data in")


def test_coco_keypoints(real):
    file = real / "coco_keypoints/person_keypoints.json"
    opened = data(file, "pose", resolution=512)
    usable = examples.with_usable_conditions(opened.task, opened.examples(range(11)))
    assert {example.id for example in read(file, "pose")} - {e.id for e in usable} == {
        "000000126107.jpg",
        "000000006818.jpg",
    }
    assert sum(e.label.keypoints[..., 2].any(1).sum() for e in usable) == 24 and all(e.prompt for e in usable)
    assert sum(sum(e.label.crowds) for e in usable) == 1

    made = rows(run("curate", f"--task pose --tiny --data {file} --sampler-steps 1"))
    assert [row["id"] for row in made] == [example.id for example in usable]

    shutil.copy(file, "elsewhere.json")
    with pytest.raises(UserError, match="--image-dir"):
        data("elsewhere.json", "pose")
    flags = {"image_dir": str(file.parent / "images"), "caption_file": str(file.parent / "captions.json")}
    assert prompts("elsewhere.json", **flags) == prompts(file)


def test_real_label_maps(real):
    made = rows(run("curate", f"--task ade20k --tiny --data {real / 'ade20k'} --sampler-steps 1"))
    stored = Image.open(real / "ade20k/labels/ADE_val_00000001.png").resize((64, 64), Image.Resampling.NEAREST)
    np.testing.assert_array_equal(Image.open(io.BytesIO(made[0]["winner"]["bytes"])), stored)

    photos = read(real / "photos/photos.jsonl", "cocostuff")
    assert (len(photos), sum(e.label is not None for e in photos), sum(bool(e.prompt) for e in photos)) == (144, 42, 67)
    assert sum(e.label is not None for e in read(real / "photos", "cocostuff")) == 42

    with pytest.raises(UserError, match="--label-ids"):
        read(real / "coco_stuff", "cocostuff")
    assert 1 in read(real / "coco_stuff", "cocostuff", label_ids="stuff182")[0].target  # There are people.
    assert data(real / "coco_stuff", "cocostuff", label_ids="stuff182").task.protocol() == {"classes": 171}


def test_three_stages_on_real_photographs(real):
    flags = f"--task canny --tiny --sampler-steps 2 --data {real / 'photos'}"
    assert len(rows(run("curate", f"{flags} --limit 8", "pairs"))) == 8
    run("train", "--task canny --tiny --data pairs --steps 2 --val-data none")
    found = results(run("evaluate", f"{flags} --limit 16 --controlnet start out/controlnet", "scores"))
    assert found["protocol"]["left_out_as_seen"] == 8
    assert found["oracle"] == 100 and all(0 < row["score"] < 100 for row in found["rows"])
