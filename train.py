"""Stage 2: fine-tune a ControlNet.

torchrun --nproc_per_node=8 train.py --task pose
python train.py --task pose --tiny
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Literal, Self

import torch
from cpo.stages.loss import errors
from torch import Tensor

from cpo import batches, objectives, presets
from cpo.backbones.base import Backbone, Noisy
from cpo.backbones.cache import Caches
from cpo.batches import Batch, MicroBatch
from cpo.commands import cli
from cpo.data.dataset import Data
from cpo.errors import require
from cpo.objectives import CPO_FLAGS, GUIDED_FLAGS, OBJECTIVES, REWARD_FLAGS, Models, Objective, RecipeChanges, Terms
from cpo.runtime import runs
from cpo.settings import TrainingOptions
from cpo.stages import loss
from cpo.training import ahead, planning, setup
from cpo.training.monitor import Monitor, Trained
from cpo.training.planning import Plan
from cpo.training.state import TrainState, flatten
from cpo.training.workers import ALONE, Workers, workers_for

MAX_NORM = 1.0  # Of the gradient, as in the authors' code.


@dataclass(frozen=True, kw_only=True)
class Settings(TrainingOptions):
    """Fine-tune a ControlNet. On the paper's data and models, CPO's defaults are its Table 9."""

    beta: float | Literal["auto"]
    """Eq. 8's alpha is beta / 2. auto: alpha = 1 / r, where r is the root mean square of the reference's d."""
    margin: float | Literal["auto"] | None
    """m in Eq. 10. auto: 3 r. None is Table 7's "no margin"."""
    reg_weight: float
    """Lambda in Eq. 11."""
    regulariser: Literal["fresh", "shared"]
    """Eq. 11's own t' and noise, or the winner's pass: the same loss in expectation, for a quarter less work."""
    reversed_hinge: float = 0.0
    """The share of the loss given to the released code's reversed hinge, where it is 0.1."""
    anchor: float | Literal["auto"]
    """Ours: the weight of the term that keeps the colours from shifting. auto: 80 r. 0 turns it off."""
    guidance_weight: float = 1.8
    """w in the guided loss: how far beyond the starting model its target lies."""
    reward_model: str
    reward_weight: float
    reward_max_t: int = 200

    def number(self, name: str) -> float:
        """A flag that may have been `auto`. By the time of the first step it has been measured, if it can be."""
        value = getattr(self, name)
        require(value != "auto", f"--{name} cannot be measured without a term d_theta. Return one, or give a value.")
        return float(value)

    @property
    def alpha(self) -> float:
        return self.number("beta") / 2

    @property
    def m(self) -> float | None:
        return None if self.margin is None else self.number("margin")

    def check(self) -> None:
        super().check()
        self.at_least(0, "beta", "margin", "reg_weight", "anchor", "guidance_weight", "reward_weight")
        require(0 <= self.reversed_hinge <= 1, "--reversed-hinge is a share. Give a value from 0 to 1.")
        setup.check(self, objectives.named(self.objective))

    def resolved(self) -> Self:
        return setup.resolved(self)

    def pending(self) -> dict[str, str]:
        return planning.pending(self)

    def unused(self) -> set[str]:
        idle = {*CPO_FLAGS, *GUIDED_FLAGS, *REWARD_FLAGS} - set(OBJECTIVES[self.objective].reads)
        return super().unused() | idle | presets.unused(self)


# An objective runs the passes that its equation needs. `errors` gives e = ‖ε − ε_model(x_t, c, t)‖² for each (x_t, c).


@dataclass
class Passes:
    """What CPO's passes give, for each example. It unpacks as the paper's three."""

    d_theta: Tensor
    d_ref: Tensor
    pretrain: Tensor
    anchor: Tensor

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.d_theta, self.d_ref, self.pretrain))


@torch.no_grad()
def cpo_frozen(models: Models, batch: Batch, s: Settings) -> tuple[Noisy, Noisy, Tensor, Tensor]:
    """The passes that no trained weight enters: the noisy image, and the reference's two predictions."""
    backbone, _, reference, _ = models
    if s.regulariser == "fresh":
        x_t, x_fresh = batch.noisy_twice(backbone)  # Eq. 1 at t with ε, and at t' with ε'.
    else:
        x_t = x_fresh = batch.noisy(backbone)
    ref_w, ref_l = reference((x_t, batch.condition), (x_t, batch.losing_condition))
    return x_t, x_fresh, ref_w, ref_l


def cpo_passes(models: Models, batch: Batch, s: Settings) -> Passes:
    """Eq. 8 for CPO: one image, two conditions. Also Eq. 11's L_pretrain."""
    x_t, x_fresh, ref_w, ref_l = batch.frozen or cpo_frozen(models, batch, s)  # The loop may have run them ahead.
    policy, c_w, c_l = models.policy, batch.condition, batch.losing_condition
    e = partial(loss.denoising_error, x_t.target)  # e(prediction) = ‖ε − prediction‖²

    if s.regulariser == "fresh":
        theta_w, theta_l, theta_fresh = policy((x_t, c_w), (x_t, c_l), (x_fresh, c_w))
        pretrain = loss.denoising_error(x_fresh.target, theta_fresh)
    else:  # t' and ε' have the distribution of t and ε, so the winner's error serves.
        theta_w, theta_l = policy((x_t, c_w), (x_t, c_l))
        pretrain = e(theta_w)
    d_theta = loss.difference(e(theta_w), e(theta_l))
    d_ref = loss.difference(e(ref_w), e(ref_l))
    return Passes(d_theta, d_ref, pretrain, loss.anchor(theta_w, ref_w))


def cpo(models: Models, batch: Batch, s: Settings) -> Terms:
    """Eqs. 10 and 11, plus our anchor where it is on."""
    passes = cpo_passes(models, batch, s)
    d_theta, d_ref, pretrain = passes
    alpha, m = s.alpha, s.m
    preference = loss.cpo_loss(d_theta, d_ref, alpha, m)
    if s.reversed_hinge:
        preference = preference.lerp(loss.reversed_hinge(d_theta, d_ref, alpha, m), s.reversed_hinge)
    total = loss.total_loss(preference, pretrain, s.reg_weight)
    return {
        "loss": total + s.number("anchor") * passes.anchor,
        "cpo_loss": preference,
        "pretrain_loss": pretrain,
        "anchor_loss": passes.anchor,
        "d_theta": d_theta,
        "weight": loss.cpo_weight(d_theta, d_ref, alpha),
        "active": loss.hinge(d_theta, m) != 0,
    }


def dpo(models: Models, batch: Batch, s: Settings) -> Terms:
    """Eq. 5: two images, one condition."""
    backbone, policy, reference, _ = models
    x_w = batch.noisy(backbone)
    x_l = batch.noisy_loser(backbone)
    c = batch.condition

    with torch.no_grad():
        d_ref = loss.difference(*errors(reference, (x_w, c), (x_l, c)))
    d_theta = loss.difference(*errors(policy, (x_w, c), (x_l, c)))
    return {
        "loss": loss.dpo_loss(d_theta, d_ref, s.alpha),
        "d_theta": d_theta,
        "weight": loss.cpo_weight(d_theta, d_ref, s.alpha),
    }


def diffusion(models: Models, batch: Batch, s: Settings) -> Terms:
    """Eq. 11's second term alone."""
    backbone, policy, _, _ = models
    x_t = batch.noisy(backbone)
    (e,) = errors(policy, (x_t, batch.condition))
    return {"loss": e}


def estimated_images(backbone: Backbone, x_t: Noisy, prediction: Tensor, chosen: list[int]) -> Tensor:
    """The one-step estimate of x_0, decoded for the chosen examples."""
    x_0 = loss.one_step_estimate(x_t.x_t, prediction, *backbone.scales(x_t.t))
    return backbone.decode(x_0[chosen]).clamp(0, 1)


def consistency_of(
    estimates: Tensor, chosen: list[int], compare: Callable[..., tuple[Tensor, Tensor]], batch: Batch
) -> Tensor:
    """What the reward model finds in those images, held against their conditions."""
    found, wanted = compare(estimates, batch.image[chosen], [batch.labels[i] for i in chosen])
    return loss.consistency_loss(found, wanted)


def reward(models: Models, batch: Batch, s: Settings) -> Terms:
    """ControlNet++: the diffusion loss, plus consistency of the one-step estimate where t is small."""
    backbone, policy, _, task = models
    x_t = batch.noisy(backbone)
    (prediction,) = policy((x_t, batch.condition))
    pretrain = loss.denoising_error(x_t.target, prediction)

    consistency = torch.zeros_like(pretrain)
    chosen, share = batch.at_small_t(s.reward_max_t)  # The examples to reward, and their share of the whole step.
    if chosen:
        estimates = estimated_images(backbone, x_t, prediction, chosen)
        compare = partial(task.reward, task.model(s.reward_model))
        # Divided so that the step's mean is the mean over the chosen examples of all ranks.
        consistency[chosen] = consistency_of(estimates, chosen, compare, batch) / share
    return {
        "loss": loss.controlnet_plus_plus_loss(pretrain, consistency, s.reward_weight),
        "pretrain_loss": pretrain,
        "reward_loss": consistency,
    }


def guided_passes(models: Models, x_t: Noisy, c: Tensor, s: Settings) -> tuple[Tensor, Terms]:
    """The policy's prediction, and its distance from the reference's, pushed away from the base model's."""
    _, policy, reference, _ = models
    with torch.no_grad():
        (controlled,) = reference((x_t, c))
        uncontrolled = reference.without_control(x_t, c)
    (prediction,) = policy((x_t, c))
    distance = loss.guided_loss(prediction, controlled, uncontrolled, s.guidance_weight)
    anchor = loss.anchor(prediction, controlled)
    total = distance + s.number("anchor") * anchor
    return prediction, {"loss": total, "guided_loss": distance, "anchor_loss": anchor}


def guided(models: Models, batch: Batch, s: Settings) -> Terms:
    """Ours: one image, one condition and no loser."""
    _, terms = guided_passes(models, batch.noisy(models.backbone), batch.condition, s)
    return terms


def guided_reward(models: Models, batch: Batch, s: Settings) -> Terms:
    """Ours: guided, except that where t is small the image is the policy's own sample, and its estimate is rewarded."""
    backbone, policy, _, task = models
    x_0 = backbone.encode(batch.image, batch.vae_noise)  # All of them, so that the cache and compiled code serve.
    c = batch.condition

    # Where t is small, x_0 is the policy's own sample.
    chosen, share = batch.at_small_t(s.reward_max_t)
    if chosen:
        noise = batch.fresh_draw.epsilon[chosen]
        prompts = [batch.prompts[i] for i in chosen]
        x_0[chosen] = policy.denoise(noise, c[chosen], prompts, s.cfg)
    x_t = backbone.noisy(x_0, *batch.draw, batch.text)
    prediction, terms = guided_passes(models, x_t, c, s)

    # Those examples also get the reward.
    total = terms["loss"]
    logged = torch.zeros_like(total)
    if chosen:
        estimates = estimated_images(backbone, x_t, prediction, chosen)
        compare = partial(task.sample_reward, task.model(s.reward_model))
        consistency = consistency_of(estimates, chosen, compare, batch)
        total[chosen] = loss.guided_reward_loss(total[chosen], consistency, s.reward_weight)
        logged[chosen] = consistency / share  # So that the log has the mean over the chosen examples.
    return terms | {"loss": total, "reward_loss": logged}


# The baselines' defaults come from each method's own released code.
DIFFUSION_DPO = RecipeChanges(
    lr=2048 * 1e-8, batch_size=2048, steps=2000, warmup=500, prompt_dropout=0.2, save_every=100, val_every=100
)
PLAIN = RecipeChanges(controlnet="plain", lr=1e-5, batch_size=256, steps=20_000, val_every=500, colour_budget=None)
PLUS_PLUS = PLAIN | RecipeChanges(steps=10_000, ema=True)
# Ours, for --recipe measured.
GUIDED = RecipeChanges(steps=100, val_every=100, anchor=3.0)
GUIDED_REWARD = GUIDED | RecipeChanges(steps=200, reward_weight=2.0, ema=True)
MEASURED_DPO = RecipeChanges(lr="auto", warmup=0, val_every=40)

OBJECTIVES.update(
    cpo=Objective(cpo),
    guided=Objective(guided, ("images", "triplets"), GUIDED_FLAGS, measured=GUIDED, step_size=0.3),
    dpo=Objective(dpo, ("pairs",), ("beta",), recipe=DIFFUSION_DPO, measured=MEASURED_DPO, alpha_r=10),
    reward=Objective(reward, ("images",), REWARD_FLAGS, has_reference=False, recipe=PLUS_PLUS),
    diffusion=Objective(diffusion, ("images", "triplets"), (), has_reference=False, recipe=PLAIN),
)
OBJECTIVES["guided-reward"] = Objective(
    guided_reward, ("images",), (*GUIDED_FLAGS, *REWARD_FLAGS), measured=GUIDED_REWARD, step_size=0.3
)
objectives.FROZEN_PASSES[cpo] = cpo_frozen


def reference_d(models: Models, s: Settings, batch: Batch) -> Tensor:
    """d_ref: the objective's own d with the reference as its policy, or else that of the data's pairs."""
    untrained = models._replace(policy=models.reference)
    any_values = replace(s, beta=1.0, margin=1.0, anchor=0.0)  # These may still be `auto`, and have no part in d.
    terms = OBJECTIVES[s.objective].terms(untrained, batch, any_values)
    if "d_theta" in terms:
        return terms["d_theta"]
    return loss.pair_difference(models.reference, batch)


def measure_scale(plan: Plan, run: runs.Run, s: Settings, data: Data, models: Models) -> Plan:
    """Measure r, the size of the reference's d. Where beta, the margin or the anchor is `auto`, it follows from it."""
    objective = OBJECTIVES[s.objective]
    has_pairs = objective.has_reference and objective.data[0] != "images"
    has_d = has_pairs or "beta" in objective.reads or "margin" in objective.reads
    saved_r = run.saved.get("r")  # A continued run has its values already.
    if saved_r or not has_d:
        run.depend_on(r=saved_r)
        return plan

    is_automatic = "auto" in (s.beta, s.margin, s.anchor)
    pairs = 256 if is_automatic else min(256, plan.steps * plan.batch_size)
    d = planning.on_first_pairs(partial(reference_d, models, s), pairs, data, models, run.world)
    r = loss.size_of(d)
    if r == 0:
        ignored = "The ControlNet ignores its condition. Train it with --objective diffusion first."
        require(not (is_automatic and has_pairs), ignored)
        return plan

    alpha, m = loss.automatic_scale(d)
    beta = 2 * objective.alpha_r * alpha if s.beta == "auto" else s.beta
    margin = m if s.margin == "auto" else s.margin
    anchor = loss.automatic_anchor(d) if s.anchor == "auto" else s.anchor
    run.depend_on(r=r)
    run.world.say(f"The reference's d has size r = {r:.3g}; alpha = {beta / 2:.4g}, so alpha r = {beta / 2 * r:.3g}.")
    return replace(plan, beta=beta, margin=margin, anchor=anchor)


def learning_rate(step: int, s: Settings) -> float:
    warming = min(1, step / max(s.warmup, 1))
    decaying = 1 - (step - 1) / s.decay_steps if s.decay_steps else 1
    return float(s.lr) * warming * decaying


def forward_and_backward(models: Models, state: TrainState, s: Settings, batch: Batch) -> Terms:
    """Add a micro-batch to the gradient. Dividing by the global batch size makes sums over all of them into means."""
    terms = OBJECTIVES[s.objective].terms(models, batch, s)
    state.scaler.scale(terms["loss"].sum() / s.batch_size).backward()  # The scaler acts only in float16.
    return {name: values.detach().sum() / s.batch_size for name, values in terms.items()}


def train_step(
    step: int, micro_batches: Iterable[Batch], models: Models, state: TrainState, s: Settings, workers: Workers = ALONE
) -> dict[str, float]:
    """One update, from this rank's part of the batch. Returns what is logged."""
    world, gradient, scaler, adamw = state.world, state.gradient, state.scaler, state.adamw

    # Forward and backward, for each micro-batch.
    parts = workers.map(partial(forward_and_backward, models, state, s), micro_batches)
    means: Terms = defaultdict(lambda: torch.zeros(()))
    for terms in parts:
        for name, value in terms.items():
            means[name] = means[name] + value

    # All-reduce. From here on every rank has the same numbers, and takes the same decisions.
    world_means = world.all_reduce(torch.stack(list(means.values())))
    means = dict(zip(means, world_means, strict=True))
    world.all_reduce(gradient)
    gradient[0] += 0 * means["loss"]  # Adds 0, or NaN if the loss is not finite, so that the step is skipped below.
    scaler.unscale_(adamw)
    logged = state.read(means | {"grad_norm": gradient.norm()})

    # Clip, and take AdamW's step.
    lr = learning_rate(step, s)
    norm = logged["grad_norm"]
    is_finite = math.isfinite(norm)
    before = state.sample_of_weights()  # Only for the log: a tiny learning rate can be lost to rounding.
    if is_finite:
        if norm > MAX_NORM:
            gradient.mul_(MAX_NORM / (norm + 1e-6))
        adamw.param_groups[0]["lr"] = lr
        adamw.step()
        state.update_average(step)
    scaler.update()
    gradient.zero_()
    changed = (state.sample_of_weights() != before).float().mean().item() if is_finite else 0.0
    return logged | {"changed": changed, "skipped": not is_finite, "lr": lr}


def train(data: Data, models: Models, state: TrainState, monitor: Monitor, s: Settings) -> None:
    """The loop. Each rank takes its own stretch of every batch, a micro-batch at a time."""
    steps = range(monitor.done + 1, s.steps + 1)
    per_rank = s.batch_size // state.world.size
    first = state.world.rank * per_rank
    size = s.micro_batch_size or per_rank

    # Only for speed: small steps share their frozen passes, and on the CPU each is split between two workers.
    at_once = ahead.steps_at_once(models.backbone, s, size, per_rank)
    workers = workers_for(models.backbone, size, is_small=at_once > 1)
    length = size // workers.number

    stretches = [range(start, start + length) for start in range(first, first + per_rank, length)]
    read_steps = ahead.in_whole_groups(steps, at_once)
    wanted = (MicroBatch(step, positions, s.batch_size) for step in read_steps for positions in stretches)

    # Later epochs reuse the decoded pictures, and the outputs of the frozen VAE and text encoder.
    has_second_epoch = s.steps * s.batch_size > data.count
    cache_gib = s.cache_gib if has_second_epoch else 0
    data.keep_decoded(cache_gib)
    caches = Caches(state.world, cache_gib, data.count)
    stream = batches.stream(data, models.backbone, wanted, s.prompt_dropout, caches)
    prepared = ahead.with_frozen_passes(stream, at_once, models, s, caches, workers)
    ready = (batch for batch in prepared if batch.step in steps)  # A group may reach past the first or the last step.

    monitor.begin()
    with closing(caches), closing(stream), closing(workers):
        # groupby looks one batch ahead, so the next is prepared while the GPU is still busy.
        for step, micro_batches in groupby(ready, lambda batch: batch.step):
            if monitor.does_only_harm:
                break
            noted = monitor.noting(micro_batches)  # Notes which pictures are trained on.
            with workers.dividing_cores():
                logged = train_step(step, noted, models, state, s, workers)
            monitor.after_step(step, logged)  # Logs, saves a checkpoint, validates.


def main(s: Settings) -> Trained:
    objective = OBJECTIVES[s.objective]
    with runs.start(setup.RESUME_POLICY, s) as run:
        data = setup.open_data(run, s, objective)
        validation = setup.open_validation(run, s, data)
        plan = planning.schedule(run, s, data)

        models = setup.load_models(run, s, objective, data)
        controlnet = models.policy.net
        adamw = torch.optim.AdamW([flatten(controlnet)], fused=True)
        state = TrainState(controlnet, adamw, run.world, models.backbone.dtype, s.ema)

        plan = measure_scale(plan, run, s, data, models)
        plan = planning.complete(plan, run, s, data, models, state)
        planned = plan.applied_to(s)
        with Monitor(run, planned, data, validation, models, state) as monitor:
            train(data, models, state, monitor, planned)
            return monitor.finish()


def defaults(choice: presets.Choice) -> Settings:
    return objectives.named(choice.objective).settings(Settings)(**presets.for_training(choice))


STAGE = cli.Stage("train", defaults, main)

if __name__ == "__main__":
    STAGE.command()
