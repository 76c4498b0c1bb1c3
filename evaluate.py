"""Stage 3: sample, detect, score. All models get the same prompts and the same noise.

python evaluate.py --task pose --controlnet start runs/pose/cpo/controlnet
"""

import json
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from cpo import cli, distributed, generated, hub, images, plots, report, runs
from cpo.backbones import BACKBONES
from cpo.data.examples import Data, Example
from cpo.distributed import World
from cpo.errors import require
from cpo.quality import Quality, frechet_distance
from cpo.settings import Common
from cpo.tasks import Task

RESAMPLES = 1000
SHOWN = 4  # Examples of each kind in samples.png.
LIBRARIES = ("torch", "diffusers", "transformers", "kornia", "torchmetrics", "pycocotools", "datasets", "pillow")


@dataclass(kw_only=True)
class Settings(Common):
    """Score ControlNets, or any method's images, for controllability, FID and CLIP."""

    controlnet: list[str] = field(default_factory=lambda: ["start"])
    """Error reduction is against the first. Also: start, plain, released."""
    generated: list[str] = field(default_factory=list)
    """Folders of another method's images, named as --export says. With no value after --controlnet, only these."""
    export: str = ""
    """Only write the conditions and prompts to this folder, for another method to use."""
    cfg: list[float]
    samples: int = 4
    """Images for each prompt."""
    batch_size: int
    """Images sampled at once, on one process."""
    clip_model: str = "openai/clip-vit-base-patch16"
    """Or none."""
    fid_model: str = "inception"
    """inception, a file of its weights, a CLIP model whose features to use instead, or none."""

    def check(self) -> None:
        super().check()
        self.at_least(1, "samples", "batch_size")
        self.at_least(0, "cfg")
        require(self.generated or (self.controlnet and self.cfg), "Nothing to score. Give --controlnet or --generated.")
        self.controlnet, self.cfg = list(dict.fromkeys(self.controlnet)), list(dict.fromkeys(self.cfg))
        for name in self.controlnet:
            self.locate_controlnet(name)


class Method(NamedTuple):
    """One row of the results."""

    name: str
    cfg: float | None
    pictures: generated.Kept | generated.Supplied  # Called with examples and a sample's number.


def load_methods(s: Settings, data: Data, world: World, pool: Executor) -> tuple[list[Method], dict[str, Any]]:
    """The methods, and their entries in the protocol."""
    others = [Method(folder, None, generated.Supplied(Path(folder), s.resolution)) for folder in s.generated]
    if not s.controlnet:
        return others, {}
    names = {name: s.locate_controlnet(name) for name in s.controlnet}
    hashes = {name: hub.sha256(location) for name, location in names.items()}
    backbone = BACKBONES[s.backbone](s, world.device)
    nets = {name: backbone.load_controlnet(location) for name, location in names.items()}
    count = data.count * s.samples * len(nets) * len(s.cfg)
    backbone.compile_for_sampling(list(nets.values()), count / world.size, s.batch_size)
    dtype, methods = str(backbone.dtype).removeprefix("torch."), []
    folders: dict[Path, generated.Kept] = {}  # Two names for the same weights share one writer.
    for cfg in s.cfg:
        for name, net in nets.items():  # Filed by the weights' hash, so that retrained weights get new images.
            folder = Path(s.out, "images", f"{hashes[name][:12]}-cfg{cfg:g}-{dtype}")
            kept = generated.Kept(folder, partial(backbone.generate, net, cfg=cfg), pool)
            methods.append(Method(name, cfg, folders.setdefault(folder, kept)))
    base = world.on_first(lambda: {part: hub.sha256(f"{s.base_model}/{part}") for part in backbone.components})
    controlnets = {name: {"location": names[name], "sha256": hashes[name]} for name in names}
    protocol = {"controlnets": controlnets, "base_model_sha256": base, "sampler": backbone.sampler}
    return methods + others, protocol | {"dtype": dtype}


def measure(examples: list[Example], methods: list[Method], task: Task, quality: Quality, s: Settings) -> list[Any]:
    """For each example: its measurements on the real image, then on each method's samples."""
    targets, prompts = [example.target for example in examples], [example.prompt for example in examples]

    def look(pictures: list[np.ndarray], quality_columns: dict[str, Any]) -> list[dict[str, Any]]:
        columns = {"control": task.compare(targets, task.detect(pictures, task.judge))} | quality_columns
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    originals = [np.array(example.original) for example in examples]  # FID sees real images at their own size.
    real = [look([example.images[0] for example in examples], quality.measure(originals, None))]
    # Generate first, and so save first: a metric that fails costs no generation.
    pictures = [[method.pictures(examples, sample) for sample in range(s.samples)] for method in methods]
    measured = [real, *([look(one, quality.measure(one, prompts)) for one in samples] for samples in pictures)]
    return [[[sample[i] for sample in samples] for samples in measured] for i in range(len(examples))]


def error_reduction(score: np.ndarray, baseline: np.ndarray, oracle: np.ndarray, higher_is_better: bool) -> np.ndarray:
    """Section 4.1: the error rate is the distance to the oracle. In percent; NaN if the baseline has no error."""
    has_error = baseline < oracle if higher_is_better else baseline > oracle
    return 100 * (score - baseline) / np.where(has_error, oracle - baseline, np.nan)


def with_interval(name: str, values: np.ndarray) -> dict[str, Any]:
    """values[0] is the estimate; the rest are its bootstrap replicates."""
    finite = values[1:][np.isfinite(values[1:])]
    if not np.isfinite(values[0]) or not len(finite):
        return {name: None, f"{name}_ci": None}
    return {name: float(values[0]), f"{name}_ci": np.percentile(finite, [2.5, 97.5]).tolist()}


def summarise(measured: list[Any], methods: list[Method], task: Task, seed: int) -> dict[str, Any]:
    """measured[prompt][0 for real, then each method][sample] to the table.

    Every row is resampled with the same counts of each prompt, so the intervals of differences are paired.
    """
    n = len(measured)
    weights = np.vstack([np.ones(n), np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), RESAMPLES)])

    def column(method: int, key: str) -> list[list[Any]]:
        return [[sample[key] for sample in prompt[method]] for prompt in measured]

    oracle, has = task.score(column(0, "control"), weights), measured[0][1][0].keys()
    baselines: dict[float | None, dict[str, np.ndarray]] = {}
    rows = []
    for i, method in enumerate(methods, 1):
        scores = task.score(column(i, "control"), weights)
        baseline = baselines.setdefault(methods[0].cfg if method.cfg is None else method.cfg, scores)
        row = {"controlnet": method.name, "cfg": method.cfg, "images": n * len(measured[0][i])}
        for key, values in scores.items():
            reduction = error_reduction(values, baseline[key], oracle[key], task.higher_is_better)
            row |= with_interval(key, values) | with_interval(report.reduction_of(key), reduction)
        row["fid"] = row["clip"] = None
        if "features" in has and n > 1:  # As in the paper: the mean of one FID for each sample index.
            real, made = np.array(column(0, "features"))[:, 0], np.array(column(i, "features"))
            row["fid"] = float(np.mean([frechet_distance(real, sample) for sample in made.swapaxes(0, 1)]))
        if "clip" in has:
            row["clip"] = float(np.mean(column(i, "clip")))
        rows.append(row)
    return {"oracle": float(oracle["score"][0]), "oracles": {k: float(v[0]) for k, v in oracle.items()}, "rows": rows}


def draw_samples(measured: dict[int, Any], methods: list[Method], data: Data, path: Path) -> None:
    """The first examples, and those that the first method follows worst: each one's condition, then each
    method's image and where its detected condition misses."""
    task, indices = data.task, sorted(measured)
    scores = {index: task.score_one(measured[index][1][0]["control"]) for index in indices[SHOWN:]}
    worst = sorted(scores, key=scores.__getitem__, reverse=not task.higher_is_better)[:SHOWN]
    ((_, examples),) = data.batches([indices[:SHOWN] + worst])
    captions = [f"{'First model’s worst: ' * (e.index in worst)}{e.prompt}" for e in examples]
    columns, titles = [[example.conditions[0] for example in examples]], ["condition"]
    for method in methods:
        pictures = method.pictures(examples, 0)
        found = task.detect(pictures, task.judge)
        columns += [pictures, [task.misses(e.target, label) for e, label in zip(examples, found, strict=True)]]
        titles += [report.label(method.name, method.cfg), "missed (red)"]
    plots.save(plots.grid(list(zip(*columns, strict=True)), titles, captions), path)


def evaluate(s: Settings, data: Data, world: World, run: runs.Run) -> None:
    task, out = data.task, Path(s.out)
    task.model(task.judge)
    quality = Quality(s.fid_model, s.clip_model, world.device)
    measured: dict[int, Any] = {}
    with ThreadPoolExecutor(4) as pool:
        methods, protocol = load_methods(s, data, world, pool)
        base = {key: value for key, value in protocol.items() if key == "base_model_sha256"}
        run.record(data_fingerprint=data.source.fingerprint, **base)
        groups = data.groups(s.batch_size)[world.rank :: world.size]
        for _, examples in tqdm(data.batches(groups), "evaluating", len(groups), disable=world.rank > 0, mininterval=2):
            if examples:
                measured |= zip([e.index for e in examples], measure(examples, methods, task, quality, s), strict=True)
        for method in methods:
            method.pictures.flush()
    measured = {index: value for part in world.gather(measured) for index, value in part.items()}
    bad = sorted(message for part in world.gather(data.bad) for message in part.values())
    require(measured, f"No row of {s.data} has a condition to follow. Check the data and --detector.")

    def write() -> None:
        counts = {"prompts": len(measured), "bad_rows": bad, "no_condition": data.count - len(measured) - len(bad)}
        hashes = {"judge": task.judge, "models_sha256": task.hashes() | quality.hashes}
        versions = {"versions": {name: version(name) for name in (*LIBRARIES, *task.libraries)}}
        details = run.settings | protocol | hashes | task.protocol() | counts | versions
        details |= {"metric": task.metric, "higher_is_better": task.higher_is_better, "device": world.device.type}
        results = {"protocol": details} | summarise([measured[i] for i in sorted(measured)], methods, task, s.seed)
        runs.write_json(out / "results.json", results)
        runs.write(out / "results.md", report.markdown(results, task.caveats()))
        plots.save_curves(results, out)
        draw_samples(measured, methods, data, out / "samples.png")
        print(f"{report.table(results)}\n\nReport: {out / 'results.md'}\nPicture: {out / 'samples.png'}")

    world.on_first(write)


def export(s: Settings, data: Data) -> None:
    """conditions/NNNNNN.png and prompts.jsonl, which names the files that --generated expects."""
    folder, lines = Path(s.export), []
    require(not (folder / "prompts.jsonl").exists(), f"{folder} holds an export already. Choose another folder.")
    for _, examples in data.batches(data.groups(s.batch_size)):
        for example in examples:
            condition = f"conditions/{example.index:06}.png"
            runs.write(folder / condition, images.png(Image.fromarray(example.conditions[0])))
            outputs = [f"{generated.stem(example, sample)}.png" for sample in range(s.samples)]
            row = {"id": example.id, "prompt": example.prompt, "condition": condition, "outputs": outputs}
            lines.append(json.dumps(row) + "\n")
    runs.write(folder / "prompts.jsonl", "".join(lines))
    print(f"Wrote {len(lines):,} conditions and prompts to {folder}.")


def main(s: Settings) -> None:
    with distributed.start(s) as world:
        if s.export:
            return world.on_first(lambda: export(s, Data(s, world.device, "validation")))
        free = ("batch_size", "precision", "judge", "clip_model", "fid_model")
        with runs.Run("evaluate", s, world, work=["images/*/*.png", "results.json"], free=free) as run:
            data = Data(s, world.device, "validation")
            world.say(f"Evaluating on {data.describe()}")
            data.probe()
            evaluate(s, data, world, run)


def defaults(row: dict[str, Any]) -> dict[str, Any]:
    values = {"data": row["evaluation_data"], "out": f"{row['runs']}/evaluate"}
    return values | {"cfg": [row["guidance"]], "batch_size": row["sampling_batch"]}


def read_flags(argv: list[str] | None = None) -> Settings:
    return cli.parse(Settings, defaults, argv)


if __name__ == "__main__":
    cli.run(main, read_flags)
