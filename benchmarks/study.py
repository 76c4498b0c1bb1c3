"""The study behind docs/results.md and the notebooks, run through the real stages on the miniatures.

    python benchmarks/study.py --flowers flowers     # run it again to resume
    python benchmarks/study.py --case pose

Every choice is made on a tuning split, with seed 0. Only what was chosen is scored on the test split.
"""

import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tyro

import cpo
from cpo import miniature, study_results
from cpo.runtime.writing import write, write_json
from cpo.settings import Json
from cpo.tasks import TASKS

GENERATIONS = 2048  # What curation may spend: 2,048 triplets, or 102 best-of-20 pairs.
STOPS = (40, 80, 120)  # The steps at which a method may stop.
SEEDS = (0, 1, 2)
MOST_TRIALS = 10
FID_ALLOWANCE = 1.5  # A trial may be chosen only if its FID is at most this many times the start's.
ENOUGH = 0.9  # The share of CPO's gain that a cheap recipe must keep.
LOW_NOISE = Path(__file__).with_name("low_noise.py")

LADDERS: dict[str, list[float]] = {
    "lr": [1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3],
    "beta": [0.8, 4, 20, 100, 500, 2500, 12_500, 62_500],
    "reward_weight": [0.05, 0.5, 5, 50, 500, 5000],
}


class Thrift(NamedTuple):
    """A cheaper way to run CPO. Each also shares the regulariser's pass."""

    triplets: int
    sampler_steps: int  # For the losers.
    share_of_steps: float


THRIFTS = [  # Cheapest first.
    Thrift(256, 3, 2 / 3),
    Thrift(512, 3, 1),
    Thrift(512, 5, 1),
    Thrift(512, 10, 1),
    Thrift(1024, 10, 1),
]


@dataclass
class Case:
    flags: Json  # For every stage.
    train: str
    tuning: Json
    test: Json
    key: str = "score"
    training_flags: Json = field(default_factory=dict)


def case_named(name: str, flowers: Path) -> Case:
    if name == "flowers":
        return Case(
            flags={"task": "canny", "base_model": miniature.PHOTOS},
            train=str(flowers / "train.parquet"),
            tuning={"data": flowers / "validation.parquet", "limit": 128},
            test={"data": flowers / "test.parquet"},
            training_flags={"hold_out": 0},
        )
    key = "mean_oks" if name == "pose" else "score"  # Pose AP is too near 100 to choose by.
    return Case({"task": name}, "scenes:train", {"data": "scenes-128:tuning"}, {"data": "scenes-256:test"}, key)


def neighbours(point: Json) -> list[Json]:
    """One rung up and one down, on each ladder."""
    found = []
    for name, value in point.items():
        ladder = LADDERS[name]
        rung = ladder.index(value)
        found += [point | {name: ladder[other]} for other in (rung - 1, rung + 1) if 0 <= other < len(ladder)]
    return found


def spelled(values: Json) -> str:
    return ",".join(f"{name}={Path(str(value)).name}" for name, value in values.items())


class Study:
    def __init__(self, case: Case, work: Path) -> None:
        self.case, self.work, self.task = case, work, case.flags["task"]
        self.flags = case.flags | {"tiny": True}

    def once(self, name: str, work: Callable[[], Json]) -> Json:
        path = self.work / "done" / f"{name}.json"
        if not path.exists():
            write_json(path, work())
        return dict(json.loads(path.read_bytes()))

    def run(self, name: str, stage: Callable[..., object], **flags: object) -> str:
        """Run a stage, unless it has finished before. Returns its folder."""

        def work() -> Json:
            stage(**self.flags | self.case.training_flags | flags, out=self.work / name)
            return {}

        self.once(name, work)
        return str(self.work / name)

    def curate(self, name: str, objective: str, pairs: int, **flags: object) -> str:
        return self.run(f"curate-{name}", cpo.curate, objective=objective, data=self.case.train, limit=pairs, **flags)

    def train(self, name: str, flags: Json, seed: int = 0) -> str:
        flags = flags | {
            "recipe": "paper",
            "seed": seed,
            "val_data": "none",
            "save_every": STOPS[0],
            "keep": len(STOPS),
        }
        return self.run(f"train/{name}-seed{seed}", cpo.train, **flags)

    def evaluate(self, split: Literal["tuning", "test"], models: list[str], **flags: object) -> Json:
        """Images are kept, so a model is sampled once however often it is scored."""
        data = self.case.tuning if split == "tuning" else self.case.test
        return cpo.evaluate(**self.flags | data | flags, controlnet=models, clip_model="none", out=self.work / split)

    def on_tuning(self, name: str, model: str) -> Json:
        def work() -> Json:
            (row,) = self.evaluate("tuning", [model])["rows"]
            return {"score": row[self.case.key], "fid": row["fid"]}

        return self.once(f"tuning/{name}", work)

    # Tuning

    def trial(self, method: str, fixed: Json, values: Json, to_beat: float) -> Json:
        """Train to the last stop, and find the best stop whose images are good enough."""
        name = f"{method}-{spelled(values)}"
        folder = self.train(name, fixed | values | {"steps": STOPS[-1]})
        models = {step: f"{folder}/checkpoint-{step}/controlnet" for step in STOPS}

        def control() -> Json:
            rows = self.evaluate("tuning", list(models.values()), fid_model="none")["rows"]
            return {"scores": [row[self.case.key] for row in rows]}

        trial: Json = {"values": values} | self.once(f"tuning/{name}", control)
        for score, step in sorted(zip(trial["scores"], STOPS, strict=True), reverse=True):
            if score > to_beat:  # FID is slow, so it is measured only where it could decide.
                fid = self.on_tuning(f"{name}-{step}", models[step])["fid"]
                if fid <= FID_ALLOWANCE * self.on_tuning("start", "start")["fid"]:
                    return trial | {"score": score, "fid": fid, "steps": step, "model": models[step]}
        return trial

    def tune(self, method: str, fixed: Json, first: Json) -> Json:
        """Climb the ladders until the best trial has no better neighbour, or the trials run out."""
        trials = [self.trial(method, fixed, first, -math.inf)]
        while True:
            best = max(trials, key=lambda trial: trial.get("score", -math.inf))
            tried = [trial["values"] for trial in trials]
            untried = [values for values in neighbours(best["values"]) if values not in tried]
            if not untried or len(trials) == MOST_TRIALS:
                return {"trials": trials, "best": best, "is_a_peak": not untried, "fixed": fixed}
            trials.append(self.trial(method, fixed, untried[0], best.get("score", -math.inf)))

    def seeds(self, method: str, tuned: Json, starts: list[str] | None = None, **changes: object) -> list[str]:
        """One ControlNet a seed, at the tuned settings. Unchanged, the chosen trial is seed 0's."""
        best = tuned["best"]
        chosen = tuned["fixed"] | best["values"] | {"steps": best["steps"]}
        models = []
        for seed in SEEDS:
            flags = chosen | changes | ({"controlnet": starts[seed]} if starts else {})
            if seed == 0 and flags == chosen:
                models.append(best["model"])
            else:
                models.append(f"{self.train(method, flags, seed)}/controlnet")
        return models

    def share_kept(self, tuned: Json, score: float) -> float:
        """Of the gain of CPO's best trial."""
        start = self.on_tuning("start", "start")["score"]
        return float((score - start) / (tuned["best"]["score"] - start))

    def gentlest(self, tuned: Json) -> Json:
        """The best of CPO's trials that keeps enough of the gain at no worse FID than the start's; else the best."""
        stops = [
            (score, step, trial["values"])
            for trial in tuned["trials"]
            for score, step in zip(trial["scores"], STOPS, strict=True)
            if self.share_kept(tuned, score) >= ENOUGH
        ]
        for _, step, values in sorted(stops, key=lambda stop: -stop[0]):
            name = f"cpo-{spelled(values)}"
            model = self.work / f"train/{name}-seed0/checkpoint-{step}/controlnet"
            if self.on_tuning(f"{name}-{step}", str(model))["fid"] <= self.on_tuning("start", "start")["fid"]:
                return dict(values, steps=step)
        return dict(tuned["best"]["values"], steps=tuned["best"]["steps"])

    def cheapest(self, tuned: Json) -> Json:
        """The first thrift that keeps enough of the gain at no worse FID than the start's; failing that, the gain."""
        base, start, trials = self.gentlest(tuned), self.on_tuning("start", "start"), []
        for thrift in THRIFTS:
            curation = f"{thrift.triplets}-{thrift.sampler_steps}"
            data = self.curate(f"cpo-{curation}", "cpo", thrift.triplets, sampler_steps=thrift.sampler_steps)
            values = base | {"steps": round(base["steps"] * thrift.share_of_steps), "regulariser": "shared"}
            name, flags = f"cheap-{curation}-{spelled(values)}", values | {"data": data}
            trial = self.on_tuning(name, f"{self.train(name, tuned['fixed'] | flags)}/controlnet")
            trial |= thrift._asdict() | {"values": values, "name": name, "flags": flags}
            trial["kept"] = self.share_kept(tuned, trial["score"])
            trials.append(trial)
            if trial["kept"] >= ENOUGH and trial["fid"] <= start["fid"]:
                return {"trials": trials, "chosen": trial}
        return {"trials": trials, "chosen": max(trials, key=lambda trial: min(trial["kept"], ENOUGH))}

    # The study

    def tune_all(self) -> Json:
        fixed: dict[str, Json] = {
            "cpo": {"data": self.curate("cpo", "cpo", GENERATIONS), "margin": 0.1},
            "dpo": {"data": self.curate("dpo", "dpo", GENERATIONS // 20)},
            "reward": {"data": self.case.train},
            "diffusion": {"data": self.case.train},
        }
        tuned = {
            objective: self.tune(objective, flags | {"objective": objective}, dict(first))
            for objective, flags in fixed.items()
            if (first := miniature.RATES.get((self.task, objective)))
        }
        if "reward" in tuned:  # The paper's own setting: curate with ControlNet++, and tune that.
            start = tuned["reward"]["best"]["model"]
            data = self.curate("cpo-on-reward", "cpo", GENERATIONS, controlnet=start)
            flags = fixed["cpo"] | {"objective": "cpo", "data": data, "controlnet": start}
            tuned["cpo_on_reward"] = self.tune("cpo_on_reward", flags, {"lr": 3e-5, "beta": 100})
        return tuned

    def train_all(self, tuned: Json, cheap: Json) -> dict[str, list[str]]:
        models: dict[str, list[str]] = {
            name: self.seeds(name, tuned[name]) for name in ("diffusion", "reward", "dpo", "cpo") if name in tuned
        }
        if "reward" in tuned:
            models["cpo_on_reward"] = self.seeds("cpo_on_reward", tuned["cpo_on_reward"], starts=models["reward"])
        variants: dict[str, Json] = {
            "cpo_paper": {"beta": 5000, "margin": TASKS[self.task].margin},
            "cpo_auto": {"beta": "auto", "margin": "auto"},
            "cpo_low_noise": {"objective": "cpo-low-noise", "plugin": LOW_NOISE},
            "cpo_few": {"limit": GENERATIONS // 20},
        }
        for name, changes in variants.items():
            models[name] = self.seeds(name, tuned["cpo"], **changes)
        models["cpo_cheap"] = self.seeds(cheap["name"], tuned["cpo"], **cheap["flags"])
        return models

    def table(self, name: str, models: dict[str, list[str]], **flags: object) -> Json:
        """On the test split, against the first of `models`."""

        def work() -> Json:
            labels = [label for label, seeds in models.items() for _ in seeds]
            found = self.evaluate("test", [one for seeds in models.values() for one in seeds], labels=labels, **flags)
            rows = [{key: value for key, value in row.items() if key not in UNREPORTED} for row in found["rows"]]
            return {"prompts": found["protocol"]["prompts"], "oracles": found["oracles"], "rows": rows}

        return self.once(f"test/{name}", work)

    def variance(self) -> Json:
        flags: Json = {}
        if self.case.train != "scenes:train":  # The drawn tasks' pairs ship with the miniature.
            for method, pairs in (("cpo", GENERATIONS), ("dpo", GENERATIONS // 20)):
                curations = [self.curate(method, method, pairs), self.curate(f"{method}-again", method, 102, seed=1)]
                flags[f"{method}_data"] = curations
        out = self.work / "variance"
        return self.once("variance", lambda: cpo.measure_variance(**self.flags | flags, sweep_examples=0, out=out))

    def ablations(self, tuned: Json) -> Json:
        """The paper's Fig. 6 and Tables 6 and 7, on seed 0."""
        cpo_trial, start = tuned["cpo"]["best"], {"start": ["start"]}
        checkpoints = {
            f"{method} {step}": [str(Path(tuned[method]["best"]["model"]).parents[1] / f"checkpoint-{step}/controlnet")]
            for method in ("cpo", "dpo")
            for step in STOPS
        }
        usual = tuned["cpo"]["fixed"] | cpo_trial["values"] | {"steps": cpo_trial["steps"]}
        changes: list[Json] = [{"margin": 0.01}, {"margin": None}, {"reg_weight": 0}, {"reg_weight": 1}]
        table_7 = {"cpo": [cpo_trial["model"]]}
        for change in changes:
            table_7[spelled(change)] = [f"{self.train(spelled(change), usual | change)}/controlnet"]
        return {
            "checkpoints": self.table("checkpoints", start | checkpoints),
            "table_7": self.table("table-7", start | table_7),
            "cfg": self.table("cfg", start | {"cpo": table_7["cpo"]}, cfg=[1, 2, 4, 7.5]),
        }

    def patient(self, tuned: Json) -> Json:
        """A second cheap recipe, which is not searched: the --tiny defaults, whose longer run lets FID recover."""
        steps = 10 if self.task == "canny" else 3  # Rough losers cost Canny its quality.
        data = self.curate(f"cpo-512-{steps}", "cpo", 512, sampler_steps=steps)
        values = {**miniature.RATES[self.task, "cpo"], "steps": 200, "regulariser": "shared"}
        models = self.seeds("patient", tuned, None, data=data, **values)
        recipe = {"triplets": 512, "sampler_steps": steps, "values": values}
        return self.table("patient", {"start": ["start"], "cpo_patient": models}) | {"recipe": recipe}

    def everything(self) -> Json:
        variance = self.variance()
        tuned = self.tune_all()
        cheap = self.cheapest(tuned["cpo"])
        models = self.train_all(tuned, cheap["chosen"])
        results = {
            "key": self.case.key,
            "start": self.on_tuning("start", "start"),
            "tuning": tuned,
            "cheap": cheap,
            "variance": variance,
            "test": self.table("all", {"start": ["start"]} | models),
            "against_cpo": self.table("cpo", {"cpo": models["cpo"]} | models, fid_model="none"),
        }
        if self.case.train == "scenes:train":
            results["patient"] = self.patient(tuned["cpo"])
        if "reward" in models:
            pair = {name: models[name] for name in ("reward", "cpo_on_reward")}
            results["against_reward"] = self.table("reward", pair, fid_model="none")
        return results | self.ablations(tuned) if self.task == "pose" else results


UNREPORTED = ("controlnet", "seeds", "clip", "clip_sd")
PATHS = ("model", "fixed", "flags", "name")


def for_storing(value: object) -> object:
    """Without the work folder's paths, and with four significant digits."""
    if isinstance(value, dict):
        return {key: for_storing(one) for key, one in value.items() if key not in PATHS}
    if isinstance(value, list):
        return [for_storing(one) for one in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def main(
    case: Literal["all", "pose", "ade20k", "canny", "flowers"] = "all",
    flowers: Path = Path("flowers"),
    work: Path = Path("runs/study"),
) -> None:
    """Write cpo/miniature/results/CASE.json. --flowers is the folder that benchmarks/flowers.py fills."""
    for name in study_results.CASES if case == "all" else [case]:
        results = Study(case_named(name, flowers), work / name).everything()
        write(study_results.FOLDER / f"{name}.json", json.dumps(for_storing(results)) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
