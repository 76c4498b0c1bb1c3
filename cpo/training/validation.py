"""Held-out scores during training. Preference losses look flat while they work; these do not."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from cpo import images, plots
from cpo.backbones import Backbone
from cpo.data import contents
from cpo.data.dataset import Data, chunks
from cpo.data.examples import detect_conditions, usable
from cpo.data.formats.source import fingerprint
from cpo.errors import require
from cpo.metrics import scoring
from cpo.metrics.quality import Measured, frechet_distance
from cpo.metrics.scoring import Scores
from cpo.models import Model
from cpo.runtime.distributed import World
from cpo.runtime.writing import write_json
from cpo.settings import VALIDATION_FLAGS, Json, TrainingOptions
from cpo.tasks import Task

BATCH = 32
SHOWN = 4  # Examples in the picture.
NEGLIGIBLE = 0.005  # A loss of less than this share of the score is never "clearly worse".


@dataclass
class Verdict:
    """How one set of weights did."""

    step: int
    values: dict[str, float]  # The task's scores, and patch_fid.
    by_example: dict[str, float]

    def merit(self, task: Task) -> float:
        return self.values[task.ranking] if task.higher_is_better else -self.values[task.ranking]

    def is_clearly_worse(self, other: "Verdict", task: Task) -> bool:
        """Whether the 95% interval of the paired loss lies above zero, and the loss is not negligible."""
        from scipy.stats import t

        shared = [name for name in self.by_example if name in other.by_example]
        if len(shared) < 2:
            return False
        ours, theirs = (np.array([verdict.by_example[name] for name in shared]) for verdict in (self, other))
        losses = theirs - ours if task.higher_is_better else ours - theirs
        margin = t.ppf(0.975, len(shared) - 1) * losses.std(ddof=1) / np.sqrt(len(shared))
        return bool(losses.mean() > max(margin, NEGLIGIBLE * abs(theirs.mean())))


def latent_patches(backbone: Backbone, picture: np.ndarray) -> np.ndarray:
    """About 256 patches of 3 x 3 latent pixels, one a row.

    Their Fréchet distance between real and generated images is `patch_fid`: a measure of colour and
    texture that needs few images, and no model but the VAE.
    """
    latent = backbone.encode(images.to_tensor([picture], backbone.device), 0.0)
    return F.unfold(latent, 3, stride=max(1, latent.shape[-1] // 16))[0].T.cpu().numpy()


def all_patches(scores: Scores) -> np.ndarray:
    return np.concatenate([patches for (patches,) in scores.features.values()])


class Validation:
    """Scores models on `data`, and remembers the verdicts on the start, the best and the published weights."""

    def __init__(self, data: Data, s: TrainingOptions, world: World) -> None:
        self.data, self.s, self.world, self.task = data, s, world, data.task
        self.folder = Path(s.out, "validation")
        self.keys: set[int] = set()  # Of the pictures scored.
        self.task.model(self.task.judge)
        settings = [getattr(s, name) for name in VALIDATION_FLAGS if name != "val_every"]
        rows = world.on_first(lambda: contents.fingerprints(data, {}))
        self.identity = fingerprint([data.s.data, rows, settings])
        self.verdicts: dict[str, Verdict] = {}

    def recall(self) -> None:
        """The verdicts of the run that is being continued, if they were reached in the same way."""
        path = self.folder / "verdicts.json"
        saved: Json = self.world.on_first(lambda: json.loads(path.read_bytes()) if path.exists() else {})
        if saved.get("identity") == self.identity:
            self.verdicts = {name: Verdict(**verdict) for name, verdict in saved["verdicts"].items()}

    def remember(self, name: str, verdict: Verdict) -> None:
        self.verdicts[name] = verdict
        state = {"identity": self.identity, "verdicts": {name: asdict(one) for name, one in self.verdicts.items()}}
        self.world.on_first(lambda: write_json(self.folder / "verdicts.json", state))

    def score(self, model: Model, step: int, trained_on: Collection[int]) -> tuple[Verdict, np.ndarray]:
        """The verdict, and a picture of the first examples."""
        task, scores, real = self.task, Scores(), Scores()
        rows: dict[int, list[np.ndarray]] = {}
        for examples in self.data.batches(chunks(self.world.share(range(self.data.count)), BATCH)):
            examples = [example for example in examples if example.key not in trained_on]
            detect_conditions(task, examples)
            if not (examples := usable(task, examples)):
                continue
            with torch.compiler.set_stance("force_eager"):  # Other shapes than training's would recompile.
                pictures = model.generate(examples, 0, self.s.cfg)
                made = [latent_patches(model.backbone, picture) for picture in pictures]
                wanted = [latent_patches(model.backbone, example.image) for example in examples]
            control = scoring.control(task, examples, pictures)
            scores.add(examples, control, Measured(made))
            real.add(examples, control, Measured(wanted))
            self.keys.update(example.key for example in examples)
            if not rows:
                rows = {
                    e.index: [e.image, e.c, picture] for e, picture in zip(examples[:SHOWN], pictures, strict=False)
                }
        scores, real = scores.gathered(self.world), real.gathered(self.world)
        self.keys = set().union(*self.world.gather(self.keys))
        require(
            scores.control,
            f"Every row of the validation data, {self.data.s.data}, is trained on or has no condition. "
            "Give --val-data other pictures, or none.",
        )
        values = {name: float(value[0]) for name, value in scores.of_task(task).items()}
        values["patch_fid"] = frechet_distance(all_patches(real), all_patches(scores))
        by_example = {str(index): value for index, value in scores.by_example(task).items()}
        return Verdict(step, values, by_example), plots.sheet(list(self.world.merge(rows).values())[:SHOWN])
