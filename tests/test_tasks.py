"""Detectors and renderers, and all seven tasks through the three stages."""

import importlib.metadata
import io
import itertools
import json
import sys
import types

import datasets
import numpy as np
import pytest
import torch
import transformers
from helpers import CPU, data, lines, results, rows, run, settings
from PIL import Image

import train
from cpo import batches, images, presets
from cpo.backbones import BACKBONES
from cpo.data.dataset import Data
from cpo.errors import UserError
from cpo.miniature import scenes
from cpo.models import Model
from cpo.runtime import hub
from cpo.tasks import TASKS, edge_nets, segmentation
from cpo.tasks.keypoint_scores import People

TABLE_9 = {
    "ade20k": (1e-8, 0.05, 0.01, 10_000, 16),
    "cocostuff": (1e-8, 0.05, 0.005, 10_000, 16),
    "pose": (1e-7, 0.1, 0.01, 20_000, 16),
    "canny": (3e-9, 0.05, 0.005, 10_000, 256),
    "hed": (1e-8, 0.05, 0.01, 10_000, 256),
    "lineart": (3e-9, 0.02, 0.05, 10_000, 256),
    "depth": (1e-8, 0.05, 0.01, 10_000, 256),
}


@pytest.mark.parametrize("task", TASKS)
def test_defaults_are_table_9(task):
    s = settings("train", f"--task {task}")
    assert (s.lr, s.reg_weight, s.margin, s.steps, s.batch_size) == TABLE_9[task]
    assert (s.beta, s.resolution, s.controlnet, s.data) == (5000, 512, TASKS[task].start, TASKS[task].triplets)


def detectors(model, task):
    """(detector, judge), of the classes that the full-size task uses."""
    files = {"pose": ("yolo", "pose.pt"), "hed": ("hed", "ControlNetHED.pth"), "lineart": ("lineart", "model.pth")}
    if task in files:
        return [model(files[task][0]) / files[task][1]] * 2
    folders = {
        "ade20k": ("upernet", "mask2former"),
        "cocostuff": ("maskformer", "maskformer171"),
        "depth": ("dpt",) * 2,
    }
    return [model(name) for name in folders[task]] if task in folders else [TASKS[task].detector] * 2


def published_columns(task, split):
    made = [scenes.scene(split, i) for i in range(3)]
    columns = {"image": [row["image"].resize((90, 70)) for row in made]}
    columns["text" if "MultiGen" in TASKS[task].source_data else "prompt"] = [row["prompt"] for row in made]
    labels = [Image.fromarray(row["seg_map"]).resize((90, 70), Image.Resampling.NEAREST) for row in made]
    coloured = [Image.fromarray(np.uint8(segmentation.PALETTES.get(task, [[0] * 3] * 18))[label]) for label in labels]
    return columns | {
        "pose": {"control_pose": coloured, "pose": [[*row["keypoints"].tolist(), [[0.0] * 3] * 17] for row in made]},
        "ade20k": {"control_seg": coloured, "seg_map": [np.asarray(label).tolist() for label in labels]},
        "cocostuff": {"control_seg": coloured, "panoptic_seg_map": labels},
        "depth": {"control_depth": [image.convert("L") for image in columns["image"]]},
    }.get(task, {})


def source_data(task):
    """A folder with the files and columns of the task's hub dataset."""
    for split in ("train", "validation"):
        datasets.Dataset.from_dict(published_columns(task, split)).to_parquet(
            f"source/data/{split}-00000-of-00001.parquet"
        )
    return "source"


def flags_for(model, task):
    detector, judge = detectors(model, task)
    flags = f"--task {task} --base-model {model('sd')} --detector {detector} --judge {judge} --sampler-steps 2"
    return f"{flags} --resolution {176 if task in ('hed', 'lineart') else 64} --controlnet {model('sd') / 'control'}"


@pytest.mark.parametrize("task", TASKS)
def test_three_stages(model, task):
    flags, source = flags_for(model, task), source_data(task)
    made = rows(run("curate", f"{flags} --data {source}", "pairs"))
    mode = {"pose": "RGB", "ade20k": "P", "cocostuff": "P", "canny": "1"}.get(task, "L")
    assert [row["id"] for row in made] == ["0", "1", "2"]
    assert {Image.open(io.BytesIO(row[side]["bytes"])).mode for row in made for side in ("winner", "loser")} == {mode}
    assert made[0]["winner"] != made[0]["loser"]

    validation = f"--val-data {source} --val-limit 1 --fid-model none"
    out = run("train", f"{flags} --data pairs --steps 2 --batch-size 2 --lr 1e-3 {validation}")
    log = lines(out / "log.jsonl")
    assert log[0]["weight"] == pytest.approx(0.5, abs=1e-3) and log[1]["changed"] > 0.9
    assert [row["step"] for row in lines(out / "validation.jsonl")] == [0, 2]

    scoring = f"--data {source} --samples 1 --limit 2 --clip-model miniature:clip --fid-model none"
    found = results(run("evaluate", f"{flags} out/controlnet {scoring}", "scores"))
    assert [row["images"] for row in found["rows"]] == [1, 1]  # The other image chose the model.
    assert all(np.isfinite([row["score"], row["clip"]]).all() for row in found["rows"])
    if task in ("canny", "hed", "lineart"):
        assert found["oracle"] == pytest.approx(100 if task == "canny" else 1, abs=1e-5)


@pytest.mark.parametrize("task", [name for name in TASKS if name != "pose"])
@pytest.mark.parametrize("objective", ["reward", "guided-reward"])
def test_the_rewards_gradient_reaches_the_controlnet(model, task, objective):
    flags = f"{flags_for(model, task)} --objective {objective} --reward-model {detectors(model, task)[0]}"
    s = settings("train", f"{flags} --data {source_data(task)} --sampler-steps 1")
    source, backbone = Data(s, presets.task(s, CPU), "train"), BACKBONES["sd15"](s, torch.device("cpu"))
    policy, decoded = backbone.load_controlnet(s.controlnet, trainable=True), []
    backbone.vae.decoder.register_forward_hook(lambda _, inputs, output: decoded.append(len(output)))
    batch = next(batches.stream(source, backbone, [batches.MicroBatch(1, range(2), 2)]))
    batch.draw.t[:] = batch.step_t = torch.tensor([200, 201])
    trained = Model(backbone, policy)
    terms = train.OBJECTIVES[objective].terms(train.Models(backbone, trained, trained, source.task), batch, s)
    assert terms["reward_loss"][0] > 0 == terms["reward_loss"][1] and decoded == [1]
    (gradient,) = torch.autograd.grad(terms["reward_loss"].sum(), policy.conv_in.weight)
    assert gradient.isfinite().all() and gradient.abs().max() > 0


def test_what_does_not_exist_is_refused_with_the_reason():
    with pytest.raises(UserError, match="published no reward for pose"):
        settings("train", "--task pose --objective reward")
    with pytest.raises(UserError, match="no reward for pose.*guided"):
        settings("train", "--task pose --objective guided-reward")
    with pytest.raises(UserError, match="hed has no miniature"):
        settings("curate", "--task hed --tiny")


def annotator(name):
    """A module of controlnet_aux, without its package's imports of every other detector."""
    try:
        folder = importlib.metadata.distribution("controlnet_aux").locate_file("controlnet_aux")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("controlnet_aux is not installed")
    sys.modules.setdefault("controlnet_aux", types.ModuleType("controlnet_aux")).__path__ = [str(folder)]
    return importlib.import_module(f"controlnet_aux.{name}")


@torch.no_grad()
def test_hed_matches_controlnet_aux():
    theirs, ours = annotator("hed").ControlNetHED_Apache2(), edge_nets.Hed()
    theirs.norm += 120
    ours.load_state_dict(theirs.state_dict(), strict=True)
    picture = scenes.scene("test", 0)["image"]
    expected = annotator("hed").HEDdetector(theirs)(picture, 64, 64, output_type="np")[..., 0]
    (found,) = images.truncate(ours(images.to_tensor([np.asarray(picture)], torch.device("cpu")))[:, 0])
    assert np.ptp(expected) > 10 and np.abs(found.astype(int) - expected).max() <= 1


@torch.no_grad()
def test_lineart_matches_controlnet_aux():
    theirs, ours, pictures = annotator("lineart").Generator(3, 1, 3), edge_nets.Lineart(), torch.rand(2, 3, 32, 32)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    torch.testing.assert_close(ours(pictures), 1 - theirs(pictures))


def test_yolo_gives_what_ultralytics_gives_for_a_picture(model):
    opener, name = Image.open, str(model("yolo") / "pose.pt")
    task, picture = (
        data("scenes:test", "pose", resolution=512).task,
        scenes.scene("test", 0)["image"].resize((512, 512)),
    )
    (found,) = task.detect([np.asarray(picture)], name)
    (expected,) = task.model(name)(picture, verbose=False)
    assert len(found.keypoints) == len(expected) > 0
    np.testing.assert_array_equal(found.keypoints[..., 2], expected.keypoints.conf > 0.5)
    inside = (expected.keypoints.xy.numpy() > 0) & (expected.keypoints.xy.numpy() < 512)
    np.testing.assert_allclose(found.keypoints[..., :2][inside], expected.keypoints.xy.numpy()[inside], atol=0.5)

    from ultralytics.utils import AUTOINSTALL, ONLINE

    assert Image.open is opener and not AUTOINSTALL and not ONLINE


def test_a_slow_machine_loses_no_people(model, monkeypatch):
    task, name = data("scenes:test", "pose").task, str(model("yolo") / "pose.pt")
    task.model(name)
    clock = itertools.count(step=100)
    monkeypatch.setattr("ultralytics.utils.nms.time", types.SimpleNamespace(time=lambda: next(clock)))
    first, second = task.detect([np.asarray(scenes.scene("test", 0)["image"])] * 2, name)
    assert len(second.keypoints) == len(first.keypoints) > 0


def test_mask_classes_match_transformers_post_processing(model):
    task, picture = data("scenes:test", "cocostuff").task, np.asarray(scenes.scene("test", 0)["image"])
    network, processor = task.model(str(model("maskformer"))), transformers.MaskFormerImageProcessor(do_resize=False)
    pixels = processor([picture.copy()], return_tensors="pt").pixel_values
    output = network(pixels)
    output["class_queries_logits"] = 3 * torch.randn_like(
        output.class_queries_logits
    )  # A random model's are all alike.
    output["masks_queries_logits"] = 3 * torch.randn_like(output.masks_queries_logits)

    def answer(given):
        torch.testing.assert_close(given, pixels)
        return output

    task.models["varied"] = answer
    (expected,) = processor.post_process_semantic_segmentation(output, [(64, 64)])
    assert len(expected.unique()) > 3
    np.testing.assert_array_equal(task.detect([picture], "varied")[0], expected + 1)


def test_depth_matches_the_dpt_processor(model):
    task, picture = data("scenes:test", "depth", resolution=96).task, scenes.scene("test", 0)["image"].resize((96, 96))
    processor = transformers.DPTImageProcessor(size={"height": 64, "width": 64}, resample=2)
    depth = task.model(str(model("dpt")))(**processor(picture, return_tensors="pt")).predicted_depth[0].numpy()
    levels = Image.fromarray((255 * (depth - depth.min()) / np.ptp(depth)).astype(np.uint8))
    (found,) = task.detect([np.asarray(picture)], str(model("dpt")))
    assert np.abs(found.astype(int) - levels.resize((96, 96), Image.Resampling.BILINEAR)).mean() < 1


def test_skeleton_by_hand():
    keypoints = np.zeros((1, 17, 3))
    keypoints[0, [0, 5, 6, 8]] = (200, 50, 1), (300, 100, 1), (100, 100, 1), (100, 200, 1)
    draw = data("scenes:test", "pose", resolution=512).task.draw
    picture = draw(People(keypoints))
    assert picture.getpixel((150, 100)) == (153, 0, 0)  # Limb 0, neck to right shoulder: 0.6 of red.
    assert picture.getpixel((250, 100)) == (153, 51, 0)  # Limb 1, to the left shoulder: 0.6 of (255, 85, 0).
    assert picture.getpixel((100, 203)) == (255, 255, 0)  # Joint 3, the right elbow, past the limb's end.
    assert picture.getpixel((150, 106)) == picture.getpixel((0, 0)) == (0, 0, 0)
    keypoints[0, 5, 2] = 0  # With one shoulder there is no neck.
    assert draw(People(keypoints)).getpixel((150, 100)) == (0, 0, 0)


def test_a_loser_is_unlabelled_where_its_winner_is():
    task = data("scenes:test", "ade20k").task
    assert task.loser(np.uint8([[0, 3]]), np.uint8([[5, 5]])).tolist() == [[0, 5]]


def test_palettes_and_numberings_match_the_published_ones(real):
    categories = json.loads((real / "photos/panoptic_categories.json").read_text())
    assert segmentation.NUMBERINGS["panoptic"][1:] == [category["id"] for category in categories]
    assert segmentation.PALETTES["cocostuff"][1:] == json.loads((real / "palettes/coco_stuff_palette.json").read_text())
    assert segmentation.PALETTES["ade20k"] == json.loads((real / "palettes/ade20k_palette.json").read_text())
    names = [line.split(": ")[1] for line in (real / "coco_stuff/labels.txt").read_text().splitlines()]
    kept = [names[value + 1] for value in segmentation.NUMBERINGS["stuff182"][1:]]
    assert kept[:80] == [category["name"] for category in categories[:80]] and len(kept) == 171


def test_a_model_with_missing_weights_is_refused(model):
    with pytest.raises(UserError, match="lacks weights"):
        hub.pretrained(transformers.Dinov2ForImageClassification, str(model("dinov2")))
