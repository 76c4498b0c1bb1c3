"""--crop: one geometry for the image and every kind of label."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import data, lines, rows, run
from PIL import Image, ImageOps

from cpo import images
from cpo.data import alignment
from cpo.errors import UserError
from cpo.miniature import scenes

NEAREST = Image.Resampling.NEAREST


def save(name, picture):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    picture.save(name)


def scene(index, column="image"):
    cell = scenes.scene("test", index)[column]
    return cell if column == "image" else Image.fromarray(cell)


def wide(index, column="image"):
    """A scene between the halves of two others."""
    strip = np.hstack([scene(index + offset, column) for offset in (1, 0, 2)])
    return Image.fromarray(strip[:, 32:-32])


def example(task, **changes):
    opened = data("in", task, **{"crop": True} | changes)
    opened.probe()
    return opened.parse(0)


@pytest.mark.parametrize("task", ["ade20k", "canny", "lineart", "depth"])
@pytest.mark.parametrize("is_tall", [False, True])
def test_a_cropped_row_is_the_row_of_its_centre(task, is_tall):
    def place(folder, image, labels):
        turn = (lambda picture: picture.rotate(90, expand=True)) if is_tall else (lambda picture: picture)
        labels = labels.point(lambda value: 255 * (value == scenes.PERSON)) if task == "canny" else labels
        save(f"{folder}/images/0.png", turn(image))
        save(f"{folder}/conditions/0.png", turn(labels.resize((3 * labels.width, 3 * labels.height), NEAREST)))

    place("in", wide(0), wide(0, "seg_map"))
    place("centre", scene(0), scene(0, "seg_map"))
    found, expected = example(task), data("centre", task).parse(0)
    for part in ("image", "label", "target", "condition"):
        np.testing.assert_array_equal(getattr(found, part), getattr(expected, part))
    assert sorted(found.original.size) == [64, 128] and found.key == example(task, crop=False).key


def test_keypoints_areas_and_boxes():
    def person(left):
        joints = [[left + k, 20, 2] for k in range(17)]
        return {"image_id": 1, "keypoints": sum(joints, []), "bbox": [left, 10, 16, 20], "area": 100}

    save("in/0.png", wide(0))
    picture = {"id": 1, "file_name": "0.png", "width": 128, "height": 64}
    Path("in/keypoints.json").write_text(json.dumps({"images": [picture], "annotations": [*map(person, (50, 24, 2))]}))
    whole, halved = (people := example("pose", resolution=128).label).keypoints
    assert whole.tolist() == [[2 * (18 + k), 40, 1] for k in range(17)]
    assert halved.tolist() == [[0, 0, 0]] * 8 + [[2 * k, 40, 1] for k in range(9)]
    assert people.areas == [400, 200] and np.array(people.boxes).tolist() == [[36, 20, 32, 40], [0, 20, 16, 40]]


@pytest.mark.parametrize("is_centre", [False, True])
@pytest.mark.parametrize("task", ["ade20k", "depth"])
def test_square_conditions_are_read_only_as_they_were_made(task, is_centre):
    for index in range(4):
        labels = scene(index, "seg_map") if is_centre else wide(index, "seg_map").resize((64, 64), NEAREST)
        save(f"in/images/{index}.png", wide(index))
        save(f"in/conditions/{index}.png", labels)
    np.testing.assert_array_equal(example(task, crop=is_centre).label, Image.open("in/conditions/0.png"))
    with pytest.raises(UserError, match="central squares.*Give --crop" if is_centre else "squashed.*Drop --crop"):
        example(task, crop=not is_centre)


def test_square_edges_of_real_photographs(real):
    task = data("scenes:test", resolution=256).task
    for path in sorted((real / "photos/images").iterdir())[:4]:
        picture = Image.open(path).convert("RGB")
        (edges,) = task.detect([np.asarray(ImageOps.fit(picture, (256, 256)))], task.s.detector)
        save(f"in/images/{path.name}", picture)
        save(f"in/conditions/{path.stem}.png", Image.fromarray(edges))
    assert example("canny").label.any()
    with pytest.raises(UserError, match="Give --crop"):
        example("canny", crop=False)


def test_triplets_keep_the_whole_picture_and_training_crops_it():
    save("in/0.png", wide(0))
    save("centre/0.png", scene(0))
    flags = "--task canny --tiny --sampler-steps 1"
    (cropped,) = rows(run("curate", f"{flags} --data in --crop", "cropped"))
    (square,) = rows(run("curate", f"{flags} --data centre", "square"))
    assert images.decode(cropped["image"]).size == (128, 64)
    assert (cropped["winner"], cropped["loser"]) == (square["winner"], square["loser"])

    flags = "--task canny --tiny --steps 1 --batch-size 1 --val-data none"
    a, b = run("train", f"{flags} --data cropped --crop", "a"), run("train", f"{flags} --data square", "b")
    assert lines(a / "log.jsonl")[0]["loss"] == lines(b / "log.jsonl")[0]["loss"]
    with pytest.raises(UserError, match="curated for --crop"):
        run("train", f"{flags} --data cropped", "c")


def test_conditions_that_fit_under_neither_reading_are_not_refused():
    assert not alignment.objection([alignment.Fit(squashed=-0.28, cropped=-0.016)] * 32, crop=False)
    assert "Give --crop" in alignment.objection([alignment.Fit(squashed=-0.28, cropped=0.3)] * 32, crop=False)
