"""Choosing the weights to publish, among the checkpoints and their blends with the start."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from cpo import plots
from cpo.data import contents
from cpo.errors import UserError
from cpo.metrics.quality import colour_shift
from cpo.models import Model
from cpo.runtime.seen import Seen
from cpo.runtime.writing import write_json
from cpo.settings import VALIDATION_FLAGS, Json
from cpo.training.logs import Log
from cpo.training.state import TrainState, Weights
from cpo.training.validation import Candidate, Validation

BLENDS = (0.8, 0.6, 0.4, 0.2)  # Tried in turn, when a checkpoint is over budget.
PATIENCE = 2  # Validations in a row that find only harm, before training stops.


class Selection:
    """Validates as training goes, and keeps the best candidate's weights in best/controlnet.

    `known` has the candidates that later ones are held against: the start, the best, and the published result.
    """

    def __init__(
        self,
        validation: Validation,
        policy: Model,
        state: TrainState,
        log: Log,
        seen: Callable[[], Seen],
        save_best: Callable[[Weights, Candidate], None],
    ) -> None:
        self.validation, self.policy, self.state, self.log = validation, policy, state, log
        self.seen, self.save_best = seen, save_best
        self.s, self.world, self.task = validation.s, validation.world, validation.task
        self.folder = Path(self.s.out, "validation")
        self.latest: Candidate | None = None

        settings = [getattr(self.s, name) for name in (*VALIDATION_FLAGS, "fid_model") if name != "val_every"]
        self.method = [settings, self.world.on_first(lambda: contents.digest(validation.data, validation.count))]
        path = self.folder / "candidates.json"
        saved: Json = self.world.on_first(lambda: json.loads(path.read_bytes()) if log.rows and path.exists() else {})
        known = saved["known"] if saved.get("method") == self.method else {}  # Scores compare only if made alike.
        self.known = {name: Candidate(**candidate) for name, candidate in known.items()}
        self.start_pictures: list[np.ndarray] = []

    @cached_property
    def start_weights(self) -> Weights:
        net = self.policy.backbone.load_controlnet(self.s.controlnet, trainable=True)
        return {name: weight.cpu() for name, weight in net.state_dict().items()}

    def remember(self, name: str, candidate: Candidate) -> None:
        self.known[name] = candidate
        saved = {"method": self.method, "known": {name: asdict(one) for name, one in self.known.items()}}
        self.world.on_first(lambda: write_json(self.folder / "candidates.json", saved))

    def score(self, weights: Weights, step: int, blend: float = 1.0) -> tuple[Candidate, list[list[np.ndarray]]]:
        with self.state.holding(weights), torch.compiler.set_stance("force_eager"):  # New shapes would recompile.
            return self.validation.score(self.policy, step, blend, self.seen().trained)

    def begin(self, done: int) -> None:
        """Score the start, and what an earlier part of the run left, unless its scores still hold."""
        start, rows = self.score(self.start_weights if done else self.state.result(), 0)
        self.start_pictures = [picture for _, _, picture in rows]
        self.remember("start", start)
        for name, folder in (("result", f"{self.s.out}/controlnet"), ("best", f"{self.s.out}/best/controlnet")):
            if done and name not in self.known and Path(folder, "config.json").exists():
                weights = self.policy.backbone.load_controlnet(folder, trainable=True).state_dict()
                self.remember(name, self.score(weights, done)[0])
        if not done:
            if self.s.publish == "last" and "best" not in self.known:
                self.keep_if_best(self.state.result(), start)
            self.report(start, rows, {})

    def colour_shift(self, candidate: Candidate) -> float:
        return colour_shift([candidate.colour], [self.known["start"].colour])

    def is_within_budget(self, candidate: Candidate) -> bool:
        s, start = self.s, self.known["start"]
        key = "fid" if "fid" in candidate.values.keys() & start.values.keys() else "patch_fid"
        keeps_fid = candidate.values[key] <= (1 + s.fid_budget) * start.values[key]
        keeps_colour = s.colour_budget is None or self.colour_shift(candidate) <= s.colour_budget
        return s.publish == "last" or (keeps_fid and keeps_colour)

    def keep_if_best(self, weights: Weights, candidate: Candidate) -> None:
        best = self.known.get("best")
        if best is None or candidate.merit(self.task) > best.merit(self.task):
            self.save_best(weights, candidate)
            self.remember("best", candidate)

    def validate(self, step: int) -> None:
        """Score this step's weights. If they are over budget, go back towards the start until a blend is not."""
        trained = weights = self.state.result()
        self.latest, rows = self.score(trained, step)
        candidate, blends = self.latest, iter(BLENDS)
        while not self.is_within_budget(candidate) and (blend := next(blends, None)):
            weights = {name: start.lerp(trained[name].cpu(), blend) for name, start in self.start_weights.items()}
            candidate, _ = self.score(weights, step, blend)
        if self.is_within_budget(candidate):
            self.keep_if_best(weights, candidate)

        best = self.known.get("best")
        is_bad = candidate is not self.latest or self.latest.is_clearly_worse(best or self.known["start"])
        is_harm = self.s.publish == "best" and is_bad and not (best and best.step >= step)
        self.report(self.latest, rows, {"within_budget": candidate is self.latest, "only_harm": is_harm})
        if not self.is_within_budget(candidate):
            self.world.say("  Its images are worse than the budget allows, and so are those of its blends.")
        elif candidate is not self.latest:
            self.world.say(f"  That is over budget. Its blend at {candidate.blend:g} has {self.describe(candidate)}")

    @property
    def does_only_harm(self) -> bool:
        return sum(row.get("only_harm", False) for row in self.log.rows[-PATIENCE:]) == PATIENCE

    def values(self, candidate: Candidate) -> dict[str, float]:
        return candidate.values | {"colour_shift": self.colour_shift(candidate)}

    def describe(self, candidate: Candidate) -> str:
        return ", ".join(f"{self.task.name_of(key)} {value:.4g}" for key, value in self.values(candidate).items())

    def report(self, candidate: Candidate, rows: list[list[np.ndarray]], notes: Json) -> None:
        step, data, count = candidate.step, self.validation.data.s.data, len(candidate.by_example)
        cells = [[real, c, start, now] for (real, c, now), start in zip(rows, self.start_pictures, strict=False)]
        titles, path = ["real image", "condition", "start", f"step {step}"], self.folder / f"step-{step:06}.png"
        self.world.on_first(lambda: plots.save(plots.grid(cells, titles), path))
        if all(row["step"] != step for row in self.log.rows):
            self.log.add(step, self.values(candidate), data=data, prompts=count, **notes)
            self.log.show(step, path)
        kind = "held-out" if self.validation.is_held_out else "training"
        self.world.say(f"step {step}: {self.describe(candidate)} on {count} {kind} images of {data}")

    def chosen(self) -> Candidate:
        """The candidate for controlnet/. A run that has made things worse has none."""
        candidate = self.known.get("best") if self.s.publish == "best" else self.latest
        advice = (
            f"{Path(self.s.out, 'controlnet')} was left alone. The last weights are in the newest checkpoint there. "
            "Try a lower --lr or fewer --steps, in another --out."
        )
        if candidate is None:
            raise UserError(f"Every checkpoint and blend has worse images than the budget allows. {advice}")
        for name, description in (("start", "it began"), ("result", "the earlier result")):
            earlier, key = self.known.get(name), self.task.ranking
            if earlier and candidate.is_clearly_worse(earlier):
                raise UserError(
                    f"The run ended clearly worse than {description}: {self.task.name_of(key)} went from "
                    f"{earlier.values[key]:.4g} to {candidate.values[key]:.4g}. {advice}"
                )
        return candidate

    def conclusion(self, candidate: Candidate) -> str:
        start = self.known["start"]
        weights = f"step {candidate.step}" + (f", blended at {candidate.blend:g}" if candidate.blend < 1 else "")
        _, low, _ = candidate.gain_over(start)
        finding = "That is a clear gain" if low > 0 else "There is no clear gain"
        before = f"{self.task.name_of(self.task.ranking)} {start.values[self.task.ranking]:.4g}"
        return f"The result is {weights}: {self.describe(candidate)}. {finding} over the start's {before}."
