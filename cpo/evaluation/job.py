"""All that happens around evaluate.py's method: loading, leaving out seen pictures, and writing the results."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from PIL import Image

from cpo import images, plots, presets, report
from cpo.data import inputs
from cpo.data.examples import Example, detect_conditions, usable
from cpo.errors import UserError, require
from cpo.evaluation import generated
from cpo.metrics.quality import Quality
from cpo.metrics.scoring import Scores
from cpo.models import Model
from cpo.runtime import hub, runs, seen
from cpo.runtime.runs import Run
from cpo.runtime.writing import write, write_json
from cpo.settings import EvaluationOptions, Json

SHOWN = 4  # Examples of each kind in samples.png.
LIBRARIES = ("torch", "diffusers", "transformers", "kornia", "torchmetrics", "pycocotools", "datasets", "pillow")
RULES = runs.Rules(
    "evaluate",
    work=("images/*/*.png", "results.json"),
    free=("controlnet", "generated", "labels", "cfg", "batch_size", "judge", "clip_model", "fid_model"),
    grows=("limit", "samples"),
)
EXPORT_RULES = runs.Rules("export", work=("prompts.jsonl",), free=("batch_size",), grows=("limit", "samples"))


@dataclass
class Method:
    """One model at one CFG scale, or one folder of another method's images."""

    name: str
    label: str
    cfg: float | None
    pictures: generated.Pictures
    scores: Scores = field(default_factory=Scores)

    def describe(self, real: Scores) -> Json:
        count = sum(map(len, self.scores.control.values()))
        row = {"controlnet": self.name, "label": self.label, "cfg": self.cfg, "images": count}
        return row | {"fid": self.scores.fid(real), "clip": self.scores.clip_score()}


def by_label(methods: list[Method]) -> list[list[Method]]:
    groups: dict[tuple[str, float | None], list[Method]] = {}
    for method in methods:
        group = groups.setdefault((method.label, method.cfg), [])
        if all(method.name != other.name for other in group):  # A model named twice is not two seeds.
            group.append(method)
    return list(groups.values())


class Evaluation(ExitStack):
    def __init__(self, run: Run, s: EvaluationOptions, labels: list[str]) -> None:
        super().__init__()
        self.run, self.s, self.world = run, s, run.world
        self.data = inputs.open_images(run, s, presets.task(s, run.world.device), "Evaluating on", "validation")
        self.data.task.model(self.data.task.judge)
        self.quality = Quality(s.fid_model, s.clip_model, run.world.device, s.resolution)
        self.seen = seen.Seen()
        self.seen_rows: dict[int, str] = {}
        self.on_purpose = self.data.name.split.startswith("train") and not self.data.name.held_out
        self.protocol: Json = {}

        labels = labels or [*s.controlnet, *s.generated]
        self.methods = self.load_controlnets(labels) if s.controlnet else []
        for folder, label in zip(s.generated, labels[len(s.controlnet) :], strict=True):
            self.methods.append(Method(folder, label, None, generated.Supplied(Path(folder), self.data.task)))
        run.inputs = {name: run.saved[name] for name in run.saved if name.endswith(("_stamp", "_sha256"))} | run.inputs
        run.record()

    def load_controlnets(self, labels: list[str]) -> list[Method]:
        s, world = self.s, self.world
        locations = {name: presets.controlnet(s, name) for name in s.controlnet}
        hashes = {name: hub.sha256(location) for name, location in locations.items()}
        for location in locations.values():
            self.seen |= seen.by(location)
        backbone = presets.backbone(s, world.device)
        base_hashes = world.on_first(backbone.sha256)
        self.run.tie(base_model_sha256=base_hashes, **inputs.of_models(s, backbone))
        models = {name: Model(backbone, backbone.load_controlnet(location)) for name, location in locations.items()}
        count = self.data.count * s.samples * len(models) * len(s.cfg) / world.size
        backbone.compile_for_sampling([model.net for model in models.values()], count, s.batch_size)

        dtype = str(backbone.dtype).removeprefix("torch.")
        described = {name: {"location": locations[name], "sha256": hashes[name]} for name in locations}
        self.protocol = {"controlnets": described, "sampler": backbone.sampler, "dtype": dtype}

        pool = self.enter_context(ThreadPoolExecutor(4))
        folders: dict[Path, generated.Kept] = {}  # Two names for the same weights share one writer.
        drawing = "-stored" if self.data.reader.drawn else ""  # Format 1 redrew every condition.
        methods = []
        for cfg in s.cfg:
            for name, label in zip(s.controlnet, labels, strict=False):
                # Filed by the weights' hash, so that retrained weights get new images.
                folder = self.run.folder / "images" / f"{hashes[name][:12]}-cfg{cfg:g}-{dtype}{drawing}"
                kept = generated.Kept(folder, partial(models[name].generate, cfg=cfg), pool)
                methods.append(Method(name, label, cfg, folders.setdefault(folder, kept)))
        return methods

    def batches(self) -> Iterator[list[Example]]:
        """This process's examples that have a condition to follow, and that no model has seen."""
        task, groups = self.data.task, self.world.share(self.data.groups(self.s.batch_size))
        with self.world.progress("evaluating", len(groups)) as bar:
            for examples in self.data.batches(groups):
                self.seen_rows |= {example.index: example.id for example in examples if example.key in self.seen}
                if not self.on_purpose:
                    examples = [example for example in examples if example.key not in self.seen]
                detect_conditions(task, examples)
                if examples := usable(task, examples):
                    yield examples
                bar.update()

    def gather(self, real: Scores) -> Scores:
        """Give every process all the scores."""
        for method in self.methods:
            method.pictures.flush()
            method.scores = method.scores.gathered(self.world)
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
        out, results = self.run.folder, {"protocol": self.full_protocol()} | summary
        write_json(out / "results.json", results)
        paper = presets.paper_protocol(self.s.task)
        write(out / "results.md", report.markdown(results, paper, self.data.task.caveats()))
        write(out / "results.csv", report.as_csv(results))
        plots.save_curves(results, out)
        self.draw_samples(out / "samples.png")
        print("\n\n".join([report.table(results), *report.notes(results["protocol"])]))
        print(f"\nReport: {out / 'results.md'}\nPicture: {out / 'samples.png'}")
        return results

    def draw_samples(self, path: Path) -> None:
        """The first examples, and those that the first method follows worst, with what each method missed."""
        task = self.data.task
        scores = self.methods[0].scores.by_example(task)
        first, others = list(scores)[:SHOWN], list(scores)[SHOWN:]
        worst = sorted(others, key=scores.__getitem__, reverse=not task.higher_is_better)[:SHOWN]
        examples = self.data.examples(first + worst)
        detect_conditions(task, examples)

        titles = ["real image", "condition"]
        columns = [[example.image for example in examples], [example.c for example in examples]]
        for method, *_ in by_label(self.methods):
            pictures = method.pictures(examples, 0)
            found = task.detect(pictures, task.judge)
            misses = [task.misses(example.target, label) for example, label in zip(examples, found, strict=True)]
            titles += [report.label(method.label, method.cfg), "missed (red)"]
            columns += [pictures, misses]
        captions = [f"First model’s worst: {e.prompt}" if e.index in worst else e.prompt for e in examples]
        plots.save(plots.grid(list(zip(*columns, strict=True)), titles, captions), path)


def export(s: EvaluationOptions) -> Json:
    """conditions/NNNNNN.png and prompts.jsonl, which names the files that --generated expects."""
    s = replace(s, out=s.export)
    with runs.start(EXPORT_RULES, s) as run:
        data = inputs.open_images(run, s, presets.task(s, run.world.device), "Exporting", "validation")
        run.record()
        lines = {}
        for examples in data.batches(run.world.share(data.groups(s.batch_size))):
            detect_conditions(data.task, examples)
            for example in usable(data.task, examples):
                condition = f"conditions/{example.index:06}.png"
                write(run.folder / condition, images.png(Image.fromarray(example.c)))
                outputs = [f"{generated.exported_stem(example, sample)}.png" for sample in range(s.samples)]
                row = {"id": example.id, "prompt": example.prompt, "condition": condition, "outputs": outputs}
                lines[example.index] = json.dumps(row) + "\n"
        lines = run.world.merge(lines)
        run.world.on_first(lambda: write(run.folder / "prompts.jsonl", "".join(lines.values())))
        run.world.say(f"Wrote {len(lines):,} conditions and prompts to {run.folder}.")
        return {"prompts": len(lines)}
