"""Stage 2: fine-tune a ControlNet.

torchrun --nproc_per_node=8 train.py --task pose
python train.py --task pose --tiny
"""

import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import loss
from cpo import batches, checkpoints, cli, distributed, hub, runs
from cpo.backbones import BACKBONES, Backbone
from cpo.backbones.base import concat
from cpo.batches import Batch
from cpo.data import shards
from cpo.data.examples import Data
from cpo.distributed import World
from cpo.errors import Stopped, require
from cpo.logs import Log
from cpo.optimizer import Optimizer
from cpo.settings import Common, preset
from cpo.tasks import Task

PATIENCE = 20  # Steps in a row that may be skipped, or change nothing, before the run stops.


@dataclass(kw_only=True)
class Settings(Common):
    """Fine-tune a ControlNet. CPO's defaults are the paper's Table 9."""

    objective: Literal["cpo", "dpo", "reward", "diffusion"]
    """reward is ControlNet++; diffusion is plain fine-tuning."""
    controlnet: str
    """Where training starts, and the frozen reference. Also: start, plain, released."""
    steps: int
    batch_size: int
    """Examples a step, over all processes."""
    micro_batch_size: int | None = None
    """Examples a pass, on one process. By default, what fits. It changes results only by rounding."""
    lr: float
    warmup: int = 0
    decay_steps: int | None = None
    """Lower the rate linearly, to zero after this step."""
    beta: float = 5000.0
    """Eq. 8's alpha is beta / 2."""
    margin: float | None
    """m in Eq. 10. None is Table 7's "no margin"."""
    reg_weight: float
    """Lambda in Eq. 11."""
    reversed_hinge: float = 0.0
    """The share of the loss given to the released code's reversed hinge, where it is 0.1."""
    ema: bool = False
    """Publish a moving average of the weights, as the released code does."""
    prompt_dropout: float = 0.0
    reward_model: str
    reward_weight: float
    reward_max_t: int = 200
    save_every: int = 1000
    keep: int = 2
    """How many checkpoints to keep."""
    val_data: str
    """Held-out images for the controllability score, or none."""
    val_limit: int = 64
    val_every: int = 500
    cfg: float
    """Guidance scale for validation."""

    def check(self) -> None:
        super().check()
        self.at_least(1, "steps", "batch_size", "micro_batch_size", "save_every", "keep", "val_limit", "val_every")
        self.at_least(0, "lr", "warmup", "beta", "margin", "reg_weight", "reward_weight", "cfg")
        self.at_least(0, "prompt_dropout", "reversed_hinge")
        self.at_least(self.steps, "decay_steps")
        require(max(self.prompt_dropout, self.reversed_hinge) <= 1, "--prompt-dropout and --reversed-hinge end at 1.")
        require(
            self.objective != "reward" or preset(self.task)["reward_model"],
            f"ControlNet++ published no reward for {self.task}. Use --objective cpo, dpo or diffusion.",
        )
        self.controlnet = self.locate_controlnet(self.controlnet)


class Models(NamedTuple):
    backbone: Backbone
    policy: Any  # θ
    reference: Any
    task: Task


# An objective runs the passes that its equation needs, and returns (B,) terms, "loss" among them.


def cpo(models: Models, batch: Batch, s: Settings) -> dict[str, Tensor]:
    """Eqs. 10 and 11: one image, two conditions."""
    backbone, policy, reference, _ = models
    x0 = backbone.encode(batch.images[0], batch.vae_noise)
    x_t, x_t_fresh = (backbone.noisy(x0, batch.noise[i], batch.t[i], batch.text) for i in range(2))
    conditions = torch.cat(batch.conditions)

    with torch.no_grad():
        d_ref = loss.difference(*errors(backbone, reference, [x_t, x_t], backbone.hint(reference, conditions)))
    c_w, c_l = backbone.hint(policy, conditions).chunk(2)
    winner, loser, pretrain = errors(backbone, policy, [x_t, x_t, x_t_fresh], torch.cat([c_w, c_l, c_w]))
    d_theta = loss.difference(winner, loser)

    preference = loss.cpo_loss(d_theta, d_ref, s.beta / 2, s.margin)
    if s.reversed_hinge:
        preference = preference.lerp(loss.reversed_hinge(d_theta, d_ref, s.beta / 2, s.margin), s.reversed_hinge)
    return {
        "loss": loss.total_loss(preference, pretrain, s.reg_weight),
        "cpo_loss": preference,
        "pretrain_loss": pretrain,
        "d_theta": d_theta,
        "weight": loss.cpo_weight(d_theta, d_ref, s.beta / 2),
        "active": loss.hinge(d_theta, s.margin) != 0,
    }


def dpo(models: Models, batch: Batch, s: Settings) -> dict[str, Tensor]:
    """Eq. 5: two images, one condition, the same noise and timestep."""
    backbone, policy, reference, _ = models
    latents = (backbone.encode(image, batch.vae_noise) for image in batch.images)
    pair = [backbone.noisy(x0, batch.noise[0], batch.t[0], batch.text) for x0 in latents]

    def d(net: Any) -> Tensor:
        return loss.difference(*errors(backbone, net, pair, torch.cat([backbone.hint(net, batch.conditions[0])] * 2)))

    with torch.no_grad():
        d_ref = d(reference)
    d_theta = d(policy)
    weight = loss.cpo_weight(d_theta, d_ref, s.beta / 2)
    return {"loss": loss.dpo_loss(d_theta, d_ref, s.beta / 2), "d_theta": d_theta, "weight": weight}


def diffusion(models: Models, batch: Batch, s: Settings) -> dict[str, Tensor]:
    """Eq. 11's second term alone."""
    x_t, prediction = denoising_pass(models, batch)
    return {"loss": loss.denoising_error(x_t.target, prediction)}


def reward(models: Models, batch: Batch, s: Settings) -> dict[str, Tensor]:
    """ControlNet++: the diffusion loss, plus consistency of the one-step estimate where t is small."""
    backbone, _, _, task = models
    x_t, prediction = denoising_pass(models, batch)
    pretrain = loss.denoising_error(x_t.target, prediction)
    consistency = torch.zeros_like(pretrain)
    small = batch.step_t <= s.reward_max_t
    if chosen := small[batch.positions].nonzero()[:, 0].tolist():
        x0 = loss.one_step_estimate(x_t.x_t, prediction, *backbone.scales(x_t.t))
        estimates = backbone.decode(x0[chosen]).clamp(0, 1)
        labels = [batch.labels[i] for i in chosen]
        found, wanted = task.reward(task.model(s.reward_model), estimates, batch.images[0][chosen], labels)
        # Scaled so that the step's mean is the mean over the chosen samples of all processes.
        consistency[chosen] = loss.consistency_loss(found, wanted) / small.float().mean()
    total = loss.controlnet_plus_plus_loss(pretrain, consistency, s.reward_weight)
    return {"loss": total, "pretrain_loss": pretrain, "reward_loss": consistency}


def errors(backbone: Backbone, net: Any, inputs: list[Any], hints: Tensor) -> tuple[Tensor, ...]:
    """‖ε − ε_net(x_t, c, t)‖² for several inputs, in one pass."""
    together = concat(*inputs)
    return loss.denoising_error(together.target, backbone.predict(net, together, hints)).chunk(len(inputs))


def denoising_pass(models: Models, batch: Batch) -> tuple[Any, Tensor]:
    backbone, policy, _, _ = models
    x_t = backbone.noisy(backbone.encode(batch.images[0], batch.vae_noise), batch.noise[0], batch.t[0], batch.text)
    return x_t, backbone.predict(policy, x_t, backbone.hint(policy, batch.conditions[0]))


class Objective(NamedTuple):
    terms: Callable[[Models, Batch, Settings], dict[str, Tensor]]
    data: tuple[str, ...]  # The kinds of data that it can read.
    has_reference: bool
    passes: int  # Its memory, in passes with gradients.
    defaults: dict[str, Any]  # Where they are not Table 9's: from each method's own released code.


PLAIN = {"controlnet": "plain", "lr": 1e-5, "batch_size": 256}
DIFFUSION_DPO = {"lr": 2048 * 1e-8, "batch_size": 2048, "steps": 2000, "warmup": 500, "prompt_dropout": 0.2}
OBJECTIVES = {
    "cpo": Objective(cpo, ("triplets",), True, 3, {}),
    "dpo": Objective(dpo, ("pairs",), True, 2, DIFFUSION_DPO | {"save_every": 100, "val_every": 100}),
    "reward": Objective(reward, ("images",), False, 5, PLAIN | {"steps": 10_000, "ema": True}),
    "diffusion": Objective(diffusion, ("images", "triplets"), False, 1, PLAIN | {"steps": 20_000}),
}


def train_step(
    step: int, parts: Iterable[Batch], models: Models, optimizer: Optimizer, s: Settings
) -> dict[str, float]:
    """One update. Returns each term's mean over the global batch."""
    means: dict[str, Any] = defaultdict(float)
    for batch in parts:
        terms = OBJECTIVES[s.objective].terms(models, batch, s)
        optimizer.backward(terms["loss"].sum() / s.batch_size)
        for name, values in terms.items():
            means[name] += values.detach().sum() / s.batch_size
    totals = dict(zip(means, optimizer.world.sum(torch.stack(list(means.values()))), strict=True))
    lr = s.lr * min(1, step / max(s.warmup, 1)) * (1 - (step - 1) / s.decay_steps if s.decay_steps else 1)
    update = optimizer.step(step, lr, totals["loss"])
    return {name: value.item() for name, value in totals.items()} | update | {"lr": lr}


def validate(data: Data, models: Models, world: World, batch_size: int, cfg: float) -> dict[str, float]:
    """The held-out controllability score. Preference losses look flat while they work; this does not."""
    statistics = []
    with torch.compiler.set_stance("force_eager"):
        for _, examples in data.batches(data.groups(batch_size)[world.rank :: world.size]):
            if examples:
                found = data.task.detect(models.backbone.generate(models.policy, examples, 0, cfg), data.task.judge)
                statistics += data.task.compare([example.target for example in examples], found)
    prompts = [[one] for part in world.gather(statistics) for one in part]
    require(prompts, f"No row of --val-data {data.s.data} has a condition. Give other data, or none.")
    return {name: float(value[0]) for name, value in data.task.score(prompts, np.ones((1, len(prompts)))).items()}


def check_progress(rows: list[dict[str, Any]], finished: bool) -> None:
    recent = rows[-PATIENCE:]
    if len(recent) == PATIENCE or finished:
        require(
            not all(row["skipped"] for row in recent),
            f"The loss or its gradient was not finite for {len(recent)} steps. Earlier checkpoints are intact. "
            "Try --precision float32, or a lower --lr.",
        )
        require(any(row["changed"] for row in recent), f"No weight moved in {len(recent)} steps. Raise --lr.")


def micro_batches(s: Settings, backbone: Backbone, world: World) -> list[range]:
    """This process's positions in the global batch, in equal parts, so that one compiled shape serves all."""
    share, most = s.batch_size // world.size, s.micro_batch_size or backbone.fits(OBJECTIVES[s.objective].passes)
    size = max(n for n in range(1, min(share, most) + 1) if share % n == 0)
    return [range(start, start + size) for start in range(world.rank * share, (world.rank + 1) * share, size)]


def fit(s: Settings, world: World, run: runs.Run) -> None:
    objective, out = OBJECTIVES[s.objective], Path(s.out)
    data = Data(s, world.device, "train", objective.data)
    world.say(f"Training on {data.describe()}")
    data.probe()
    held_out = None if s.val_data == "none" else data.held_out(s.val_data, s.val_limit)
    run.record(data_fingerprint=data.source.fingerprint, controlnet_sha256=hub.sha256(s.controlnet))

    done, checkpoint = max(checkpoints.existing(out), default=(0, None))
    backbone = BACKBONES[s.backbone](s, world.device)
    policy = backbone.load_controlnet(str(checkpoint / "controlnet") if checkpoint else s.controlnet, trainable=True)
    reference = backbone.load_controlnet(s.controlnet) if objective.has_reference else None
    models = Models(backbone, policy, reference, data.task)
    optimizer = Optimizer(policy, world, backbone.dtype == torch.float16, s.ema)
    if checkpoint:
        optimizer.load_state_dict(checkpoints.read_state(checkpoint))
        world.say(f"Resuming from {checkpoint}")

    parts, steps = micro_batches(s, backbone, world), range(done + 1, s.steps + 1)
    long_run = len(steps) * s.batch_size / world.size >= 20_000
    backbone.compile([policy, reference, backbone.vae.encoder], long_run)
    stream = batches.stream(data, backbone, steps, parts, s.batch_size, s.prompt_dropout)
    log, scores = Log(out / "log.jsonl", done, world), Log(out / "validation.jsonl", done or -1, world)

    def validate_if_due(step: int) -> None:
        due = step % s.val_every == 0 or step == s.steps
        if held_out and due and step not in (row["step"] for row in scores.rows):
            values = validate(held_out, models, world, 2 * len(parts[0]), s.cfg)
            scores.add(step, values)
            world.say(f"step {step}: held-out {data.task.metric} {values['score']:.4g}")

    with closing(log), closing(scores), closing(stream), cli.signals_held() as signals:
        validate_if_due(done)
        for step in tqdm(steps, "training", s.steps, initial=done, disable=world.rank > 0, mininterval=2):
            started = time.perf_counter()
            values = train_step(step, islice(stream, len(parts)), models, optimizer, s)
            log.add(step, values | {"samples_per_s": s.batch_size / (time.perf_counter() - started)})
            check_progress(log.rows, finished=step == s.steps)
            stop = max(world.gather(max(signals, default=0)))
            if stop or step == s.steps or (step % s.save_every == 0 and np.isfinite(values["loss"])):
                world.on_first(partial(checkpoints.save, out, step, backbone, optimizer, s.keep))
            if stop:
                raise Stopped(stop)
            validate_if_due(step)

    world.on_first(lambda: backbone.save_controlnet(policy, optimizer.result(), out / "controlnet"))
    if bad := set().union(*world.gather(set(data.bad))):
        world.say(f"Skipped {len(bad)} bad rows, named above.")
    start = "start" if not s.changed_flags("controlnet") else s.controlnet
    flags = s.data_flags() + s.changed_flags("base_model", "resolution", "device")
    world.say(f"Next: {cli.command('evaluate')} {flags} --controlnet {shlex.join([start, str(out / 'controlnet')])}")


def main(s: Settings) -> None:
    with distributed.start(s) as world:
        require(
            s.batch_size % world.size == 0,
            f"{world.size} processes cannot share --batch-size {s.batch_size}. Use a number that divides it.",
        )
        free = ("micro_batch_size", "precision", "save_every", "keep", "val_every")
        with runs.Run("train", s, world, work=["checkpoint-*", "controlnet"], free=free) as run:
            fit(s, world, run)


def default_data(row: dict[str, Any]) -> str:
    """What curate.py made for this task, if that is whole; else the published pairs."""
    if "images" in OBJECTIVES[row["objective"]].data:
        return str(row["source_data"])
    curated = f"{row['runs']}/curate-{row['objective']}"
    if shards.is_complete(Path(curated)) and runs.read_settings(Path(curated))["limit"] is None:
        return curated
    return str(row["triplets"] if row["objective"] == "cpo" else row.get("pairs", curated))


def defaults(row: dict[str, Any]) -> dict[str, Any]:
    name = row["objective"]
    require(name in OBJECTIVES, f"--objective {name} is unknown. Choose from {', '.join(OBJECTIVES)}.")
    values = {"controlnet": "start", "data": default_data(row), "out": f"{row['runs']}/{name}", "cfg": row["guidance"]}
    values["val_data"] = row.get("val_data", row["evaluation_data"])
    return values | OBJECTIVES[name].defaults | row["overrides"]


def read_flags(argv: list[str] | None = None) -> Settings:
    return cli.parse(Settings, defaults, argv)


if __name__ == "__main__":
    cli.run(main, read_flags)
