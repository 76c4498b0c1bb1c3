"""Stage 2: fine-tune a ControlNet.

torchrun --nproc_per_node=8 train.py --task pose
python train.py --task pose --tiny
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from cpo.stages.loss import errors
from torch import Tensor

from cpo import batches, objectives, presets
from cpo.batches import Batch, Slot
from cpo.commands import cli
from cpo.data.dataset import Data, chunks
from cpo.errors import require
from cpo.objectives import CPO_FLAGS, OBJECTIVES, REWARD_FLAGS, Models, Objective, RecipeChanges, Terms
from cpo.runtime import runs
from cpo.runtime.distributed import World
from cpo.settings import TrainingOptions
from cpo.stages import loss
from cpo.training import setup
from cpo.training.optimizer import Optimizer
from cpo.training.progress import Progress, Trained


@dataclass(kw_only=True)
class Settings(TrainingOptions):
    """Fine-tune a ControlNet. CPO's defaults are the paper's Table 9."""

    objective: str
    """cpo, dpo, reward (ControlNet++) or diffusion (plain fine-tuning)."""
    beta: float | Literal["auto"]
    """Eq. 8's alpha is beta / 2. auto: alpha = 1 / r, where r is the root mean square of the reference's d."""
    margin: float | Literal["auto"] | None
    """m in Eq. 10. auto: 3 r. None is Table 7's "no margin"."""
    reg_weight: float
    """Lambda in Eq. 11."""
    regulariser: Literal["fresh", "shared"] = "fresh"
    """Eq. 11's own t' and noise, or the winner's pass: the same loss in expectation, for a quarter less work."""
    reversed_hinge: float = 0.0
    """The share of the loss given to the released code's reversed hinge, where it is 0.1."""
    reward_model: str
    reward_weight: float
    reward_max_t: int = 200

    @property
    def alpha(self) -> float:
        return float(self.beta) / 2

    @property
    def m(self) -> float | None:
        return None if self.margin is None else float(self.margin)

    def check(self) -> None:
        super().check()
        self.at_least(0, "beta", "margin", "reg_weight", "reward_weight")
        require(0 <= self.reversed_hinge <= 1, "--reversed-hinge is a share. Give a value from 0 to 1.")
        setup.complete(self, objectives.named(self.objective))

    def unused(self) -> set[str]:
        idle = {*CPO_FLAGS, *REWARD_FLAGS} - set(OBJECTIVES[self.objective].reads)
        return super().unused() | idle | presets.unused(self)


# An objective runs the passes that its equation needs. `errors` gives e = ‖ε − ε_model(x_t, c, t)‖² for each (x_t, c).


class Passes(NamedTuple):
    d_theta: Tensor
    d_ref: Tensor
    pretrain: Tensor


def cpo_passes(models: Models, batch: Batch, s: Settings) -> Passes:
    """Eq. 8 for CPO: one image, two conditions. Also Eq. 11's L_pretrain."""
    backbone, policy, reference, _ = models
    x_0 = backbone.encode(batch.image, batch.vae_noise)
    x_t = backbone.noisy(x_0, *batch.draw, batch.text)
    c_w, c_l = batch.condition, batch.losing_condition

    with torch.no_grad():
        d_ref = loss.difference(*errors(reference, (x_t, c_w), (x_t, c_l)))
    if s.regulariser == "shared":  # t' and ε' have the distribution of t and ε, so the winner's error serves.
        e_w, e_l = errors(policy, (x_t, c_w), (x_t, c_l))
        return Passes(loss.difference(e_w, e_l), d_ref, pretrain=e_w)
    x_fresh = backbone.noisy(x_0, *batch.fresh_draw, batch.text)  # At t', with ε'.
    e_w, e_l, e_fresh = errors(policy, (x_t, c_w), (x_t, c_l), (x_fresh, c_w))
    return Passes(loss.difference(e_w, e_l), d_ref, pretrain=e_fresh)


def cpo(models: Models, batch: Batch, s: Settings) -> Terms:
    """Eqs. 10 and 11."""
    d_theta, d_ref, pretrain = cpo_passes(models, batch, s)
    alpha, m = s.alpha, s.m
    preference = loss.cpo_loss(d_theta, d_ref, alpha, m)
    if s.reversed_hinge:
        preference = preference.lerp(loss.reversed_hinge(d_theta, d_ref, alpha, m), s.reversed_hinge)
    return {
        "loss": loss.total_loss(preference, pretrain, s.reg_weight),
        "cpo_loss": preference,
        "pretrain_loss": pretrain,
        "d_theta": d_theta,
        "weight": loss.cpo_weight(d_theta, d_ref, alpha),
        "active": loss.hinge(d_theta, m) != 0,
    }


def dpo(models: Models, batch: Batch, s: Settings) -> Terms:
    """Eq. 5: two images, one condition."""
    backbone, policy, reference, _ = models
    x_w = backbone.noisy(backbone.encode(batch.image, batch.vae_noise), *batch.draw, batch.text)
    x_l = backbone.noisy(backbone.encode(batch.losing_image, batch.vae_noise), *batch.draw, batch.text)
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
    x_t = backbone.noisy(backbone.encode(batch.image, batch.vae_noise), *batch.draw, batch.text)
    (e,) = errors(policy, (x_t, batch.condition))
    return {"loss": e}


def reward(models: Models, batch: Batch, s: Settings) -> Terms:
    """ControlNet++: the diffusion loss, plus consistency of the one-step estimate where t is small."""
    backbone, policy, _, task = models
    x_t = backbone.noisy(backbone.encode(batch.image, batch.vae_noise), *batch.draw, batch.text)
    (prediction,) = policy((x_t, batch.condition))
    pretrain = loss.denoising_error(x_t.target, prediction)

    consistency = torch.zeros_like(pretrain)
    is_small = batch.step_t <= s.reward_max_t  # Over the whole step.
    chosen = [i for i, position in enumerate(batch.positions) if is_small[position]]
    if chosen:
        x_0 = loss.one_step_estimate(x_t.x_t, prediction, *backbone.scales(x_t.t))
        estimates = backbone.decode(x_0[chosen]).clamp(0, 1)
        labels = [batch.labels[i] for i in chosen]
        found, wanted = task.reward(task.model(s.reward_model), estimates, batch.image[chosen], labels)
        # Scaled so that the step's mean is the mean over the chosen samples of all processes.
        consistency[chosen] = loss.consistency_loss(found, wanted) / is_small.float().mean()
    return {
        "loss": loss.controlnet_plus_plus_loss(pretrain, consistency, s.reward_weight),
        "pretrain_loss": pretrain,
        "reward_loss": consistency,
    }


# The baselines' defaults come from each method's own released code.
DIFFUSION_DPO = RecipeChanges(
    lr=2048 * 1e-8, batch_size=2048, steps=2000, warmup=500, prompt_dropout=0.2, save_every=100, val_every=100
)
PLUS_PLUS = RecipeChanges(controlnet="plain", lr=1e-5, batch_size=256, steps=10_000, ema=True)
PLAIN = RecipeChanges(controlnet="plain", lr=1e-5, batch_size=256, steps=20_000)

OBJECTIVES.update(
    cpo=Objective(cpo),
    dpo=Objective(dpo, data=("pairs",), reads=("beta",), recipe=DIFFUSION_DPO),
    reward=Objective(reward, data=("images",), reads=REWARD_FLAGS, has_reference=False, recipe=PLUS_PLUS),
    diffusion=Objective(diffusion, data=("images", "triplets"), reads=(), has_reference=False, recipe=PLAIN),
)


@torch.no_grad()
def scale_of_d(models: Models, data: Data, world: World, pairs: int) -> float:
    """r, the root mean square of the reference's d. Pairs go in fours, so it is the same on any number of processes."""
    slots = [Slot(0, range(four[0], four[-1] + 1), pairs) for four in chunks(range(pairs), 4)]
    squares = {}
    for batch in batches.stream(data, models.backbone, world.share(slots)):
        squares[batch.positions.start] = loss.pair_difference(models.reference, batch).square().sum().item()
    return float(f"{(sum(world.merge(squares).values()) / pairs) ** 0.5:.3g}")


def choose_scale(run: runs.Run, s: Settings, models: Models, data: Data) -> dict[str, float]:
    """Both of Eq. 10's brakes are in the units of d, so `auto` sets them from r. Returns what is logged."""
    automatic = [name for name in ("beta", "margin") if getattr(s, name) == "auto"]
    pairs = 256 if automatic else min(256, s.steps * s.batch_size)
    r = run.saved.get("r") or scale_of_d(models, data, run.world, pairs)
    require(r > 0 or not automatic, "The ControlNet ignores its condition. Train it with --objective diffusion first.")
    if s.beta == "auto":
        s.beta = 2 / r
    if s.margin == "auto":
        s.margin = 3 * r
    run.tie(r=r, automatic=automatic)
    run.world.say(f"The reference's d has size r = {r:.3g}; alpha = {s.alpha:.4g}, so alpha r = {s.alpha * r:.3g}.")
    return {"r": r, "alpha_r": s.alpha * r}


def train_step(
    step: int, parts: Iterable[Batch], models: Models, optimizer: Optimizer, s: Settings
) -> dict[str, float]:
    """One update. Returns each term's mean over the global batch."""
    means: Terms = defaultdict(lambda: torch.zeros(()))
    for batch in parts:
        terms = OBJECTIVES[s.objective].terms(models, batch, s)
        optimizer.backward(terms["loss"].sum() / s.batch_size)
        for name, values in terms.items():
            means[name] = means[name] + values.detach().sum() / s.batch_size
    return optimizer.step(step, s.learning_rate(step), means)


def main(s: Settings) -> Trained:
    objective = OBJECTIVES[s.objective]
    with runs.start(setup.RULES, s) as run:
        data, validation = setup.open_data(run, s, objective)
        models, optimizer = setup.load_models(run, s, objective, data)
        scale = choose_scale(run, s, models, data) if objective.has_reference else {}
        micro_batch = setup.micro_batch(run, s, objective, data, models, optimizer)

        with Progress(run, s, objective, data, validation, models, optimizer) as progress:
            for step, parts in progress.steps(micro_batch):
                progress.after_step(step, train_step(step, parts, models, optimizer, s) | scale)
            return progress.finish()


def defaults(choice: presets.Choice) -> Settings:
    return objectives.named(choice.objective).settings(Settings)(**presets.for_training(choice))


STAGE = cli.Stage(defaults, main)

if __name__ == "__main__":
    STAGE.command()
