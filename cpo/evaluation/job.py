"""All that happens around evaluate.py's method: loading, leaving out seen pictures, and writing the results."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from cpo import plots, presets
from cpo.data import inputs
from cpo.data.examples import Example, detect_conditions, with_usable_conditions
from cpo.errors import UserError, require
from cpo.evaluation import figures, generated, names, tables, verdict
from cpo.evaluation.methods import Method, Setting, by_row, load_controlnets
from cpo.metrics.quality import Quality
from cpo.metrics.scoring import Scores
from cpo.report import for_a_terminal
from cpo.runtime import runs, seen
from cpo.runtime.runs import Run
from cpo.runtime.writing import write, write_json
from cpo.settings import EvaluationOptions, Json

SHOWN = 4  # Examples of each kind in samples.png.
MOST_COLUMNS = 4  # With more rows in the table, samples.png shows only each model's first and best.
LIBRARIES = ("torch", "diffusers", "transformers", "kornia", "torchmetrics", "pycocotools", "datasets", "pillow")
# No work in the folder ties a later command to an earlier one's settings, since images are found by their inputs.
RESUME_POLICY = runs.ResumePolicy("evaluate", work=())


class Evaluation(ExitStack):
    """The data, the metrics and the methods of one command. Leaving it waits for the images to be written."""

    def __init__(self, run: Run, s: EvaluationOptions, labels: list[str]) -> None:
        super().__init__()
        self.run, self.s, self.world = run, s, run.world
        self.data = inputs.open_images(run, s, presets.task(s, run.world.device), "Evaluating on", "validation")
        self.data.task.model(self.data.task.judge)
        self.quality = Quality(s.fid_model, s.clip_model, run.world.device, s.resolution)
        self.seen = seen.Seen()
        for name in s.controlnet:
            self.seen |= seen.by(presets.controlnet(s, name))
        self.seen_rows: dict[int, str] = {}
        self.on_purpose = self.data.name.split.startswith("train") and not self.data.name.held_out

        labels = labels or [*s.controlnet, *s.generated]
        self.methods: list[Method] = []
        self.protocol: Json = {}
        if s.controlnet:
            writers = self.enter_context(ThreadPoolExecutor(4))
            self.methods, self.protocol = load_controlnets(run, s, labels, self.data, writers)
        for folder, label in zip(s.generated, labels[len(s.controlnet) :], strict=True):
            pictures = generated.SuppliedImages(Path(folder), self.data.task)
            self.methods.append(Method(folder, label, Setting(), pictures))
        if s.controlnet and any(run.folder.glob("images/*-cfg*")):
            self.world.say(
                f"{run.folder / 'images'} has images from an earlier release, in the folders whose names begin with a "
                "hash. Nothing shows what they were made from, so they are kept but not used. You may delete them."
            )
        run.record()

    def batches(self) -> Iterator[list[Example]]:
        """This rank's examples that have a condition to follow, and that no model has seen.

        A batch that lost rows is filled from the next, since a compiled sampler takes as long for any batch.
        """
        size = self.s.batch_size
        groups = self.world.for_this_rank(self.data.groups(size))
        waiting: list[Example] = []
        with self.world.progress("evaluating", len(groups)) as bar:
            for examples in self.data.batches(groups):
                self.seen_rows |= {example.index: example.id for example in examples if example.key in self.seen}
                if not self.on_purpose:
                    examples = [example for example in examples if example.key not in self.seen]
                waiting += with_usable_conditions(self.data.task, examples)
                if len(waiting) >= size:
                    yield waiting[:size]
                    waiting = waiting[size:]
                bar.update()
            if waiting:
                yield waiting

    def gather(self, real: Scores) -> Scores:
        """Give every rank all the scores."""
        for method in self.methods:
            method.pictures.flush()
            method.scores = method.scores.gathered(self.world)
            method.colours = self.world.merge(method.colours)
        real = real.gathered(self.world)
        self.data.bad, self.seen_rows = self.world.merge(self.data.bad), self.world.merge(self.seen_rows)
        if self.seen_rows and not real.control:
            can_be_named = self.data.source.split in ("", "train")
            on_purpose = f", or score these on purpose as {self.data.name.location}:train" if can_be_named else ""
            raise UserError(
                f"All {len(self.seen_rows):,} usable rows of {self.s.data} are pictures that one of the models was "
                f"trained or chosen on. Give --data other pictures{on_purpose}."
            )
        require(real.control, f"No row of {self.s.data} has a condition to follow. Check the data and --detector.")
        return real

    def full_protocol(self) -> Json:
        task, scores = self.data.task, self.methods[0].scores
        left_out = 0 if self.on_purpose else len(self.seen_rows)
        counts = {
            "prompts": len(scores.control),
            "captions": len(scores.clip) if self.quality.clip else None,
            "bad_rows": list(self.data.bad.values()),
            "left_out_as_seen": left_out,
            "scored_though_seen": len(self.seen_rows) - left_out,
            "no_condition": self.data.count - len(scores.control) - len(self.data.bad) - left_out,
        }
        judging = {
            "judge": task.judge,
            "models_sha256": task.hashes() | self.quality.hashes,
            "metric": task.metric,
            "higher_is_better": task.higher_is_better,
            "fid_dimensions": next((len(samples[0]) for samples in scores.features.values()), None),
            "unchecked_folders": [method.name for method in self.methods if method.pictures.is_unchecked],
        }
        software = {name: version(name) for name in (*LIBRARIES, *task.libraries)}
        machine = {"versions": software, "device": self.world.device.type}
        return self.run.settings | self.protocol | counts | judging | task.protocol() | machine

    def report(self, summary: Json) -> Json:
        task, out = self.data.task, self.run.folder
        results = {"protocol": self.full_protocol()} | summary
        results["conclusion"] = verdict.conclusion(task, results)
        paper = presets.paper_protocol(self.s.task) if presets.is_published(self.s.data) else {}
        write_json(out / "results.json", results)
        write(out / "results.md", tables.markdown(task, results, paper))
        write(out / "results.csv", tables.as_csv(results))
        figures.save(task, results, out)
        self.draw_samples(results, out / "samples.png")
        drawn = [str(out / name) for name in ("samples.png", "tradeoff.png", "cfg.png") if (out / name).exists()]
        files = f"Report: {out / 'results.md'}\nPictures: {', '.join(drawn)}"
        table = for_a_terminal(tables.table(results))
        print(table, *tables.notes(results["protocol"]), files, *results["conclusion"], sep="\n\n")
        return results

    def draw_samples(self, results: Json, path: Path) -> None:
        """The first examples, and those that the first method follows worst, with what each method missed."""
        task = self.data.task
        scores = self.methods[0].scores.by_example(task)
        first, others = list(scores)[:SHOWN], list(scores)[SHOWN:]
        worst = sorted(others, key=scores.__getitem__, reverse=not task.higher_is_better)[:SHOWN]
        examples = self.data.examples(first + worst)
        detect_conditions(task, examples)

        titles = ["real image", "condition"]
        columns = [[example.image for example in examples], [example.c for example in examples]]
        shown, rows = names.of_models(results), by_row(self.methods)
        for i in rows_to_show(results):
            row, pictures = results["rows"][i], rows[i][0].pictures(examples, 0)
            found = task.detect(pictures, task.judge)
            misses = [task.misses(example.target, label) for example, label in zip(examples, found, strict=True)]
            titles += [f"{shown[row['label']]}\n{names.of_setting(row)}", "missed (red)"]
            columns += [pictures, misses]
        captions = [f"First model’s worst: {e.prompt}" if e.index in worst else e.prompt for e in examples]
        plots.save(plots.grid(list(zip(*columns, strict=True)), titles, captions), path)


def rows_to_show(results: Json) -> list[int]:
    """All rows if they are few, else each model's first and its best."""
    labels = [row["label"] for row in results["rows"]]
    if len(labels) <= MOST_COLUMNS:
        return list(range(len(labels)))
    chosen = [i for one in results["verdicts"] for i in (labels.index(one["label"]), one["row"])]
    return list(dict.fromkeys(chosen))
