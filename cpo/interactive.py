"""What `cpo.load` returns."""

from functools import cached_property

import numpy as np
from PIL import Image

from cpo import images, presets
from cpo.data.dataset import Data, chunks
from cpo.data.examples import Example, Reader, detect_conditions, with_usable_conditions
from cpo.errors import require
from cpo.evaluation.methods import for_backbone
from cpo.metrics import scoring
from cpo.models import Model
from cpo.runtime import distributed
from cpo.settings import EvaluationOptions


class Loaded:
    """One ControlNet with its backbone, its task and its data, for use from Python."""

    def __init__(self, s: EvaluationOptions) -> None:
        require(len(s.controlnet) == 1, "Load one controlnet at a time.")
        require(len(s.control_scale) == len(s.control_side) == 1, "Load one control_scale and control_side at a time.")
        self.s, device = s, distributed.choose_device(s)
        self.task = presets.task(s, device)
        self.backbone = presets.backbone(for_backbone(s, s.control_scale[0], s.control_side[0]), device)
        self.model = Model(self.backbone, self.backbone.load_controlnet(presets.controlnet(s, s.controlnet[0])))

    @cached_property
    def data(self) -> Data:
        data = Data(self.s, self.task, "validation")
        self.task = data.task
        return data

    def examples(self, count: int) -> list[Example]:
        """Of the data's first `count` rows, those with a condition to follow."""
        examples = self.data.examples(range(min(count, self.data.count)))
        return with_usable_conditions(self.task, examples)

    def example(self, image: Image.Image | str, prompt: str = "") -> Example:
        """A picture of your own, with the condition that the detector finds in it."""
        row = {"image": images.decode(image), "prompt": prompt}
        example = Reader(self.s, self.task, list(row)).example(0, row)
        detect_conditions(self.task, [example])
        return example

    def generate(self, examples: list[Example], sample: int = 0, cfg: float | None = None) -> list[np.ndarray]:
        """A uint8 picture for each example's prompt and condition. Each `sample` starts from other noise."""
        cfg = self.s.cfg[0] if cfg is None else cfg
        parts = chunks(examples, self.s.batch_size)
        return [picture for part in parts for picture in self.model.generate(list(part), sample, cfg)]

    def score(self, examples: list[Example], pictures: list[np.ndarray]) -> list[float]:
        """How well each picture follows its example's condition: mean OKS, mIoU, F1, MS-SSIM or RMSE."""
        return [self.task.score_one(one) for one in scoring.control(self.task, examples, pictures)]
