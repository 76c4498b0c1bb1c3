"""The study behind docs/results.md, run through the real stages on the miniatures.

    python benchmarks/study.py --flowers flowers           # Run it again to resume.
    python benchmarks/study.py --case pose --search dpo    # One method's search alone.

Every choice is made on a tuning split, with seed 0. Only what was chosen is scored on the test split.
Several of these commands may run side by side.
"""

import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import published
import torch
import tyro
from cpo.stages.evaluate import error_reduction
from filelock import FileLock

import cpo
from cpo import images, miniature, presets, study_results
from cpo.data.dataset import chunks
from cpo.metrics import bootstrap, scoring
from cpo.metrics.quality import Quality, colour_shift, frechet_distance, mean_colour
from cpo.models import Model
from cpo.runtime import hub
from cpo.runtime.writing import write_json
from cpo.settings import Json
from cpo.tasks import TASKS
from cpo.tasks.base import Statistics

GENERATIONS = 2048  # What curation may spend: 2,048 triplets, or 102 best-of-20 pairs.
SEEDS = (0, 1, 2)
MOST_RUNS = 30  # Training runs in one method's search.
PENALTY = 3  # In the search, 1% of FID above the start's costs this many points of error reduction.
HOPELESS = 1.2  # FID at this multiple of the start's is not measured again on more pictures.
TOLERANCE = 0.75  # The search moves only for this many points.
LOW_NOISE = Path(__file__).with_name("low_noise.py")

STOCK: Json = {"cfg": 2, "control_scale": 1, "control_side": "both"}
LADDERS: dict[str, list[float]] = {  # Those that need no further training run come first.
    "cfg": [1, 1.25, 1.5, 2, 3, 4, 5.5, 7.5, 10],
    "control_scale": [0.5, 0.65, 0.8, 1, 1.25, 1.5, 2, 2.5, 3, 4],
    "steps": [15, 30, 60, 120, 240, 480],
    "lr": [1e-7, 3e-7, 1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2],
    "beta": [0.032, 0.16, 0.8, 4, 20, 100, 500, 2500, 12_500, 62_500, 312_500],
    "margin": [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1],
    "guidance_weight": [0.25, 0.5, 1, 1.8, 3, 4.5, 7, 10],
    "reward_weight": [0.005, 0.05, 0.5, 5, 50, 500, 5000, 50_000, 500_000],
}
OWN_LADDERS = {"guided_reward": {"reward_weight": [0.03, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16]}}  # It weighs a logarithm.

# Each method's fixed flags, and where its search begins.
NO_VALIDATION: Json = {"val_data": "none", "save_every": LADDERS["steps"][0], "keep": 32}
FLAGS: dict[str, Json] = {
    "cpo_paper": {"objective": "cpo", "recipe": "paper"} | NO_VALIDATION,
    "cpo": {"objective": "cpo", "recipe": "measured"},
    "dpo": {"objective": "dpo", "recipe": "paper"} | NO_VALIDATION,
    "reward": {"objective": "reward", "recipe": "paper"} | NO_VALIDATION,
    "guided": {"objective": "guided", "recipe": "measured"} | NO_VALIDATION,
    "guided_reward": {"objective": "guided-reward", "recipe": "measured"} | NO_VALIDATION,
}
FIRST: dict[str, Json] = {
    "start": {},
    "cpo_paper": {"steps": 60, "lr": 3e-4, "beta": 20, "margin": 0.03},
    "cpo": {},  # Our defaults, which measure and choose for themselves.
    "dpo": {"steps": 60, "lr": 1e-4, "beta": 500},
    "reward": {"steps": 60, "lr": 3e-4, "reward_weight": 50},
    "guided": {"steps": 60, "lr": 1e-3, "guidance_weight": 1.8},
    "guided_reward": {"steps": 120, "lr": 3e-3, "guidance_weight": 1.8, "reward_weight": 2},
}


@dataclass
class Case:
    flags: Json  # For every stage.
    train: str
    tuning: list[Json]  # The first measures control and FID. Any larger one only measures FID again.
    test: Json
    key: str = "score"


def case_named(name: str, flowers: Path) -> Case:
    if name == "flowers":
        return Case(
            flags={"task": "canny", "tiny": True, "device": "cpu", "base_model": miniature.PHOTOS},
            train=str(flowers / "train.parquet"),
            tuning=[{"data": flowers / "validation.parquet"}],
            test={"data": flowers / "test.parquet"},
        )
    key = "mean_oks" if name == "pose" else "score"  # Pose AP is too near 100 to choose by.
    flags = {"task": name, "tiny": True, "device": "cpu"}
    tuning = [{"data": "scenes-128:tuning"}, {"data": "scenes-512:tuning"}]
    return Case(flags, "scenes:train", tuning, {"data": "scenes-1024:test"}, key)


def sampling(point: Json) -> Json:
    return {name: point[name] for name in STOCK}


def training(point: Json) -> Json:
    """The values that make a training run. Its checkpoints serve for every number of steps."""
    return {name: value for name, value in point.items() if name not in (*STOCK, "steps")}


def spelled(values: Json) -> str:
    return ",".join(f"{name}={value}" for name, value in values.items())


def neighbours(point: Json, ladders: dict[str, list[float]]) -> Iterator[Json]:
    """One rung along each ladder, cheapest first, and the pairs of moves that make up for each other."""

    def moved(point: Json, name: str, rungs: int) -> list[Json]:
        rung = ladders[name].index(point[name]) + rungs
        return [point | {name: ladders[name][rung]}] if 0 <= rung < len(ladders[name]) else []

    other_side = point | {"control_side": "both" if point["control_side"] == "prompted" else "prompted"}
    yield other_side
    yield from moved(other_side, "cfg", -1 if point["control_side"] == "both" else 1)
    for name in filter(point.__contains__, ladders):
        for rungs in (1, -1):
            for near in moved(point, name, rungs):
                yield near
                if name == "cfg":
                    yield from moved(near, "control_scale", -rungs)
                if name in ("lr", "margin") and rungs == 1:
                    yield from moved(near, "steps", -1)


def climb(firsts: list[Json], ladders: dict[str, list[float]], trial: Callable[[Json, float], Json]) -> Json:
    """From each first point, move to a better neighbour until there is none. Choose the best at the start's FID.

    `trial` scores a point, given the merit that it must beat to matter.
    """
    trials: dict[str, Json] = {}
    runs, ends, is_a_peak = set(), [], True

    def within_fid() -> list[Json]:
        return [one for one in trials.values() if one.get("fid_ratio", math.inf) <= 1]

    def visit(point: Json) -> Json:
        runs.add(spelled(training(point)))
        trials[spelled(point)] = trial(point, max((one["merit"] for one in within_fid()), default=-math.inf))
        return trials[spelled(point)]

    for first in firsts:
        here = visit(first)
        while untried := [point for point in neighbours(here["point"], ladders) if spelled(point) not in trials]:
            allowed = [point for point in untried if len(runs) < MOST_RUNS or spelled(training(point)) in runs]
            if not allowed:
                is_a_peak = False
                break
            found = visit(allowed[0])
            if found["merit"] > here["merit"] + TOLERANCE:
                here = found
        ends.append(here["point"])
    chosen = max(within_fid() or trials.values(), key=lambda one: one["merit"])
    return {"chosen": chosen, "ends": ends, "trials": len(trials), "runs": len(runs), "is_a_peak": is_a_peak}


class Split:
    """Scores many models on one split, with the models and the real images' features loaded once."""

    def __init__(self, flags: Json, key: str) -> None:
        self.loaded, self.key = cpo.load(**flags, batch_size=32), key
        self.latest: tuple[object, list[np.ndarray]] = None, []
        s, task = self.loaded.s, self.loaded.task
        self.examples = self.loaded.examples(self.loaded.data.count)
        self.quality = Quality(s.fid_model, "none", self.loaded.backbone.device, s.resolution)
        self.real = self.features([np.array(task.framed(example.original)) for example in self.examples])
        # The same resamples for all, so differences are paired.
        self.weights = bootstrap.weights(len(self.examples), 0)
        self.oracle = self.resampled(scoring.oracle(task, self.examples))

    def features(self, pictures: list[np.ndarray]) -> np.ndarray:
        parts = (self.quality.measure(list(part)) for part in chunks(pictures, 32))
        return np.concatenate([np.array(part.features) for part in parts])

    def resampled(self, found: list[Statistics]) -> np.ndarray:
        """The score on the prompts, and then on each resample of them."""
        return self.loaded.task.score([[one] for one in found], self.weights)[self.key]

    def scores(self, pictures: list[np.ndarray]) -> np.ndarray:
        return self.resampled(scoring.control(self.loaded.task, self.examples, pictures))

    def fid(self, pictures: list[np.ndarray]) -> float:
        return frechet_distance(self.features(pictures), self.real)

    def pictures(self, controlnet: str, setting: Json) -> list[np.ndarray]:
        """The latest are kept, since a trial may ask for their FID after their score."""
        backbone, wanted = self.loaded.backbone, (controlnet, sampling(setting))
        if wanted != self.latest[0]:
            scale, side = setting["control_scale"], setting["control_side"]
            backbone.s = replace(backbone.s, control_scale=scale, control_side=side)
            self.loaded.model = Model(backbone, backbone.load_controlnet(presets.controlnet(self.loaded.s, controlnet)))
            self.latest = wanted, self.loaded.generate(self.examples, cfg=setting["cfg"])
        return self.latest[1]

    @torch.no_grad()
    def through_the_vae(self) -> list[np.ndarray]:
        """The real images, encoded and decoded: what a perfect denoiser would give."""
        backbone, pictures = self.loaded.backbone, []
        for example in self.examples:
            x_0 = backbone.encode(images.to_tensor([example.image], backbone.device), 0.0)
            pictures += images.to_arrays(backbone.decode(x_0))
        return pictures


class Study:
    def __init__(self, case: Case, work: Path) -> None:
        self.case, self.work, self.task = case, work, case.flags["task"]
        self.methods = [name for name in FIRST if "reward" not in name or self.task != "pose"]  # Pose has no reward.

    def once(self, name: str, work: Callable[[], Json]) -> Json:
        path = self.work / "done" / f"{name}.json"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write_json(path, work())
        return dict(json.loads(path.read_bytes()))

    def run(self, folder: str, stage: Callable[..., object], **flags: object) -> Json:
        """Run a stage, unless it has finished before. Returns its folder and its processor time."""

        def work() -> Json:
            started = time.process_time()
            stage(**self.case.flags | flags, out=self.work / folder)
            return {"seconds": time.process_time() - started}

        return self.once(f"{folder}-{flags.get('steps')}", work) | {"folder": str(self.work / folder)}

    def curate(self, objective: str, seed: int, name: str = "", **flags: object) -> Json:
        limit = GENERATIONS // 20 if objective == "dpo" else GENERATIONS
        flags |= {"objective": objective, "data": self.case.train, "limit": limit, "seed": seed}
        return self.run(f"curate-{name or objective}-{seed}", cpo.curate, **flags)

    def model(self, method: str, point: Json, seed: int = 0, name: str = "", **changes: object) -> Json:
        """A method's ControlNet at a point of its search, with the time of its whole job."""
        if method == "start":
            return {"controlnet": "start", "seconds": 0.0}
        flags, curated = FLAGS[method] | training(point) | {"seed": seed}, {"seconds": 0.0}
        if flags["objective"] in ("cpo", "dpo"):
            curated = self.curate(flags["objective"], seed)
            flags |= {"data": curated["folder"]}
        else:
            flags |= {"data": self.case.train, "limit": GENERATIONS}
        folder = f"train/{name or method}-{spelled(training(point))}-seed{seed}"
        if "steps" not in point:
            trained = self.run(folder, cpo.train, **flags | changes)
            return {"controlnet": f"{trained['folder']}/controlnet", "seconds": curated["seconds"] + trained["seconds"]}
        checkpoint = self.work / folder / f"checkpoint-{point['steps']}"
        if seed == 0 and checkpoint.exists():  # The search has been here, perhaps on its way to more steps.
            return {"controlnet": f"{checkpoint}/controlnet"}
        trained = self.run(folder, cpo.train, **flags | changes, steps=point["steps"], batch_size=16)
        return {"controlnet": f"{checkpoint}/controlnet", "seconds": curated["seconds"] + trained["seconds"]}

    # Tuning

    @cached_property
    def tuning_splits(self) -> list[Split]:
        return [Split(self.case.flags | data, self.case.key) for data in self.case.tuning]

    def on_tuning(self, figure: Literal["score", "fid"], index: int, method: str, point: Json) -> float:
        def work() -> Json:
            split = self.tuning_splits[index]
            pictures = split.pictures(self.model(method, point)["controlnet"], point)
            return {figure: float(split.scores(pictures)[0]) if figure == "score" else split.fid(pictures)}

        return float(self.once(f"tuning-{index}/{figure}/{method}-{spelled(point)}", work)[figure])

    def trial(self, method: str, point: Json, to_beat: float) -> Json:
        score = self.on_tuning("score", 0, method, point)
        start = self.on_tuning("score", 0, "start", STOCK)
        oracle = self.tuning_splits[0].oracle[0]
        reduction = float(error_reduction(np.array(score), np.array(start), oracle, higher_is_better=True))
        found = {"point": point, "score": score, "merit": reduction}
        if reduction <= to_beat:  # FID is slow, so it is measured only where it could decide.
            return found
        for index in range(len(self.tuning_splits)):
            ratio = self.on_tuning("fid", index, method, point) / self.on_tuning("fid", index, "start", STOCK)
            if ratio > HOPELESS:
                break
        return found | {"merit": reduction - 100 * PENALTY * max(0, ratio - 1), "fid_ratio": ratio}

    def tune(self, method: str) -> Json:
        """Begin at stock settings, and again with little training at the untrained model's best settings.

        A method that then trails the untrained model is on a local peak, and begins once more with next to none.
        """
        first, ladders = FIRST[method], LADDERS | OWN_LADDERS.get(method, {})
        search = partial(climb, ladders=ladders, trial=partial(self.trial, method))
        if method == "start":
            return search([STOCK])
        untrained = self.tune("start")["chosen"]
        if "lr" not in first:
            return search([STOCK, untrained["point"]])

        def gentler(rungs: int) -> Json:
            lr = ladders["lr"][ladders["lr"].index(first["lr"]) - rungs]
            return first | {"steps": ladders["steps"][0], "lr": lr} | untrained["point"]

        found = search([first | STOCK, gentler(2)])
        if found["chosen"]["merit"] < untrained["merit"] - TOLERANCE:
            return search([first | STOCK, gentler(2), gentler(5)])
        return found

    def chosen(self, method: str) -> Json:
        return dict(self.tune(method)["chosen"]["point"])

    def substantial(self, method: str) -> Json:
        """Where the first climb ended. The chosen point may leave nearly all the work to the free settings."""
        return dict(self.tune(method)["ends"][0])

    def seeds(self, method: str) -> list[Json]:
        """The chosen training, with each seed curating anew."""
        return [self.model(method, self.chosen(method), seed) for seed in (SEEDS[:1] if method == "start" else SEEDS)]

    # The test split

    @cached_property
    def test_split(self) -> Split:
        return Split(self.case.flags | self.case.test, self.case.key)

    def measure(self, name: str, make: Callable[[], list[np.ndarray]]) -> Json:
        def work() -> Json:
            split, pictures = self.test_split, make()
            colour = np.mean([mean_colour(picture) for picture in pictures], 0)
            return {"scores": split.scores(pictures).tolist(), "fid": split.fid(pictures), "colour": colour.tolist()}

        return self.once(f"test/{name}", work)

    def tested(self, model: Json, setting: Json = STOCK) -> Json:
        name = f"{model['controlnet'].removeprefix(str(self.work))}/{spelled(sampling(setting))}"
        return self.measure(name, lambda: self.test_split.pictures(model["controlnet"], setting))

    def row(self, seeds: list[Json], **others: list[Json]) -> Json:
        """The seeds' mean against the start at stock settings, and its lead over `others`, with paired intervals."""
        start, split = self.tested({"controlnet": "start"}), self.test_split

        def reduction(tested: list[Json]) -> np.ndarray:
            scores = np.mean([one["scores"] for one in tested], 0)
            return error_reduction(scores, np.array(start["scores"]), split.oracle, higher_is_better=True)

        def point(tested: list[Json]) -> Json:
            return {
                "score": statistics.mean(one["scores"][0] for one in tested),
                "reduction": float(reduction(tested)[0]),
                "fid_ratio": statistics.mean(one["fid"] for one in tested) / start["fid"],
                "colour_shift": colour_shift([one["colour"] for one in tested], [start["colour"]]),
            }

        row = point(seeds) | bootstrap.estimate("reduction", reduction(seeds), len(split.examples))
        for name, other in others.items():
            row |= bootstrap.estimate(name, reduction(seeds) - reduction(other), len(split.examples))
        return row | ({"seeds": [point([one]) for one in seeds]} if len(seeds) > 1 else {})

    def league(self) -> Json:
        """Each method as tuned. Seed 0 was trained in pieces during the search, so the others give the time."""
        models = {method: self.seeds(method) for method in self.methods}
        tested = {method: [self.tested(one, self.chosen(method)) for one in models[method]] for method in models}
        return {
            method: self.row(tested[method], over_free=tested["start"])
            | {"seconds": statistics.mean(one["seconds"] for one in models[method][-2:])}
            | {"search": self.tune(method)}
            for method in self.methods
        }

    def published_seconds(self) -> Json:
        """The tuned CPO's job by the published recipe: its median batch and step, multiplied up."""

        def seconds(work: Callable[[], object]) -> float:
            started = time.process_time()
            work()
            return time.process_time() - started

        s, cpu = self.test_split.loaded.s, torch.device("cpu")
        stock, policy = published.load(hub.locate(s.base_model), hub.locate(presets.controlnet(s, "start")), cpu)
        sample = published.sampler(
            stock, self.test_split.examples[: published.SAMPLING_BATCH], s.sampler_steps, s.cfg[0]
        )
        batch = statistics.median(seconds(sample) for _ in range(15))
        triplets = Path(self.curate("cpo", 0)["folder"], "train-000000.parquet")
        train, batches = published.trainer(stock, policy), published.loader(triplets, s.resolution, 16, cpu)
        step = statistics.median(seconds(lambda: train(next(batches))) for _ in range(9))
        return {
            "seconds": GENERATIONS / published.SAMPLING_BATCH * batch + self.substantial("cpo_paper")["steps"] * step
        }

    # The paper's other claims, with seed 0 at stock settings

    def variants(self) -> Json:
        """The tuned CPO with one thing changed."""
        changes: dict[str, Json] = {
            "constants": {"beta": 5000, "margin": TASKS[self.task].margin},
            "low_noise": {"objective": "cpo-low-noise", "plugin": LOW_NOISE},
            "few": {"limit": GENERATIONS // 20},
        }
        if self.task == "pose":  # Table 7
            changes |= {f"margin={m}": {"margin": m} for m in (0.01, 0.1, None)}
            changes |= {f"reg_weight={weight}": {"reg_weight": weight} for weight in (0, 1)}
        point = self.substantial("cpo_paper")
        models = {name: self.model("cpo_paper", point, name=name, **flags) for name, flags in changes.items()}
        models["tuned"] = self.model("cpo_paper", point)
        return {name: self.row([self.tested(model)]) for name, model in models.items()}

    def on_top_of_reward(self) -> Json:
        """The paper's own setting: curate with ControlNet++, and train that with CPO."""
        start = self.model("reward", self.substantial("reward"))
        triplets = self.curate("cpo", 0, "on-reward", controlnet=start["controlnet"])["folder"]
        model = self.model("cpo", {}, name="on-reward", controlnet=start["controlnet"], data=triplets)
        before = [self.tested(start)]
        return self.row([self.tested(model)], over_reward=before) | {"start": self.row(before)}

    def curves(self) -> Json:
        """Fig. 6, over training, and Table 6, over CFG."""
        points = {method: self.substantial(method) for method in ("cpo_paper", "dpo", "start")}

        def row(method: str, **changes: float) -> Json:
            return self.row([self.tested(self.model(method, points[method] | changes), STOCK | changes)]) | changes

        return {
            "steps": {method: [row(method, steps=n) for n in (15, 30, 60, 120)] for method in ("cpo_paper", "dpo")},
            "cfg": {method: [row(method, cfg=cfg) for cfg in (1, 2, 4, 7.5)] for method in ("cpo_paper", "start")},
        }

    def variance(self) -> Json:
        flags = self.case.flags | {"sweep_examples": 0, "out": self.work / "variance"}
        if self.case.train != "scenes:train":  # The drawn tasks' pairs ship with the miniature.
            for method in ("cpo", "dpo"):
                flags[f"{method}_data"] = [self.curate(method, seed)["folder"] for seed in SEEDS[:2]]
        return cpo.measure_variance(**flags)

    def everything(self) -> Json:
        start = self.tested({"controlnet": "start"})
        results = {
            "prompts": len(self.test_split.examples),
            "start": {"score": start["scores"][0], "fid": start["fid"]},
            "oracle": float(self.test_split.oracle[0]),
            "vae": self.row([self.measure("vae", self.test_split.through_the_vae)]),
            "methods": self.league(),
            "published": self.once("published", self.published_seconds),
            "variance": self.once("variance", self.variance),
            "variants": self.variants(),
        }
        return results | ({"curves": self.curves()} if self.task == "pose" else {"on_reward": self.on_top_of_reward()})


def main(
    case: Literal["all", "pose", "ade20k", "canny", "flowers"] = "all",
    search: str | None = None,
    flowers: Path = Path("flowers"),
    work: Path = Path("runs/study"),
) -> None:
    """Write cpo/miniature/results/CASE.json. --flowers is the folder that cpo.miniature.flowers fills."""
    for name in study_results.CASES if case == "all" else [case]:
        study = Study(case_named(name, flowers), work / name)
        if search:
            print(study.tune(search))
        else:
            study_results.save(name, study.everything())


if __name__ == "__main__":
    tyro.cli(main)
