"""COCO keypoint AP, mean OKS, and the lenient recall that the paper calls mAP."""

import contextlib
import io
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cpo.tasks.base import weighted_mean

SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
AREA_PER_BOX = 0.53  # A person's share of their box: the usual stand-in where no segment area is known.


@dataclass
class People:
    """The people in one image."""

    keypoints: np.ndarray  # (N, 17, 3): x, y, and 1 where visible.
    confidences: np.ndarray | None = None  # Of detected people.
    areas: list[float] | None = None  # These three come only with COCO's own annotations.
    boxes: list[np.ndarray] | None = None
    crowds: list[int] | None = None


class Matches(NamedTuple):
    """One image's detections, held against its annotated people."""

    confidences: np.ndarray  # (D,) detections.
    hits: np.ndarray  # (10, D), one row per OKS threshold.
    false_alarms: np.ndarray  # (10, D). A detection in a crowd is neither.
    people: int
    oks: float
    lenient: float


def as_coco(people: People) -> COCO:
    records = []
    for i, joints in enumerate(people.keypoints):
        seen = joints[joints[:, 2] > 0, :2]
        box = people.boxes[i] if people.boxes else [*seen.min(0), *np.ptp(seen, axis=0)]
        record = {
            "id": i + 1,
            "image_id": 1,
            "category_id": 1,
            "keypoints": joints.ravel().tolist(),
            "num_keypoints": len(seen),
            "bbox": list(box),
            "area": people.areas[i] if people.areas else max(AREA_PER_BOX * box[2] * box[3], 1.0),
            "iscrowd": people.crowds[i] if people.crowds else 0,
            "score": 1.0 if people.confidences is None else float(people.confidences[i]),
        }
        records.append(record)
    coco = COCO()
    coco.dataset = {"images": [{"id": 1}], "categories": [{"id": 1}], "annotations": records}
    coco.createIndex()
    return coco


def match(truth: People, found: People) -> Matches:
    """Match one image's detections to its people with pycocotools. There must be someone to find."""
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(as_coco(truth), as_coco(found), "keypoints")
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.evaluate()
    image: Any = evaluation.evalImgs[0]
    matched, counted = image["dtMatches"] > 0, ~image["dtIgnore"].astype(bool)
    labelled = truth.keypoints[..., 2].any(1)
    oks = np.reshape(evaluation.ious[1, 1], (-1, len(truth.keypoints)))[:, labelled].max(0, initial=0).mean()
    people = int((image["gtIgnore"] == 0).sum())
    lenient = lenient_recall(truth.keypoints[labelled], found.keypoints)
    return Matches(np.array(image["dtScores"]), matched & counted, ~matched & counted, people, oks, lenient)


def lenient_recall(truth: np.ndarray, found: np.ndarray) -> float:
    """The authors' score. Hidden joints sit at (0, 0), which inflates the area, and extra people cost nothing."""
    a, b = ((k[..., :2] * k[..., 2:]) for k in (truth[:, None], found[None]))
    area = np.ptp(a, axis=2).prod(-1, keepdims=True) + np.spacing(1)
    similarity = np.exp(-np.square(a - b).sum(-1) / (2 * area * (2 * SIGMAS) ** 2))
    agree = truth[:, None, :, 2] == found[None, :, :, 2]
    oks = (similarity * agree).sum(-1) / np.maximum(agree.sum(-1), 1)
    return float((oks.max(1, initial=0)[:, None] >= THRESHOLDS).mean())


def average_precision(statistics: list[list[Matches]], weights: np.ndarray) -> np.ndarray:
    """COCO's accumulation, with each prompt counted as often as its weight says."""
    flat = [(prompt, matches) for prompt, samples in enumerate(statistics) for matches in samples]
    order = np.argsort(-np.concatenate([m.confidences for _, m in flat]), kind="stable")
    prompts = np.concatenate([np.full(len(m.confidences), prompt) for prompt, m in flat])[order]
    hits = np.hstack([m.hits for _, m in flat])[:, order]
    false_alarms = np.hstack([m.false_alarms for _, m in flat])[:, order]
    people = np.array([sum(m.people for m in samples) for samples in statistics])
    results = []
    for weight in weights:
        true, false = (hits * weight[prompts]).cumsum(1), (false_alarms * weight[prompts]).cumsum(1)
        precision = np.pad(true / np.maximum(true + false, 1), ((0, 0), (0, 1)))  # 0 past the highest recall.
        envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        recall = true / (weight @ people)
        results.append(np.mean([p[np.searchsorted(r, RECALLS)] for p, r in zip(envelope, recall, strict=True)]))
    return np.array(results)


def score(statistics: list[list[Matches]], weights: np.ndarray) -> dict[str, np.ndarray]:
    return {
        "score": 100 * average_precision(statistics, weights),
        "mean_oks": 100 * weighted_mean([np.mean([m.oks for m in samples]) for samples in statistics], weights),
        "paper_map": 100 * weighted_mean([np.mean([m.lenient for m in samples]) for samples in statistics], weights),
    }
