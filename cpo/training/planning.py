"""What the settings leave open until the data and the models are known."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from cpo import batches, presets
from cpo.batches import Batch, Draw, MicroBatch
from cpo.data.dataset import Data, chunks
from cpo.errors import require
from cpo.objectives import OBJECTIVES, Models
from cpo.runtime import memory
from cpo.runtime.distributed import World
from cpo.runtime.runs import Run
from cpo.settings import TrainingOptions
from cpo.training import ahead, checkpoints
from cpo.training.state import TrainState

MOST_EPOCHS = 100  # Over a user's data, by default.
FEWEST_STEPS_AN_EPOCH = 16  # By default, the batch shrinks towards SMALL_BATCH to allow these.
SMALL_BATCH = 16
CPU_PIXELS = 512**2  # In one micro-batch.
PROBED = 16  # Examples for the trial step's gradient, and as many again for its effect.
LOSS_SCALE = 1024.0  # Keeps that gradient from vanishing in float16.


@dataclass(frozen=True)
class Plan:
    """The values that a run trains with, where its settings give only a limit or `auto`."""

    steps: int
    batch_size: int
    warmup: int
    micro_batch_size: int | None
    lr: float | Literal["auto"]
    beta: float | Literal["auto"]
    margin: float | Literal["auto"] | None
    anchor: float | Literal["auto"]

    def applied_to[S: TrainingOptions](self, s: S) -> S:
        """The settings as an objective sees them."""
        return replace(s, **asdict(self))


def pending(s: TrainingOptions) -> dict[str, str]:
    """For --dry-run."""
    measured = [
        name for name in ("lr", "beta", "margin", "anchor") if getattr(s, name) == "auto" and name not in s.unused()
    ]
    fitted = [] if presets.is_published(s.data) else sorted({"steps", "batch_size", "warmup"} - s.given)
    limits = {name: f"by the data's size, at most {getattr(s, name)}" for name in fitted if getattr(s, name)}
    return dict.fromkeys(measured, "auto") | limits


def fit_schedule(s: TrainingOptions, count: int, ranks: int, given: set[str]) -> tuple[int, int, int]:
    """The steps, batch size and warm-up for `count` examples. The paper's are for tens of thousands."""
    steps, batch_size, warmup = s.steps, s.batch_size, s.warmup
    if "batch_size" not in given:
        smallest = math.lcm(SMALL_BATCH, ranks)
        batch_size = min(batch_size, smallest * max(1, count // (FEWEST_STEPS_AN_EPOCH * smallest)))
    if "steps" not in given and s.decay_steps is None:
        steps = min(steps, math.ceil(MOST_EPOCHS * count / batch_size))
    if "warmup" not in given:
        warmup = min(warmup, steps // 4)
    return steps, batch_size, warmup


def schedule(run: Run, s: TrainingOptions, data: Data) -> Plan:
    """The part of the plan that needs no model."""
    steps, batch_size, warmup = s.steps, s.batch_size, s.warmup
    if not presets.is_published(s.data):
        given = {*s.given, "batch_size", "warmup"} if run.saved else {*s.given}
        steps, batch_size, warmup = fit_schedule(s, data.count, run.world.size, given)
        steps = max(steps, run.saved.get("steps", 0))
    require(
        batch_size % run.world.size == 0,
        f"{run.world.size} processes cannot share --batch-size {batch_size}. Use a number that divides it.",
    )
    values = s.values()
    return Plan(steps, batch_size, warmup, s.micro_batch_size, s.lr, values["beta"], values["margin"], values["anchor"])


@torch.no_grad()
def on_first_pairs(measure: Callable[[Batch], Tensor], count: int, data: Data, models: Models, world: World) -> Tensor:
    """`measure` for each of the first examples. They go four at a time, on any number of ranks, so it rounds alike."""
    parts = [MicroBatch(0, range(four[0], four[-1] + 1), count) for four in chunks(range(count), 4)]
    own = batches.stream(data, models.backbone, world.for_this_rank(parts))
    return torch.cat(list(world.merge({batch.positions.start: measure(batch).cpu() for batch in own}).values()))


def micro_batch_size(s: TrainingOptions, data: Data, models: Models, state: TrainState) -> int:
    """A divisor of a rank's part of the batch, the same on every rank: on a GPU, the largest that fits.

    The models are compiled here, where a signal still stops the run at once and a failure can be answered.
    """
    world, (backbone, policy, reference, _) = state.world, models
    per_rank = s.batch_size // world.size
    sizes = [size for size in range(1, min(per_rank, s.micro_batch_size or per_rank) + 1) if per_rank % size == 0]
    if s.micro_batch_size:
        sizes = sizes[-1:]

    def worst_case(size: int) -> None:
        """A pass at t = 0, where ControlNet++ decodes every image. It leaves no trace."""
        (batch,) = batches.stream(data, backbone, [MicroBatch(0, range(size), size)])
        batch = replace(batch, step_t=0 * batch.step_t, draw=Draw(batch.draw.epsilon, 0 * batch.draw.t))
        count = ahead.steps_at_once(backbone, s, size, per_rank)
        ready = ahead.with_frozen_passes([batch] * count, count, models, s)
        try:
            OBJECTIVES[s.objective].terms(models, next(ready), s)["loss"].mean().backward()
        finally:
            state.gradient.zero_()

    def compile_models() -> bool:
        checkpoint = checkpoints.latest(Path(s.out))
        steps_left = s.steps - (checkpoint.step if checkpoint else 0)
        return steps_left > 0 and backbone.compile_for_training([policy.net, reference.net], steps_left * per_rank)

    if not memory.can_try(world.device):
        size = max(size for size in sizes if size == sizes[0] or size * s.resolution**2 <= CPU_PIXELS)
        if compile_models():
            worst_case(size)
        return size

    world.all_reduce(state.gradient)  # It is zero, and stays so. NCCL takes its buffers now, before the trials.
    fitting = memory.Fitting(worst_case, sizes, lambda: backbone.save_memory(policy.net), world)
    size = fitting.choose()
    compile_models()
    size = fitting.confirm(size)
    world.say(f"Each rank takes its {per_rank} examples of a step in micro-batches of {size}.")
    return size


def measure_learning_rate(s: TrainingOptions, data: Data, models: Models, state: TrainState) -> float:
    """The learning rate at which one step changes the prediction by the objective's `step_size`.

    That is a share of the ControlNet's own effect, ‖ε(c) − ε_base‖, so it has no unit and does not depend on the
    model's width. AdamW's first step is lr times the gradient's sign. It is tried here, judged on other examples,
    and taken back.
    """
    objective, (backbone, policy, _, _) = OBJECTIVES[s.objective], models

    def examples(first: int) -> list[Batch]:
        groups = chunks(range(first, first + PROBED), s.micro_batch_size or 1)
        parts = [MicroBatch(0, range(group[0], group[-1] + 1), 2 * PROBED) for group in groups]
        return list(batches.stream(data, backbone, parts))

    for batch in examples(0):
        (LOSS_SCALE * objective.terms(models, batch, s)["loss"].sum() / PROBED).backward()
    state.gradient.nan_to_num_().sign_()

    with torch.no_grad():
        inputs = [(batch.noisy(backbone), batch.condition) for batch in examples(PROBED)]
        before = torch.cat([policy(one)[0] for one in inputs])
        effect = (before - torch.cat([policy.without_control(*one) for one in inputs])).norm().item()
        lr = 1e-4
        for _ in range(3):  # The change is not quite proportional to the rate, so the guess is refined.
            with state.holding({name: p - lr * p.grad for name, p in state.parameters.items() if p.grad is not None}):
                change = (torch.cat([policy(one)[0] for one in inputs]) - before).norm().item()
            require(
                effect > 0 and 0 < change < math.inf,
                "The learning rate cannot be measured: the ControlNet has no effect, or the loss has no gradient. "
                "Give --lr, or train the ControlNet with --objective diffusion first.",
            )
            lr *= objective.step_size * effect / change
    state.gradient.zero_()
    return float(f"{lr:.2g}")


def complete(plan: Plan, run: Run, s: TrainingOptions, data: Data, models: Models, state: TrainState) -> Plan:
    """Add the micro-batch size and the learning rate, and put the plan in the run's settings."""
    plan = replace(plan, micro_batch_size=micro_batch_size(plan.applied_to(s), data, models, state))
    if plan.lr == "auto":
        planned = plan.applied_to(s)
        with torch.compiler.set_stance("force_eager"):  # Its passes have other shapes, which would recompile.
            plan = replace(plan, lr=run.world.on_first(lambda: measure_learning_rate(planned, data, models, state)))
    automatic = [name for name, value in asdict(plan).items() if getattr(s, name) == "auto" != value]
    run.depend_on(**asdict(plan), automatic=run.saved.get("automatic", automatic))
    run.world.say(f"Training for {plan.steps:,} steps of {plan.batch_size}, at a learning rate of {plan.lr:g}.")
    return plan
