"""Each metric against an independent library or a hand-worked case."""

import json

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import torch
import torch.nn.functional as F
import transformers
from helpers import CPU, data
from PIL import Image
from torchmetrics.classification import MulticlassJaccardIndex

import evaluate
from cpo.curation.image_reward import ImageReward
from cpo.data.formats import poses
from cpo.metrics import quality
from cpo.miniature import FOLDER, scenes
from cpo.tasks import keypoint_scores
from cpo.tasks.keypoint_scores import People


def task(name, **changes):
    return data("scenes:test", name, **changes).task


def score(task, targets, found, weights=None):
    statistics = [[one] for one in task.compare(targets, found)]
    scores = task.score(statistics, np.array([weights or [1] * len(targets)]))
    return {key: value[0] for key, value in scores.items()}


def test_known_keypoint_ap(real):
    truth = json.loads((real / "keypoint_ap/ground_truth.json").read_text())["annotations"]
    found = json.loads((real / "keypoint_ap/results.json").read_text())
    pose = task("pose", resolution=512)
    people, _ = pose.parse(poses.unpack({"people": truth, "size": (512, 512)}, (512, 512)), (512, 512))
    detections = People(np.reshape([r["keypoints"] for r in found], (-1, 17, 3)), np.array([r["score"] for r in found]))
    detections.keypoints[..., 2] = 1
    assert score(pose, [people], [detections])["score"] == pytest.approx(50.4884, abs=1e-4)


def figure(index):
    return scenes.scene("test", index)["keypoints"]


@pytest.mark.parametrize("seed", range(3))
def test_weighted_ap_is_pycocotools_ap_on_repeated_images(seed):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    rng = np.random.default_rng(seed)
    truths = [People(np.concatenate([figure(3 * i + j) for j in range(1 + i % 3)])) for i in range(8)]
    found = []
    for people in truths:
        guesses = people.keypoints[rng.integers(len(people.keypoints), size=rng.integers(4))]
        guesses[..., :2] += rng.normal(0, rng.uniform(0.3, 2), guesses[..., :2].shape)
        found.append(People(guesses, rng.random(len(guesses))))
    weights = rng.integers(3, size=8).tolist()

    def merged(images):
        repeated = [people for people, weight in zip(images, weights, strict=True) for _ in range(weight)]
        each = [keypoint_scores.as_coco(people).dataset["annotations"] for people in repeated]
        records = [
            record | {"image_id": i, "id": 100 * i + record["id"]} for i, one in enumerate(each) for record in one
        ]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": i} for i in range(len(each))],
            "categories": [{"id": 1}],
            "annotations": records,
        }
        coco.createIndex()
        return coco

    reference = COCOeval(merged(truths), merged(found), "keypoints")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    assert 0 < reference.stats[0] < 1
    assert score(task("pose"), truths, found, weights)["score"] == pytest.approx(100 * reference.stats[0])


def test_nobody_detected_is_a_miss():
    truth, nobody = People(figure(0)), People(np.zeros((0, 17, 3)), np.zeros(0))
    assert score(task("pose"), [truth], [nobody]) == {"score": 0, "mean_oks": 0, "paper_map": 0}
    half = score(task("pose"), [truth, truth], [truth, nobody])
    assert half == pytest.approx({"score": 100 * 51 / 101, "mean_oks": 50, "paper_map": 50})


def test_the_papers_pose_score_by_hand():
    truth = np.zeros((1, 17, 3))
    truth[0, 5], truth[0, 6] = (100, 50, 1), (80, 40, 1)  # With the hidden joints at (0, 0), the area is 5000.
    found = truth.copy()
    found[0, 5:7, 0] += 1000  # Both visible joints are wrong, yet OKS is 15 / 17: 8 of the 10 thresholds.
    assert keypoint_scores.lenient_recall(truth, found) == pytest.approx(0.8)
    assert keypoint_scores.lenient_recall(truth, np.concatenate([found, truth])) == 1  # Extra people are free.
    truth[0, :, 2] = found[0, :, 2] = 1
    found[0, 5:7, 0] = truth[0, 5:7, 0]
    found[0, :, 0] += 2 * keypoint_scores.SIGMAS * np.sqrt(2 * 5000 * -np.log(0.62))  # Each similarity is 0.62.
    assert keypoint_scores.lenient_recall(truth, found) == pytest.approx(0.3)


def test_miou_matches_torchmetrics():
    rng = np.random.default_rng(0)
    targets = rng.integers(0, 6, (4, 64, 64)).astype(np.uint8)
    found = np.where(rng.random(targets.shape) < 0.6, targets.clip(1), rng.integers(1, 9, targets.shape)).astype(
        np.uint8
    )
    metric = MulticlassJaccardIndex(150, ignore_index=-1)
    expected = metric(torch.tensor(found).long() - 1, torch.tensor(targets).long() - 1)
    assert score(task("ade20k"), list(targets), list(found))["score"] == pytest.approx(100 * expected.item(), abs=1e-4)


def test_f1_is_pooled_over_a_prompts_samples():
    canny = task("canny")
    wanted, half, none = (np.array([row], np.uint8) * 255 for row in ([1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]))
    statistics = [canny.compare([wanted, wanted], [half, none]), canny.compare([none, none], [none, none])]
    assert canny.score(statistics, np.array([[1, 0], [0, 1], [1, 1]]))["score"] == pytest.approx(
        [100 / 3, 100, 200 / 3]
    )


def test_rmse_by_hand():
    zeros = np.zeros((2, 2), np.uint8)
    assert score(task("depth"), [zeros, zeros], [zeros + 200, np.uint8([[6, 0], [0, 0]])])["score"] == (200 + 3) / 2


def test_ms_ssim_against_its_definition():
    rng = np.random.default_rng(0)
    a = scipy.ndimage.gaussian_filter(rng.random((512, 512)), 3)
    a = (255 * (a - a.min()) / np.ptp(a)).astype(np.uint8)
    b = (a + rng.normal(0, 25, a.shape)).clip(0, 255).astype(np.uint8)
    x, y, expected = a / 255, b / 255, 1.0
    for scale, weight in enumerate((0.0448, 0.2856, 0.3001, 0.2363, 0.1333)):
        mx, my, xx, yy, xy = (scipy.ndimage.gaussian_filter(z, 1.5)[5:-5, 5:-5] for z in (x, y, x * x, y * y, x * y))
        term = (2 * (xy - mx * my) + 9e-4) / (xx - mx**2 + yy - my**2 + 9e-4)
        expected *= (term * ((2 * mx * my + 1e-4) / (mx**2 + my**2 + 1e-4) if scale == 4 else 1)).mean() ** weight
        x, y = (z.reshape(len(z) // 2, 2, -1, 2).mean((1, 3)) for z in (x, y))
    assert task("hed").compare([a, a], [b, a]) == pytest.approx([expected, 1], abs=1e-3)


@pytest.mark.parametrize("count", [200, 5])
def test_frechet_distance_matches_scipy(count):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(count, 12)), 0.3 + rng.normal(size=(count + 3, 12)) @ rng.normal(size=(12, 12))
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    root = scipy.linalg.sqrtm(cov_a @ cov_b).real
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(cov_a + cov_b - 2 * root)
    assert quality.frechet_distance(a, b) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(512, 640), (64, 64)])
def test_fid_resizes_as_clean_fid_does(shape):
    picture = np.random.default_rng(0).integers(256, size=(3, *shape)).astype(np.float32)
    expected = np.stack([Image.fromarray(channel).resize((299, 299), Image.Resampling.BICUBIC) for channel in picture])
    found = 128 * quality.clean_resize(torch.tensor(picture[None]) / 255)[0] + 128
    np.testing.assert_allclose(found, expected.clip(0, 255), atol=0.05)


def test_inception_features_match_the_librarys(model):
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    file = str(model("inception") / "inception.pth")
    picture = np.array(scenes.scene("test", 0)["image"].resize((299, 299)))
    library = FeatureExtractorInceptionV3("fid", ["2048"], feature_extractor_weights_path=file)
    (expected,) = library(torch.tensor(picture).permute(2, 0, 1)[None])
    found = quality.Quality(file, "none", CPU, 512).measure([picture]).features
    np.testing.assert_allclose(found, expected, atol=1e-3 * expected.max().item())


def test_clip_score_matches_transformers():
    shown = [scenes.scene("test", i) for i in range(4)]
    prompts, pictures = [row["prompt"] for row in shown], [np.array(row["image"]) for row in shown]
    prompts[3] = "a very long caption " * 40
    clip, processor = (
        kind.from_pretrained(FOLDER / "clip") for kind in (transformers.CLIPModel, transformers.CLIPProcessor)
    )
    output = clip(**processor(text=prompts, images=pictures, padding=True, truncation=True, return_tensors="pt"))
    expected = 100 * output.logits_per_image / clip.logit_scale.exp()
    found = quality.Quality("none", "miniature:clip", CPU, 64).measure(pictures, prompts).clip
    assert found == pytest.approx(expected.diag().tolist(), abs=1e-2)
    assert expected.argmax(1)[:3].tolist() == [0, 1, 2]  # The miniature's CLIP knows its captions.


def test_image_reward_matches_the_published_architecture(model):
    w = torch.load(model("image_reward") / "ImageReward.pt")
    picture = np.array(scenes.scene("test", 0)["image"].resize((224, 224)))

    def linear(x, name):
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(x, name, eps):
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], eps)

    def attend(q, k, v, heads):
        q, k, v = (x.unflatten(1, (heads, -1)).transpose(0, 1) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1)

    vit, bert = "blip.visual_encoder", "blip.text_encoder"
    pixels = (picture / 255 - [0.48145466, 0.4578275, 0.40821073]) / [0.26862954, 0.26130258, 0.27577711]
    pixels = torch.tensor(pixels).float().permute(2, 0, 1)
    x = F.conv2d(pixels, w[f"{vit}.patch_embed.proj.weight"], w[f"{vit}.patch_embed.proj.bias"], 16).flatten(1).T
    x, block = torch.cat([w[f"{vit}.cls_token"][0], x]) + w[f"{vit}.pos_embed"][0], f"{vit}.blocks.0"
    x = x + linear(
        attend(*linear(norm(x, f"{block}.norm1", 1e-6), f"{block}.attn.qkv").chunk(3, 1), 1), f"{block}.attn.proj"
    )
    x = x + linear(F.gelu(linear(norm(x, f"{block}.norm2", 1e-6), f"{block}.mlp.fc1")), f"{block}.mlp.fc2")
    x = norm(x, f"{vit}.norm", 1e-6)
    h = (
        w[f"{bert}.embeddings.word_embeddings.weight"][[2, 5, 7, 3]]
        + w[f"{bert}.embeddings.position_embeddings.weight"][:4]
    )
    h, layer = norm(h, f"{bert}.embeddings.LayerNorm", 1e-12), f"{bert}.encoder.layer.0"
    for part, source in ((f"{layer}.attention", h), (f"{layer}.crossattention", x)):
        keys, values = (linear(source, f"{part}.self.{name}") for name in ("key", "value"))
        mixed = attend(linear(h, f"{part}.self.query"), keys, values, 2)
        h = norm(h + linear(mixed, f"{part}.output.dense"), f"{part}.output.LayerNorm", 1e-12)
    hidden = F.gelu(linear(h, f"{layer}.intermediate.dense"))
    h = norm(h + linear(hidden, f"{layer}.output.dense"), f"{layer}.output.LayerNorm", 1e-12)[0]
    for i in (0, 2, 4, 6, 7):
        h = linear(h, f"mlp.layers.{i}")
    found = ImageReward(str(model("image_reward")), CPU)("Red shirt", [picture])
    assert found == pytest.approx([(h.item() - 0.167174) / 1.033339], abs=1e-4)


def test_error_reduction_gives_the_papers_figures():
    ours, baseline, oracle = np.array([[44.81, 87.98], [43.64, 72.53], [55.07, 92.54]])
    assert evaluate.error_reduction(ours, baseline, oracle, True) == pytest.approx([10.2, 77.2], abs=0.05)
    assert evaluate.error_reduction(27.49, 28.32, 0, False) == pytest.approx(2.9, abs=0.05)
    assert np.isnan(evaluate.error_reduction(95, 94, 92.54, True))  # Past the oracle, a gain would read as a loss.


def test_dinov2_features_match_transformers(model):
    picture = np.array(scenes.scene("test", 0)["image"].resize((512, 512)))
    normal = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    processor = transformers.BitImageProcessor(size={"shortest_edge": 224}, crop_size=224, **normal)
    expected = transformers.Dinov2Model.from_pretrained(model("dinov2"))(**processor(picture, return_tensors="pt"))
    (found,) = quality.Quality(str(model("dinov2")), "none", CPU, 512).measure([picture]).features
    np.testing.assert_allclose(found, expected.pooler_output[0].detach(), atol=1e-2)
