"""All that happens around training's steps: batches, logs, checkpoints, validation and the result."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from PIL import Image

from cpo import batches, images
from cpo.batches import Batch, Slot
from cpo.commands import hints
from cpo.data.dataset import Data
from cpo.errors import Stopped, UserError, require
from cpo.models import Model
from cpo.objectives import Models, Objective
from cpo.runtime import seen, signals
from cpo.runtime.runs import Run
from cpo.runtime.seen import Seen
from cpo.runtime.writing import write
from cpo.settings import DataOptions, Json, TrainingOptions
from cpo.training import checkpoints, model_card, training_data
from cpo.training.logs import Log
from cpo.training.optimizer import Optimizer
from cpo.training.validation import Validation, Verdict

PATIENCE = 20  # Steps in a row that may be skipped, or change nothing, before the run stops.


@dataclass
class Trained:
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


class Progress(ExitStack):
    def __init__(
        self,
        run: Run,
        s: TrainingOptions,
        objective: Objective,
        data: Data,
        validation: Validation | None,
        models: Models,
        optimizer: Optimizer,
    ) -> None:
        super().__init__()
        self.run, self.s, self.world, self.out = run, s, run.world, run.folder
        self.data, self.validation, self.models, self.optimizer = data, validation, models, optimizer
        self.objective = objective
        self.seen = seen.by(s.controlnet)
        self.seen.trained |= self.world.on_first(lambda: training_data.known_pictures(data))
        self.newly_seen: set[int] = set()  # By this process, since the processes last compared.
        self.latest: Verdict | None = None
        self.done = 0
        if checkpoint := checkpoints.latest(self.out):
            self.done, self.seen = checkpoint.step, self.seen | seen.by(checkpoint.controlnet)
            self.world.say(f"Resuming from {checkpoint.folder}")

    def steps(self, micro_batch: int) -> Iterator[tuple[int, Iterator[Batch]]]:
        """Each step that is left, with this process's parts of its batch. Report on each with `after_step`."""
        s, world, backbone = self.s, self.world, self.models.backbone
        share = s.batch_size // world.size
        starts = range(world.rank * share, (world.rank + 1) * share, micro_batch)
        steps = range(self.done + 1, s.steps + 1)
        slots = (Slot(step, range(start, start + micro_batch), s.batch_size) for step in steps for start in starts)
        backbone.compile_for_training([self.models.policy.net, self.models.reference.net], len(steps) * share)

        self.run.record()
        self.log = self.enter_context(closing(Log(self.out / "log.jsonl", self.done, world)))
        self.scores = self.enter_context(closing(Log(self.out / "validation.jsonl", self.done or -1, world)))
        stream = self.enter_context(closing(batches.stream(self.data, backbone, slots, s.prompt_dropout)))
        self.signals = self.enter_context(signals.held())
        self.begin_validation()
        with world.progress("training", s.steps, self.done) as bar:
            for step in steps:
                self.started = time.perf_counter()
                yield step, map(self.note_pictures, islice(stream, len(starts)))
                bar.update()

    def note_pictures(self, batch: Batch) -> Batch:
        self.newly_seen.update(key for key in batch.keys if key not in self.seen.trained)
        return batch

    def all_seen(self) -> Seen:
        self.seen.trained.update(*self.world.gather(self.newly_seen))
        self.newly_seen = set()
        return self.seen

    def after_step(self, step: int, values: dict[str, float]) -> None:
        s = self.s
        self.log.add(step, values | {"samples_per_s": s.batch_size / (time.perf_counter() - self.started)})
        check_moving(self.log.rows, finished=step == s.steps)
        stop = max(self.world.gather(max(self.signals, default=0)))
        if stop or step == s.steps or (step % s.save_every == 0 and math.isfinite(values["loss"])):
            pictures, backbone = self.all_seen(), self.models.backbone
            self.world.on_first(lambda: checkpoints.save(self.out, step, backbone, self.optimizer, pictures, s.keep))
        if stop:
            raise Stopped(stop)
        if self.validation and (step % s.val_every == 0 or step == s.steps):
            self.validate(self.validation, step)

    # Validation

    def begin_validation(self) -> None:
        """Make sure of a verdict on each set of weights that the run may be held against."""
        if not (validation := self.validation):
            return
        if self.done:
            validation.recall()
            earlier = {
                "start": self.s.controlnet,
                "result": f"{self.out}/controlnet",
                "best": f"{self.out}/best/controlnet",
            }
            for name, location in earlier.items():
                if name not in validation.verdicts and (name == "start" or Path(location, "config.json").exists()):
                    validation.remember(name, self.score_stored(validation, location))
        is_logged = any(row["step"] == self.done for row in self.scores.rows)
        if self.done == self.s.steps or (self.done % self.s.val_every == 0 and not is_logged):
            self.validate(validation, self.done)

    def score_stored(self, validation: Validation, location: str) -> Verdict:
        model = Model(self.models.backbone, self.models.backbone.load_controlnet(location))
        verdict, _ = validation.score(model, self.done, self.seen.trained)
        return verdict

    def validate(self, validation: Validation, step: int) -> None:
        task, name = validation.task, validation.data.s.data
        with self.optimizer.result_in_place():
            verdict, picture = validation.score(self.models.policy, step, self.all_seen().trained)
        self.latest = verdict
        if step == 0:
            validation.remember("start", verdict)
        best = validation.verdicts.get("best")
        if best is None or verdict.merit(task) > best.merit(task):
            self.publish(self.out / "best/controlnet", self.seen | Seen(chosen=validation.keys))
            validation.remember("best", verdict)

        path = validation.folder / f"step-{step:06}.png"
        self.world.on_first(lambda: write(path, images.png(Image.fromarray(picture))))
        if all(row["step"] != step for row in self.scores.rows):
            self.scores.add(step, verdict.values, data=name, prompts=len(verdict.by_example))
            self.scores.show(step, picture)
        scores = ", ".join(f"{task.name_of(key)} {value:.4g}" for key, value in verdict.values.items())
        self.world.say(f"step {step}: {scores} on {len(verdict.by_example)} held-out images of {name}")

    # The result

    def publish(self, folder: Path, pictures: Seen) -> None:
        def save() -> None:
            checkpoints.save_controlnet(folder, self.models.backbone, self.optimizer, pictures)
            card = model_card.text(self.run.settings, self.objective, self.data, self.validation, self.latest)
            write(folder / "README.md", card)

        self.world.on_first(save)

    def refuse_a_worse_result(self, validation: Validation, latest: Verdict) -> None:
        task = validation.task
        for name, description in (("start", "it began"), ("result", "the earlier result")):
            earlier = validation.verdicts.get(name)
            if earlier and latest.is_clearly_worse(earlier, task):
                raise UserError(
                    f"The run ended clearly worse than {description}: held-out {task.name_of(task.ranking)} went from "
                    f"{earlier.values[task.ranking]:.4g} to {latest.values[task.ranking]:.4g}. "
                    f"{self.out / 'controlnet'} was left alone. The best weights are in best/controlnet there, and "
                    f"the last in checkpoint-{latest.step}. Try a lower --lr or fewer --steps, in another --out."
                )

    def finish(self) -> Trained:
        validation, result, best = self.validation, self.out / "controlnet", self.out / "best/controlnet"
        if validation and self.latest:
            self.refuse_a_worse_result(validation, self.latest)
        self.publish(result, self.all_seen())
        if validation and self.latest:
            validation.remember("result", self.latest)
            self.world.say(f"The best validated weights, of step {validation.verdicts['best'].step}, are in {best}")
        if bad := self.world.merge(self.data.bad):
            self.world.say(f"Skipped {len(bad)} bad rows, named above.")
        self.world.say(f"Next: {self.next_command(result)}")
        return Trained(self.out, result, best if best.exists() else None, self.log.rows, self.scores.rows)

    def evaluation_data(self) -> DataOptions | None:
        """The held-out data to suggest. None leaves it to evaluate.py's default."""
        validation = self.validation
        if validation and validation.data.count < self.s.val_limit and validation.keys <= self.seen.chosen:
            return None  # The start was chosen on all of it.
        if validation and "val_data" in self.s.given:
            return validation.data.s
        return None if self.data.is_published else training_data.held_out(self.data)

    def next_command(self, result: Path) -> str:
        s = self.s
        start = s.controlnet if "controlnet" in s.given else self.objective.recipe.get("controlnet", "start")
        flags: Json = {"controlnet": [start, result]}
        if data := self.evaluation_data():
            flags |= training_data.reading_flags(data)
        flags["out"] = hints.unused_folder(str(self.out / "evaluation"))
        return hints.command("evaluate", s, flags, ("cfg", "sampler_steps"))
