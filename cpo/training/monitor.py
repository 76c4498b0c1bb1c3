"""What happens after each step and after the last: logs, checkpoints, validation and the result."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from cpo import presets
from cpo.batches import Batch
from cpo.commands import hints
from cpo.data import held_out_data
from cpo.data.dataset import Data
from cpo.errors import Stopped, require
from cpo.objectives import OBJECTIVES, Models
from cpo.report import for_a_terminal
from cpo.runtime import hub, seen, signals
from cpo.runtime.runs import Run
from cpo.runtime.seen import Seen
from cpo.runtime.writing import write
from cpo.settings import Json, TrainingOptions
from cpo.training import checkpoints, model_card
from cpo.training.logs import Log
from cpo.training.selection import Selection
from cpo.training.state import TrainState, Weights
from cpo.training.validation import Candidate, Validation

PATIENCE = 20  # Steps in a row that may be skipped, or change nothing, before the run stops.
FREE_SCALES = [1, 1.5, 2]


@dataclass
class Trained:
    """What `cpo.train` returns."""

    folder: Path
    controlnet: Path
    best: Path | None  # The best validated weights.
    log: list[Json]  # The rows of log.jsonl,
    validation: list[Json]  # and of validation.jsonl.


def check_moving(rows: list[Json], finished: bool) -> None:
    recent = rows[-PATIENCE:]
    if len(recent) == PATIENCE or finished:
        require(
            not all(row["skipped"] for row in recent),
            f"The loss or its gradient was not finite for {len(recent)} steps. Earlier checkpoints are intact. "
            "Try --precision float32, or a lower --lr.",
        )
        require(any(row["changed"] for row in recent), f"No weight moved in {len(recent)} steps. Raise --lr.")


class Monitor(ExitStack):
    """Keeps the run's folder up to date while train.py's loop runs. `done` counts the steps that it holds."""

    def __init__(
        self, run: Run, s: TrainingOptions, data: Data, validation: Validation | None, models: Models, state: TrainState
    ) -> None:
        super().__init__()
        self.run, self.s, self.world, self.out = run, s, run.world, run.folder
        self.data, self.validation, self.models, self.state = data, validation, models, state
        self.seen = seen.by(s.controlnet) | self.world.on_first(lambda: held_out_data.known_pictures(data))
        self.newly_seen: set[int] = set()  # By this rank, since the ranks last compared.
        self.selection: Selection | None = None
        self.writer = checkpoints.Writer(self.out, models.backbone, state, s.keep)
        self.callback(self.writer.wait)
        self.done = 0
        if checkpoint := checkpoints.latest(self.out):
            checkpoint.restore(state)
            self.done, self.seen = checkpoint.step, self.seen | seen.by(checkpoint.controlnet)
            self.world.say(f"Resuming from {checkpoint.folder}")

    def begin(self) -> None:
        """Open the logs, and validate what has not been yet."""
        s, world = self.s, self.world
        self.run.record()
        self.log = self.enter_context(closing(Log(self.out / "log.jsonl", self.done, world)))
        self.scores = self.enter_context(closing(Log(self.out / "validation.jsonl", self.done or -1, world)))
        if self.validation:
            policy, log = self.models.policy, self.scores
            self.selection = Selection(self.validation, policy, self.state, log, self.all_seen, self.save_best)
            self.selection.begin(self.done)
            is_logged = any(row["step"] == self.done for row in log.rows)
            if self.done == s.steps or (self.done % s.val_every == 0 and not is_logged):
                self.selection.validate(self.done)
        self.signals = self.enter_context(signals.held())  # Until here, there was no step to save first.
        self.bar = self.enter_context(world.progress("training", s.steps, self.done))
        self.started = time.perf_counter()

    @property
    def does_only_harm(self) -> bool:
        return self.selection is not None and self.selection.does_only_harm

    def noting(self, micro_batches: Iterable[Batch]) -> Iterator[Batch]:
        """Pass the batches on, and note their pictures as trained on."""
        for batch in micro_batches:
            self.newly_seen.update(key for key in batch.keys if key not in self.seen.trained)
            yield batch

    def all_seen(self) -> Seen:
        self.seen.trained.update(*self.world.gather(self.newly_seen))
        self.newly_seen = set()
        return self.seen

    def after_step(self, step: int, values: dict[str, float]) -> None:
        s, r = self.s, self.run.inputs.get("r")
        scale = {"r": r, "alpha_r": self.run.inputs["beta"] / 2 * r} if r else {}
        self.log.add(step, values | scale | {"samples_per_s": s.batch_size / (time.perf_counter() - self.started)})
        self.bar.update()
        check_moving(self.log.rows, finished=step == s.steps)
        news = self.world.gather((max(self.signals, default=0), self.writer.has_ended))
        stop = max(signal for signal, _ in news)
        if any(has_saved for _, has_saved in news):
            self.world.on_first(self.writer.wait)
        if stop or step == s.steps:
            self.save_checkpoint(step)
        elif step % s.save_every == 0 and math.isfinite(values["loss"]):
            self.save_checkpoint(step, in_background=self.world.size > 1)  # So that the other ranks need not wait.
        if stop:
            raise Stopped(stop)
        if self.selection and (step % s.val_every == 0 or step == s.steps):
            self.selection.validate(step)
            if self.does_only_harm and step < s.steps:
                self.save_checkpoint(step)
                self.world.say(f"Stopping at step {step}, since training now does only harm.")
        self.started = time.perf_counter()

    def save_checkpoint(self, step: int, in_background: bool = False) -> None:
        if step == self.done:
            return
        pictures = self.all_seen()
        self.world.on_first(lambda: self.writer.save(step, pictures, in_background))
        self.done = step

    def save(self, folder: Path, weights: Weights, candidate: Candidate | None, is_chosen: bool) -> None:
        """A ControlNet with its model card. If validation chose it, evaluation must leave those pictures out."""
        pictures = self.all_seen() | Seen(chosen=self.validation.keys if self.validation and is_chosen else set())

        def save() -> None:
            checkpoints.save_controlnet(folder, self.models.backbone, self.state.net, weights, pictures)
            write(folder / "README.md", model_card.text(self.run.settings, self.data, self.selection, candidate))

        self.world.on_first(save)

    def save_best(self, weights: Weights, candidate: Candidate) -> None:
        self.save(self.out / "best/controlnet", weights, candidate, is_chosen=True)

    def finish(self) -> Trained:
        """Publish controlnet/, and say what comes next."""
        selection, result, best = self.selection, self.out / "controlnet", self.out / "best/controlnet"
        self.bar.close()
        self.world.on_first(self.writer.wait)
        candidate = selection.chosen() if selection else None
        if selection and self.s.publish == "best":
            weights = self.models.backbone.load_controlnet(str(best), trainable=True).state_dict()
            self.seen |= seen.by(str(best))
            self.save(result, weights, candidate, is_chosen=True)
        else:
            self.save(result, self.state.result(), candidate, is_chosen=False)
        if selection and candidate:
            selection.remember("result", candidate)
            self.world.say(selection.conclusion(candidate))
            if self.s.publish == "last":
                self.world.say(f"The best validated weights, of step {selection.known['best'].step}, are in {best}")
        if bad := self.world.merge(self.data.bad):
            self.world.say(f"Skipped {len(bad)} bad rows, named above.")
        self.world.say(for_a_terminal(self.world.on_first(lambda: self.what_next(result))))
        return Trained(self.out, result, best if best.exists() else None, self.log.rows, self.scores.rows)

    def scoring_flags(self) -> Json | None:
        """evaluate.py's flags for data that neither trained nor chose the result. None if there is no such data."""
        s, validation = self.s, self.validation
        if validation and validation.is_held_out and "val_data" in s.given and s.publish == "last":
            return held_out_data.reading_flags(validation.data.s)
        return {} if presets.is_published(s.data) else held_out_data.for_scoring(s, self.data)

    def what_next(self, result: Path) -> str:
        """The evaluation to run. On a user's data it also tries the settings that cost no training."""
        s, data = self.s, self.scoring_flags()
        start = s.controlnet if "controlnet" in s.given else OBJECTIVES[s.objective].recipe.get("controlnet", "start")
        flags: Json = {"controlnet": [start, result]} | ({"data": "OTHER_PICTURES"} if data is None else data)
        if not presets.is_published(s.data) and s.controlnet != hub.NEW:
            sides = ["both", "prompted"] if self.models.backbone.has_sides else ["both"]
            flags |= {"control_scale": FREE_SCALES, "control_side": sides}
        flags["out"] = hints.unused_folder(str(self.out / "evaluation"))
        command = hints.command("evaluate", s, flags, ("cfg", "sampler_steps", "fid_model"))
        return (
            f"Next: {command}" if data is not None else f"No picture is left to score it on. Name others in: {command}"
        )
