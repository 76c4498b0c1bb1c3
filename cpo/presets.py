"""The defaults that depend on the task, the models or the data. Later layers win:

1. the task's row: its data, its detectors and Table 9
2. the backbone
3. the objective
4. the miniature, with --tiny
5. the measured recipe, on any data or models but the paper's
6. the user's flags, which cpo.commands.cli adds
"""

import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from cpo import miniature, objectives
from cpo.backbones import BACKBONES, Backbone
from cpo.backbones.base import Published
from cpo.data import hold_out
from cpo.data.examples import Kind
from cpo.data.formats import shards
from cpo.errors import require
from cpo.objectives import RecipeChanges
from cpo.runtime import hub, runs
from cpo.settings import Common, Json, ModelOptions, TaskOptions
from cpo.tasks import TASKS, Task, TaskRow

PAPER_TASKS = dict(TASKS)  # As they are before any plug-in runs.
CURATED_BY: dict[Kind, str] = {"triplets": "cpo", "pairs": "dpo"}


@dataclass(frozen=True)
class Choice:
    """The flags that decide the others' defaults."""

    task: str = "pose"
    backbone: str = "sd15"
    objective: str = "cpo"
    tiny: bool = False
    base_model: str = ""
    controlnet: str = ""
    data: str = ""
    recipe: str = ""


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The models and data for a task, a backbone and a size."""

    runs: str  # The folder of its outputs.
    base_model: str
    plain: str
    start: str
    released: str
    detector: str
    judge: str
    reward_model: str
    source_data: str
    evaluation_data: str
    val_data: str
    triplets: str
    pairs: str = ""
    resolution: int
    guidance: float
    sampler_steps: int = 20
    sampling_batch: int
    samples: int = 4
    clip_model: str = "openai/clip-vit-base-patch16"
    fid_model: str = "inception"
    quality_model: str = "THUDM/ImageReward"
    steps: int
    known_scale: bool  # Whether beta and the margin have been tuned for it.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train."""

    controlnet: str = "start"
    steps: int
    batch_size: int
    lr: float | Literal["auto"]
    warmup: int = 0
    beta: float | Literal["auto"] = 5000.0
    margin: float | Literal["auto"]
    reg_weight: float
    regulariser: Literal["fresh", "shared"] = "fresh"
    anchor: float | Literal["auto"] = 0.0
    reward_weight: float
    prompt_dropout: float = 0.0
    ema: bool = False
    publish: Literal["last", "best"] = "last"
    colour_budget: float | None = 4.0
    save_every: int = 1000
    val_every: int = 500


# Ours, not the paper's: the defaults wherever its constants were not tuned.
MEASURED = RecipeChanges(
    lr="auto", beta="auto", margin="auto", regulariser="shared", anchor="auto", publish="best", val_every=40
)


def task_row(task: str) -> TaskRow:
    """A row copied from one of the paper's loses the ControlNets and triplets that belong to the original."""
    require(task in TASKS, f"--task {task} is unknown. Choose from {', '.join(TASKS)}, or add it with --plugin.")
    row = TASKS[task]
    if row.paper in ("", task):
        return row
    original = PAPER_TASKS[row.paper]
    for name in ("plain", "start", "released", "triplets"):
        if getattr(row, name) == getattr(original, name):
            row = replace(row, **{name: ""})  # type: ignore[arg-type]
    return row


def preset(choice: Choice) -> Preset:
    row = task_row(choice.task)
    require(choice.backbone in BACKBONES, f"--backbone {choice.backbone} is unknown. Choose from {list(BACKBONES)}.")
    published = Published(task=choice.task, plain=row.plain, start=row.start, released=row.released)
    backbone = BACKBONES[choice.backbone].preset(published)
    folder = choice.task if choice.backbone == "sd15" else f"{choice.task}-{choice.backbone}"
    full_size = Preset(
        runs=f"runs/{folder}",
        detector=row.detector,
        judge=row.judge,
        reward_model=row.reward_model,
        source_data=row.source_data,
        evaluation_data=row.evaluation_data,
        val_data=row.evaluation_data,
        triplets=row.triplets,
        base_model=backbone["base_model"],
        plain=backbone.get("plain", ""),
        start=backbone.get("start", ""),
        released=backbone.get("released", ""),
        resolution=backbone["resolution"],
        guidance=backbone["guidance"],
        sampling_batch=backbone.get("sampling_batch", 16),
        steps=backbone.get("steps", row.steps),
        known_scale=backbone.get("table_9", False) and choice.task in PAPER_TASKS,
    )
    return in_miniature(full_size, choice) if choice.tiny else full_size


def miniature_task(task: str) -> str:
    """The task whose miniature serves. A plug-in's takes that of the row it was copied from, or else Canny's."""
    if task not in PAPER_TASKS:
        return TASKS[task].paper if TASKS[task].paper in miniature.DETECTORS else "canny"
    require(
        task in miniature.DETECTORS,
        f"--task {task} has no miniature. Leave out --tiny, or choose from {', '.join(miniature.DETECTORS)}.",
    )
    return task


def in_miniature(full_size: Preset, choice: Choice) -> Preset:
    task = miniature_task(choice.task)
    has_miniature = BACKBONES[choice.backbone].has_miniature
    require(has_miniature or choice.base_model, f"--backbone {choice.backbone} has no miniature. Leave out --tiny.")
    is_own_task = task == choice.task
    scenes = replace(
        full_size,
        runs=f"{full_size.runs}-tiny",
        base_model=miniature.SCENES,
        plain=f"miniature:controlnet-{task}",
        start=f"miniature:controlnet-{task}",
        released="",
        source_data="scenes:train",
        evaluation_data="scenes:test",
        val_data="scenes:validation",
        triplets=f"miniature:pairs/{task}/cpo-0" if is_own_task else "",
        pairs=f"miniature:pairs/{task}/dpo-0" if is_own_task else "",
        resolution=64,
        guidance=2.0,
        sampler_steps=10,
        sampling_batch=64,
        samples=1,
        clip_model="miniature:clip",
        fid_model="miniature:clip",
        quality_model="none",
        known_scale=is_own_task and choice.base_model in ("", miniature.SCENES),
    )
    if TASKS[choice.task].detector == PAPER_TASKS[task].detector:
        scenes = replace(scenes, **miniature.DETECTORS[task])
    if choice.base_model != miniature.PHOTOS:
        return scenes
    controlnet = "miniature:controlnet-photos" if task == "canny" else ""
    return replace(
        scenes,
        runs=f"{full_size.runs}-photos",
        plain=controlnet,
        start=controlnet,
        triplets="",
        pairs="",
        clip_model="none",
        fid_model="facebook/dinov2-small",
    )


def has_its_models(choice: Choice) -> bool:
    """Whether the models are those that Table 9, or the miniature's rates, were tuned for, or were made by them."""
    chosen = preset(choice)
    if not chosen.known_scale or choice.base_model not in ("", chosen.base_model):
        return False
    own = ("", "start", "plain", "released", chosen.start, chosen.plain, chosen.released)
    made_by = runs.read_settings(Path(choice.controlnet).parent)
    return choice.tiny or choice.controlnet in own or bool(made_by and made_by.get("recipe", "paper") == "paper")


def recipe_name(choice: Choice, has_its_data: bool) -> str:
    """`paper` where its constants were tuned: on its data, from its models, and with a learning rate to go by."""
    objective = objectives.named(choice.objective)
    has_rate = objective.data[0] != "images" or "lr" in objective.recipe  # Table 9's is for pairs.
    return "paper" if has_rate and has_its_models(choice) and has_its_data else "measured"


def recipe(choice: Choice, name: str) -> Recipe:
    row, chosen, objective = task_row(choice.task), preset(choice), objectives.named(choice.objective)
    values = Recipe(
        steps=chosen.steps,
        batch_size=row.batch_size,
        lr=row.lr,
        margin=row.margin,
        reg_weight=row.reg_weight,
        reward_weight=row.reward_weight,
    )
    values = replace(values, **objective.recipe)
    if choice.tiny:
        small = replace(values, steps=200, batch_size=16, warmup=0, ema=False, save_every=100, val_every=100)
        task, like = miniature_task(choice.task), CURATED_BY.get(objective.data[0], "diffusion")
        rates = miniature.RATES.get((task, choice.objective), miniature.RATES[task, like])
        values = replace(small, margin=0.1, reg_weight=0.05, **rates)
    if choice.controlnet == hub.NEW:  # From nothing: there is no effect to measure, and no quality to keep.
        return replace(values, steps=600, lr=2e-3, warmup=50, prompt_dropout=0.15) if choice.tiny else values
    if name == "paper":
        return values
    not_its_own: Json = {key: value for key, value in MEASURED.items() if key not in objective.recipe}
    return replace(replace(values, **not_its_own), **objective.measured)


# Each stage's defaults


def shared(choice: Choice) -> Json:
    chosen = preset(choice)
    return {
        "task": choice.task,
        "backbone": choice.backbone,
        "tiny": choice.tiny,
        "base_model": chosen.base_model,
        "resolution": chosen.resolution,
        "sampler_steps": chosen.sampler_steps,
        "detector": chosen.detector,
        "judge": chosen.judge,
        "adapter_resize": "nearest" if TASKS[choice.task].kind.discrete else "bicubic",
        "colour_profiles": not is_published(choice.data or chosen.source_data),
    }


def for_curation(choice: Choice, generations: int) -> Json:
    """`generations` are those for one pair. The miniature spends the same number in all, whatever the objective."""
    chosen = preset(choice)
    return shared(choice) | {
        "objective": choice.objective,
        "data": f"scenes-{2048 // generations}:train" if choice.tiny else chosen.source_data,
        "out": f"{chosen.runs}/curate-{choice.objective}",
        "cfg": chosen.guidance,
        "batch_size": chosen.sampling_batch,
        "shard_size": chosen.sampling_batch * (16 if generations == 1 else 2),
        "quality_model": chosen.quality_model,
        "hold_out": hold_out.DEFAULT,
    }


def training_data(chosen: Preset, kind: Kind) -> str:
    """What curate.py made for this task, if that is whole; else the published pairs, if there are any."""
    if kind == "images":
        return chosen.source_data
    curated = f"{chosen.runs}/curate-{CURATED_BY[kind]}"
    if shards.is_complete(Path(curated)) and runs.read_settings(Path(curated))["limit"] is None:
        return curated
    return (chosen.triplets if kind == "triplets" else chosen.pairs) or curated


def for_training(choice: Choice) -> Json:
    chosen = preset(choice)
    data = choice.data or training_data(chosen, objectives.named(choice.objective).data[0])
    is_default = not choice.data and not Path(data).exists()  # Published, or yet to be curated from what is.
    has_its_data = is_published(chosen.source_data if is_default else data)
    name = choice.recipe or recipe_name(choice, has_its_data)
    inputs = {
        "objective": choice.objective,
        "recipe": name,
        "data": data,
        "colour_profiles": not has_its_data,
        "out": f"{chosen.runs}/{choice.objective}",
        "hold_out": hold_out.DEFAULT,
        "val_data": chosen.val_data if has_its_data else "auto",
        "cfg": chosen.guidance,
        "fid_model": chosen.fid_model,
        "reward_model": chosen.reward_model,
    }
    return shared(choice) | inputs | asdict(recipe(choice, name))


def for_evaluation(choice: Choice) -> Json:
    chosen = preset(choice)
    return shared(choice) | {
        "data": chosen.evaluation_data,
        "out": f"{chosen.runs}/evaluate",
        "cfg": [chosen.guidance],
        "samples": chosen.samples,
        "batch_size": chosen.sampling_batch,
        "clip_model": chosen.clip_model,
        "fid_model": chosen.fid_model,
    }


def for_variance(choice: Choice) -> Json:
    chosen = preset(choice)

    def curations(method: str, shipped: str) -> list[str]:
        if shipped.startswith("miniature:"):
            return [f"miniature:pairs/{choice.task}/{method}-{seed}" for seed in (0, 1)]
        return [f"{chosen.runs}/curate-{method}"]

    return shared(choice) | {
        "data": "scenes:test",
        "limit": 256,
        "out": f"{chosen.runs}/variance",
        "cpo_data": curations("cpo", chosen.triplets),
        "dpo_data": curations("dpo", chosen.pairs),
    }


def paper_protocol(task: str) -> Json:
    """The settings under which the paper evaluates. Empty for a task that it does not have."""
    if task not in PAPER_TASKS:
        return {}
    values = for_evaluation(Choice(task)) | {
        "control_scale": 1.0,
        "control_side": "both",
        "negative_prompt": "",
        "crop": False,
    }
    for name in ("task", "tiny", "backbone", "adapter_resize", "out", "batch_size", "cfg"):
        del values[name]
    if values["judge"] == "auto":
        del values["judge"]
    return values


# From settings to what they name


def of(s: Common) -> Preset:
    return preset(Choice(s.task, s.backbone, tiny=s.tiny, base_model=s.base_model))


def controlnet(s: Common, name: str) -> str:
    """`start`, `plain` and `released` stand for the task's own ControlNets."""
    if name not in ("start", "plain", "released"):
        return name
    found: str = getattr(of(s), name)
    require(
        found,
        f"No '{name}' ControlNet is known for this task and backbone. Name one with --controlnet, "
        "or train one with: train.py --objective diffusion --controlnet new",
    )
    return found


def task_of(controlnet: str) -> str:
    """The task that a ControlNet was made for, if it is the miniature's or was trained here; else nothing."""
    if name := re.fullmatch(r"miniature:controlnet-(\w+)", controlnet):
        return "canny" if name[1] == "photos" else name[1]
    runs_above = (runs.read_settings(folder) for folder in Path(controlnet).parents[:2])  # Also of best/controlnet.
    return next((saved["task"] for saved in runs_above if saved.get("stage") == "train"), "")


def is_published(data: str) -> bool:
    """Whether this is the paper's data or the miniature's, or was curated from it. Those have their own splits."""
    name = hold_out.parse(runs.read_settings(Path(data)).get("data", data))
    known = {one for row in PAPER_TASKS.values() for one in (row.source_data, row.evaluation_data, row.triplets)}
    is_drawn = bool(name.split and re.fullmatch(r"scenes(-\d+)?", name.location))
    return name.location in known or is_drawn or name.location.startswith("miniature:")


def unused(s: Common) -> set[str]:
    """The flags that only other tasks, backbones and kinds of data read."""
    optional = {"adapter", "adapter_resize", "label_ids", "snap_colours"}
    if is_published(s.data) or runs.read_settings(Path(s.data)):
        optional.add("hold_out")
    return optional - {*BACKBONES[s.backbone].reads, *TASKS[s.task].kind.reads}


def check_sides(s: ModelOptions) -> None:
    sides = s.control_side if isinstance(s.control_side, list) else [s.control_side]  # Evaluation takes several.
    require(
        BACKBONES[s.backbone].has_sides or "prompted" not in sides,
        f"--backbone {s.backbone} has no unprompted half of CFG to leave the ControlNet out of. "
        "Leave out --control-side, and try --control-scale instead.",
    )


def task(s: TaskOptions, device: torch.device) -> Task:
    return TASKS[s.task].kind(s, device)


def has_reward(s: TaskOptions) -> bool:
    return TASKS[s.task].kind.reward is not Task.reward


def backbone(s: ModelOptions, device: torch.device) -> Backbone:
    return BACKBONES[s.backbone](s, device)
