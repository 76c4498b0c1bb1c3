"""The things that are scored: each ControlNet at each setting, and other methods' folders."""

import copy
import itertools
from concurrent.futures import Executor
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpo import presets
from cpo.data import inputs
from cpo.data.dataset import Data
from cpo.evaluation import generated
from cpo.metrics.quality import colour_shift
from cpo.metrics.scoring import Scores
from cpo.models import Model
from cpo.runtime import hub
from cpo.runtime.runs import Run
from cpo.settings import Common, EvaluationOptions, Json, Side


class Setting(NamedTuple):
    """How a ControlNet is sampled. Another method's images have none of the three."""

    cfg: float | None = None
    control_scale: float | None = None
    control_side: Side | None = None


@dataclass
class Method:
    """One model at one setting, or one folder of another method's images."""

    name: str
    label: str
    setting: Setting
    pictures: generated.Pictures
    scores: Scores = field(default_factory=Scores)
    colours: dict[int, list[np.ndarray]] = field(default_factory=dict)  # For each example, each sample's mean colour.

    def describe(self, real: Scores, first_row: list["Method"]) -> Json:
        """The entries of a row that need no resampling."""
        row: Json = {"controlnet": self.name, "label": self.label} | self.setting._asdict()
        row["images"] = sum(map(len, self.scores.control.values()))
        row["fid"] = self.scores.fid(real)
        row["colour_shift"] = shift_between([self], first_row)
        row["clip"] = self.scores.clip_score()
        return row


def shift_between(row: list[Method], other_row: list[Method]) -> float:
    """The colour shift between all the images of two rows."""

    def colours(seeds: list[Method]) -> list[np.ndarray]:
        return [colour for method in seeds for samples in method.colours.values() for colour in samples]

    return colour_shift(colours(row), colours(other_row))


def by_row(methods: list[Method]) -> list[list[Method]]:
    """Methods with one label and one setting are seeds, and share a row."""
    rows: dict[tuple[str, Setting], list[Method]] = {}
    for method in methods:
        seeds = rows.setdefault((method.label, method.setting), [])
        if all(method.name != other.name for other in seeds):  # A model named twice is not two seeds.
            seeds.append(method)
    return list(rows.values())


def row_of(models: list[Json], of_mean: Json) -> Json:
    """A label's row. With several seeds: the figures of their mean, each with its deviation, and the seeds' rows."""
    if len(models) == 1:
        return models[0]
    row = models[0] | of_mean | {"controlnet": models[0]["label"], "images": sum(one["images"] for one in models)}
    for key in ("fid", "clip", *(key for key in of_mean if not key.endswith("_ci"))):
        values = [model[key] for model in models]
        is_known = None not in values
        row[f"{key}_sd"] = float(np.std(values, ddof=1)) if is_known else None
        if key not in of_mean:
            row[key] = float(np.mean(values)) if is_known else None
    return row | {"seeds": models}


def for_backbone(s: EvaluationOptions, scale: float, side: Side) -> Common:
    """The settings with one control scale and one side, as a backbone takes them."""
    values = {one.name: getattr(s, one.name) for one in fields(Common)}
    return replace(Common(**values), control_scale=float(scale), control_side=side)


def load_controlnets(
    run: Run, s: EvaluationOptions, labels: list[str], data: Data, writers: Executor
) -> tuple[list[Method], Json]:
    """Each ControlNet at each setting, and what the protocol says of the models."""
    locations = {name: presets.controlnet(s, name) for name in s.controlnet}
    described: Json = {name: {"location": place, "sha256": hub.sha256(place)} for name, place in locations.items()}
    backbone = presets.backbone(for_backbone(s, s.control_scale[0], s.control_side[0]), run.world.device)
    inputs.count_cut_captions(run, data, backbone)
    nets = {name: backbone.load_controlnet(location) for name, location in locations.items()}
    base_hashes = run.world.on_first(backbone.sha256)
    base_key = generated.base_key(backbone, base_hashes, s.plugin)
    keys = {name: generated.controlnet_key(net) for name, net in nets.items()}

    models = list(zip(s.controlnet, labels, strict=False))
    grid = list(itertools.product(s.cfg, models, s.control_scale, s.control_side))
    backbone.compile_for_sampling(
        list(nets.values()), data.count * s.samples * len(grid) / run.world.size, s.batch_size
    )

    methods = []
    folders: dict[Path, generated.OwnImages] = {}  # Rows with the same inputs share their images.
    for cfg, (name, label), scale, side in grid:
        sampler = copy.copy(backbone)  # The same networks under other settings.
        sampler.s = for_backbone(s, scale, "both" if cfg == 1 else side)  # CFG 1 has no unprompted half.
        folder = run.folder / "images" / generated.folder_name(base_key, keys[name], sampler.s, cfg)
        folders.setdefault(folder, generated.OwnImages(folder, Model(sampler, nets[name]), cfg, writers))
        methods.append(Method(name, label, Setting(cfg, scale, side), folders[folder]))
        described[name].setdefault("folders", []).append(f"images/{folder.name}")

    return methods, {
        "controlnets": described,
        "base_model_sha256": base_hashes,
        "sampler": backbone.sampler,
        "has_sides": backbone.has_sides,
        "dtype": str(backbone.dtype).removeprefix("torch."),
    }
