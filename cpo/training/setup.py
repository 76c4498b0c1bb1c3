"""Setting training up: its data, its models and the size of its passes."""

from dataclasses import replace
from pathlib import Path

from cpo import batches, presets
from cpo.batches import Draw, Slot
from cpo.data import inputs
from cpo.data.dataset import Data
from cpo.errors import require
from cpo.models import Model
from cpo.objectives import Models, Objective
from cpo.runtime import hub, memory, runs
from cpo.runtime.runs import Run
from cpo.settings import VALIDATION_FLAGS, TrainingOptions
from cpo.training import checkpoints, training_data
from cpo.training.optimizer import Optimizer
from cpo.training.validation import Validation

CPU_PIXELS = 512**2  # In one pass.
RULES = runs.Rules(
    "train",
    work=("checkpoint-*", "controlnet", "validation/step-*[1-9]*.png"),
    free=("micro_batch_size", "save_every", "keep", "val_data", *VALIDATION_FLAGS, "r", "automatic"),
    grows=("steps",),
)


def complete(s: TrainingOptions, objective: Objective) -> None:
    """Fill in the defaults that depend on other flags, and refuse an objective that the task cannot serve."""
    if "reward_model" in objective.reads:
        require(
            presets.has_reward(s) and s.values()["reward_model"],
            f"ControlNet++ published no reward for {s.task}. Use --objective cpo, dpo or diffusion.",
        )
    require(
        s.controlnet != hub.NEW or not objective.has_reference,
        "--controlnet new ignores its condition, so it has no preferences yet. Start with --objective diffusion.",
    )
    s.controlnet = presets.controlnet(s, s.controlnet)
    if presets.is_published(s.data):
        s.hold_out = 0.0
        if s.val_data == "auto":
            s.val_data = presets.of(s).val_data
    elif "val_data" not in s.given and ("data" in s.given or Path(s.data).exists()):
        s.val_data = "auto"


def open_data(run: Run, s: TrainingOptions, objective: Objective) -> tuple[Data, Validation | None]:
    is_users = not presets.is_published(s.data)
    data = training_data.open_for(run, s, presets.task(s, run.world.device), objective.data, is_users)
    held_out = training_data.for_validation(s, data)
    if held_out:
        run.world.say(f"Validating on {held_out.describe()}")
    elif s.val_data == "auto":
        run.world.say("No rows are held out from this data, so there is no validation. --val-data names other data.")
    return data, Validation(held_out, s, run.world) if held_out else None


def load_models(run: Run, s: TrainingOptions, objective: Objective, data: Data) -> tuple[Models, Optimizer]:
    """The policy is the latest checkpoint's, if there is one."""
    run.world.say(f"Starting from {s.controlnet}, for {s.steps:,} steps of {s.batch_size}")
    backbone = presets.backbone(s, run.world.device)
    checkpoint = checkpoints.latest(run.folder)
    policy = Model(backbone, backbone.load_controlnet(checkpoint.controlnet if checkpoint else s.controlnet, True))
    reference = Model(backbone, backbone.load_reference(s.controlnet)) if objective.has_reference else policy
    run.tie(controlnet_sha256=hub.sha256(s.controlnet), **inputs.of_models(s, backbone))

    optimizer = Optimizer(policy.net, run.world, backbone.dtype, s.ema)
    if checkpoint:
        checkpoint.restore(optimizer)
    return Models(backbone, policy, reference, data.task), optimizer


def micro_batch(
    run: Run, s: TrainingOptions, objective: Objective, data: Data, models: Models, optimizer: Optimizer
) -> int:
    """How many examples a pass takes: a divisor of this process's share of the batch, the same on all of them."""
    world, share = run.world, s.batch_size // run.world.size
    sizes = [size for size in range(1, min(share, s.micro_batch_size or share) + 1) if share % size == 0]
    if s.micro_batch_size:
        sizes = sizes[-1:]
    if not memory.can_try(world.device):
        return max(size for size in sizes if size == sizes[0] or size * s.resolution**2 <= CPU_PIXELS)

    def worst_case(size: int) -> None:
        """A pass at t = 0, where ControlNet++ decodes every image. It leaves no trace."""
        (batch,) = batches.stream(data, models.backbone, [Slot(0, range(size), size)])
        batch = replace(batch, step_t=0 * batch.step_t, draw=Draw(batch.draw.epsilon, 0 * batch.draw.t))
        try:
            optimizer.backward(objective.terms(models, batch, s)["loss"].mean())
        finally:
            optimizer.gradient.zero_()

    optimizer.allocate()
    size = memory.micro_batch(worst_case, sizes, lambda: models.backbone.save_memory(models.policy.net), world)
    world.say(f"Each process takes its {share} examples of a step in passes of {size}.")
    return size
