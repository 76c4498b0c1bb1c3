"""Setting training up: its settings, its data and its models."""

from dataclasses import replace
from pathlib import Path

from cpo import presets
from cpo.commands import hints
from cpo.data import held_out_data, inputs
from cpo.data.dataset import Data
from cpo.data.examples import Kind
from cpo.data.formats import origin
from cpo.errors import require
from cpo.models import Model
from cpo.objectives import Models, Objective
from cpo.runtime import hub, runs
from cpo.runtime.runs import Run
from cpo.settings import VALIDATION_FLAGS, TrainingOptions
from cpo.training import checkpoints
from cpo.training.validation import Validation

RESUME_POLICY = runs.ResumePolicy(
    "train",
    work=("checkpoint-*", "controlnet", "validation/step-*[1-9]*.png"),
    free=(
        *("micro_batch_size", "cache_gib", "save_every", "keep", "recipe", "r", "automatic", "val_data", "fid_model"),
        *VALIDATION_FLAGS,
        *inputs.DATA_NAMES,
    ),
    grows=("steps",),
)
# A continued run keeps these unless they are given, since their defaults depend on the data, the models or the release.
KEPT = (
    *("batch_size", "warmup", "lr", "beta", "margin", "regulariser", "anchor"),
    *("publish", "hold_out", "val_data", "val_every"),
)


def check(s: TrainingOptions, objective: Objective) -> None:
    """Refuse an objective that the task or the starting model cannot serve."""
    if "reward_model" in objective.reads:
        require(
            presets.has_reward(s) and s.values()["reward_model"],
            f"ControlNet++ published no reward for {s.task}. Use --objective cpo, guided, dpo or diffusion.",
        )
    require(
        s.controlnet != hub.NEW or not objective.has_reference,
        "--controlnet new ignores its condition, so it has no preferences yet. Start with --objective diffusion.",
    )


def resolved[S: TrainingOptions](s: S) -> S:
    saved = runs.settings_of_work(Path(s.out), RESUME_POLICY)
    measured = {name for name in saved.get("automatic", ()) if getattr(s, name) == "auto"}
    changes = {name: saved[name] for name in KEPT if name in saved and (name not in s.given or name in measured)}
    if "steps" not in s.given:
        changes["steps"] = max(s.steps, saved.get("steps", 0))
    if presets.is_published(s.data):
        changes["hold_out"] = 0.0
        if s.val_data == "auto":
            changes["val_data"] = presets.of(s).val_data
    return replace(s, controlnet=presets.controlnet(s, s.controlnet), **changes)


def remedy(s: TrainingOptions, kind: Kind) -> str:
    if kind == "images":
        return "source images. Give --data the data that curate.py would read"
    objective = presets.CURATED_BY[kind]
    return f"{objective.upper()} {kind}. Make them with: {hints.command('curate', s, {'objective': objective})}"


def open_data(run: Run, s: TrainingOptions, objective: Objective) -> Data:
    needed = remedy(s, objective.data[0])
    exists = "data" in s.given or presets.is_published(s.data) or Path(s.data).exists()
    require(exists or objective.data[0] == "images", f"{s.data} does not exist. This needs {needed}")
    data = held_out_data.open_divided(run, s, presets.task(s, run.world.device), "train", s.hold_out)
    require(data.kind in objective.data, f"{s.data} holds {data.kind}, but this needs {needed}")
    if not run.saved:
        origin.check(s.data, data.source.origin, s)
    inputs.to_data(run, data, "Training on")
    return data


def open_validation(run: Run, s: TrainingOptions, data: Data) -> Validation | None:
    if s.val_data == "none":
        return None
    if held_out := held_out_data.for_validation(s, data):
        run.world.say(f"Validating on {held_out.describe()}")
        return Validation(held_out, s, run.world, is_held_out=True)
    run.world.say(
        "No held-out images came with this data, so validation uses training images. That guards the quality, "
        "but flatters the gain. --val-data names other images."
    )
    return Validation(data, s, run.world, is_held_out=False)


def load_models(run: Run, s: TrainingOptions, objective: Objective, data: Data) -> Models:
    """The policy is the latest checkpoint's, if there is one."""
    checkpoint = checkpoints.latest(run.folder)
    require(
        checkpoint or not (run.folder / "controlnet").exists(),
        f"{s.out} holds a finished run whose checkpoints are gone, so it cannot be continued. To train on from its "
        f"result, give --controlnet {run.folder / 'controlnet'} and another --out.",
    )
    run.world.say(f"Starting from {s.controlnet}")
    backbone = presets.backbone(s, run.world.device)
    inputs.count_cut_captions(run, data, backbone)
    policy = Model(backbone, backbone.load_controlnet(checkpoint.controlnet if checkpoint else s.controlnet, True))
    reference = Model(backbone, backbone.load_reference(s.controlnet)) if objective.has_reference else policy
    run.depend_on(controlnet_sha256=hub.sha256(s.controlnet), **inputs.of_models(s, backbone))
    return Models(backbone, policy, reference, data.task)
