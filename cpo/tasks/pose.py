"""Human pose: COCO keypoints, drawn as OpenPose skeletons."""

import colorsys
import math
import os
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cpo import images
from cpo.columns import POSE_COLUMNS, Cell
from cpo.errors import require
from cpo.runtime import hub
from cpo.runtime.hub import Network
from cpo.settings import Json
from cpo.tasks import keypoint_scores, keypoints
from cpo.tasks.base import Statistics, Task
from cpo.tasks.keypoint_scores import People
from cpo.tasks.keypoints import VISIBLE

CONFIDENCE, NMS_IOU, YOLO_SIZE = 0.25, 0.7, 640

# OpenPose's 18 joints as COCO's; 17 is the neck, which COCO lacks.
JOINTS = (0, 17, 6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3)
LIMBS = (
    *((1, 2), (1, 5), (2, 3), (3, 4), (5, 6), (6, 7)),  # Arms.
    *((1, 8), (8, 9), (9, 10), (1, 11), (11, 12), (12, 13)),  # Legs.
    *((1, 0), (0, 14), (14, 16), (0, 15), (15, 17)),  # Head.
)
COLOURS = [tuple(round(255 * value) for value in colorsys.hsv_to_rgb(k / 18, 1, 1)) for k in range(18)]


def import_yolo() -> Network:
    """ultralytics with no analytics, pip installs or arbitrary unpickling, and its patches undone."""
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", ULTRALYTICS_SAFE_LOAD="1")
    originals = Image.open, torch.save
    # Given torchrun's variables, the import waits for all other ranks, which may never import it.
    ranks = {name: os.environ.pop(name) for name in ("RANK", "LOCAL_RANK") if name in os.environ}
    try:
        from ultralytics import YOLO
        from ultralytics.utils import nms
    finally:
        os.environ.update(ranks)

    Image.open, torch.save = originals
    # On a busy machine its time limit would leave the rest of a batch without people.
    nms.non_max_suppression = partial(nms.non_max_suppression, max_time_img=math.inf)
    return YOLO


class Pose(Task):
    """A label is the people in a picture. The ControlNet sees their skeletons, and the judge scores their joints."""

    metric = "COCO keypoint AP"
    names = {"mean_oks": "mean OKS"}
    perfect = 100
    ranking = "mean_oks"  # One image's AP has too few levels to order 20 candidates.
    columns = POSE_COLUMNS
    drawn_column = "control_pose"
    libraries = ("ultralytics-opencv-headless",)

    def load(self, name: str) -> Network:
        """A file is a YOLO model; a folder is a KeypointNet."""
        if (path := hub.locate(name)).is_dir():
            from cpo.tasks.keypoint_net import KeypointNet

            return hub.pretrained(KeypointNet, name).to(self.device)
        model = import_yolo()(path)
        require(model.task == "pose", f"'{name}' is a YOLO {model.task} model. Give a pose model.")
        return model.to(self.device)  # Now, so that training counts it when it measures the GPU's memory.

    def find(self, pictures: Tensor, model: Network) -> list[People]:
        if hasattr(model, "keypoints"):
            detections = [(joints[None], joints[None, :, 2].mean(1)) for joints in model.keypoints(pictures).cpu()]
        else:  # ultralytics enlarges files to 640 px but leaves tensors as they are.
            enlarged = F.interpolate(pictures, YOLO_SIZE, mode="bilinear").clamp(0, 1)
            results = model.predict(enlarged, conf=CONFIDENCE, iou=NMS_IOU, device=self.device, verbose=False)
            scale = torch.tensor([self.size / YOLO_SIZE, self.size / YOLO_SIZE, 1])
            detections = [(r.keypoints.data.cpu().reshape(-1, 17, 3) * scale, r.boxes.conf.cpu()) for r in results]
        found = []
        for joints, confidence in detections:
            people = np.dstack([joints[..., :2].numpy(), joints[..., 2].numpy() > VISIBLE])
            seen = people[..., 2].any(1)
            found.append(People(people[seen], confidence.numpy()[seen]))
        return found

    def parse(self, cell: Cell, shape: tuple[int, int]) -> tuple[People, None]:
        stored = keypoints.read(cell, shape)
        if self.s.crop and shape[0] != shape[1]:
            stored = keypoints.cropped(stored, images.central_box(stored.frame, shape))
        return keypoints.scaled(stored, self.size), None

    def draw(self, label: People) -> Image.Image:
        import cv2

        radius = max(1, round(self.size / 128))  # 4 px at 512.
        necks = label.keypoints[:, 5:7].mean(1, keepdims=True)  # Visibility 1 only if both shoulders are visible.
        people = np.concatenate([label.keypoints, necks], 1)[:, JOINTS].tolist()
        discs = np.zeros((self.size, self.size, 3), np.uint8)
        for person in people:
            for (x, y, visible), colour in zip(person, COLOURS, strict=True):
                if visible == 1:
                    cv2.circle(discs, (int(x), int(y)), radius, colour, -1)
        limbs = discs.copy()
        for person in people:
            for (a, b), colour in zip(LIMBS, COLOURS, strict=False):
                (x1, y1, visible1), (x2, y2, visible2) = person[a], person[b]
                if visible1 == visible2 == 1:
                    centre, half_length = (int((x1 + x2) / 2), int((y1 + y2) / 2)), math.hypot(x1 - x2, y1 - y2) / 2
                    angle = math.degrees(math.atan2(y1 - y2, x1 - x2))
                    outline = cv2.ellipse2Poly(centre, (int(half_length), radius), int(angle), 0, 360, 1)
                    cv2.fillConvexPoly(limbs, np.asarray(outline), colour)
        return Image.fromarray(cv2.addWeighted(discs, 0.4, limbs, 0.6, 0))

    def usable(self, label: People, target: People) -> bool:
        return bool(label.keypoints[..., 2].any())

    def compare(self, targets: list[People], found: list[People]) -> list[keypoint_scores.Matches]:
        return [keypoint_scores.match(truth, people) for truth, people in zip(targets, found, strict=True)]

    def score(self, statistics: list[list[Statistics]], weights: np.ndarray) -> dict[str, np.ndarray]:
        return keypoint_scores.score(statistics, weights)

    def protocol(self) -> Json:
        return {"joint_threshold": VISIBLE, "yolo": {"confidence": CONFIDENCE, "nms": NMS_IOU, "size": YOLO_SIZE}}

    def caveats(self) -> list[str]:
        return [
            "The paper's mAP is a lenient recall: compare it with paper_map, not with COCO AP.",
            "The paper names YOLO11 as its judge, but its released code scores with DEKR.",
        ]
