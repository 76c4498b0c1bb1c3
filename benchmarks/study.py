"""The study behind docs/results.md and notebook 4, run through the real stages on the miniature.

    python benchmarks/study.py               # run it again to resume
    python benchmarks/study.py --task pose

Every method gets six trials on the tuning split. Only the chosen trial is scored on the test split.
"""

import itertools
import json
import shlex
import sys
from pathlib import Path
from typing import Any, Literal

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tyro

import curate
import evaluate
import loss
import train
from cpo import runs, variance
from cpo.miniature import DETECTORS
from cpo.report import markdown_table, number, reduction_of

RESULTS = Path(__file__).resolve().parents[1] / "notebooks/results"
GENERATIONS = 2048  # What curation may spend: 2,048 triplets, or 102 best-of-20 pairs.
STEPS, CHECKPOINTS = 200, 5
FID_ALLOWANCE = 2.0  # A trial may be chosen only if its FID is at most this many times the start's.
KEYS = {"pose": "mean_oks", "ade20k": "score", "canny": "score"}  # Pose AP is too near 100 to choose by.
NAMES = {"start": "start", "diffusion": "diffusion only", "reward": "ControlNet++", "dpo": "DPO", "cpo": "CPO"}


def grid(**values: list[float]) -> list[dict[str, float]]:
    return [dict(zip(values, choice, strict=True)) for choice in itertools.product(*values.values())]


TRIALS = {
    "cpo": grid(lr=[1e-4, 3e-4], beta=[100, 500, 2500], margin=[0.1], reg_weight=[0.05]),
    "dpo": grid(lr=[3e-5, 1e-4], beta=[100, 500, 2500]),  # At 3e-4 it ruins the images.
    "reward": grid(lr=[1e-4, 3e-4], reward_weight=[0.5, 5, 50]),
    "diffusion": grid(lr=[3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3]),
}


class Study:
    def __init__(self, task: str, work: Path) -> None:
        self.task, self.work = task, work / task
        self.key = KEYS[task]
        self.methods = [name for name in TRIALS if (name, task) != ("reward", "pose")]

    def run(self, stage: Any, name: str, product: str, flags: str) -> Path:
        out = self.work / name
        if not (out / product).exists():
            stage.main(stage.read_flags([*shlex.split(f"--task {self.task} --tiny {flags}"), "--out", str(out)]))
        return out

    def pairs(self, objective: str, seed: int, generations: int = GENERATIONS, flags: str = "", name: str = "") -> Path:
        count = generations // 20 if objective == "dpo" else generations
        flags = f"--objective {objective} --seed {seed} --data scenes-{count}:train {flags}"
        return self.run(curate, f"curate-{objective}{name}-{count}-{seed}", "summary.json", flags)

    def tune(
        self, objective: str, values: dict[str, Any], seed: int, data: Path | None = None, start: str = "start"
    ) -> str:
        """Train, and return the ControlNet's folder."""
        data = data or (self.pairs(objective, seed) if objective in ("cpo", "dpo") else None)
        name = "-".join([data.name if data else objective, *(f"{k}={v}" for k, v in values.items()), f"seed={seed}"])
        flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in values.items())
        flags += f" --objective {objective} --seed {seed} --steps {STEPS} --val-data none --controlnet '{start}'"
        flags += f" --save-every {STEPS // CHECKPOINTS} --keep {CHECKPOINTS}" + f" --data '{data}'" * bool(data)
        return str(self.run(train, f"train/{name}", "controlnet/config.json", flags) / "controlnet")

    def score(self, name: str, models: dict[str, str], flags: str = "") -> dict[str, Any]:
        """evaluate.py's results, with our names in place of the folders."""
        flags = f"--controlnet {shlex.join(models.values())} {flags}"
        results = json.loads((self.run(evaluate, name, "results.json", flags) / "results.json").read_text())
        names = {folder: label for label, folder in models.items()}
        rows = [row | {"controlnet": names[row["controlnet"]]} for row in results["rows"]]
        return {"metric": results["protocol"]["metric"], "oracles": results["oracles"], "rows": rows}

    def choose(self, objective: str) -> dict[str, Any]:
        models = {str(i): self.tune(objective, values, 0) for i, values in enumerate(TRIALS[objective])}
        start, *rows = self.score(f"tuning-{objective}", {"start": "start"} | models, "--data scenes-256:tuning")[
            "rows"
        ]
        trials = [
            {"values": v, "score": r[self.key], "fid": r["fid"]} for v, r in zip(TRIALS[objective], rows, strict=True)
        ]
        allowed = [trial for trial in trials if trial["fid"] <= FID_ALLOWANCE * start["fid"]]
        best = (
            max(allowed, key=lambda trial: trial["score"]) if allowed else min(trials, key=lambda trial: trial["fid"])
        )
        print(f"{self.task} {objective}: start {start[self.key]:.2f}, FID {start['fid']:.3f}; chose {best}")
        return {"start": {"score": start[self.key], "fid": start["fid"]}, "trials": trials, "chosen": best["values"]}

    def everything(self) -> dict[str, Any]:
        tuning = {objective: self.choose(objective) for objective in self.methods}
        chosen = {objective: result["chosen"] for objective, result in tuning.items()}
        seeds = []
        for seed in range(3 if self.task == "pose" else 1):
            models = {objective: self.tune(objective, values, seed) for objective, values in chosen.items()}
            seeds.append(self.score(f"test-{seed}", {"start": "start"} | models, f"--seed {seed}"))
        results = {"tuning": tuning, "seeds": seeds, "variance": self.variance()}
        return results | (self.ablations(chosen) if self.task == "pose" else {})

    def variance(self) -> Any:
        out = self.work / "variance"
        if not (out / "variance.json").exists():
            loss.experiment(variance.read_flags(["--task", self.task, "--out", str(out)]))
        return json.loads((out / "variance.json").read_text())

    def ablations(self, chosen: dict[str, Any]) -> dict[str, Any]:
        cpo, start = chosen["cpo"], {"start": "start"}
        final = {objective: self.tune(objective, chosen[objective], 0) for objective in ("cpo", "dpo")}
        checkpoints = {
            f"{objective} {step}": str(Path(folder).with_name(f"checkpoint-{step}") / "controlnet")
            for objective, folder in final.items()
            for step in range(STEPS // CHECKPOINTS, STEPS + 1, STEPS // CHECKPOINTS)
        }
        changes: list[dict[str, Any]] = [{"margin": m} for m in (0.001, 0.01, cpo["margin"], None)]
        changes += [{"reg_weight": weight} for weight in (0, 0.15, 1)]
        table_7 = {"{} {}".format(*next(iter(change.items()))): self.tune("cpo", cpo | change, 0) for change in changes}

        more = {"cpo": (latest := final["cpo"])}
        for rounds in (2, 3):  # Curate again with the tuned model, which also becomes the reference.
            data = self.pairs("cpo", 10 + rounds, flags=f"--controlnet '{latest}'", name="-round")
            more[f"cpo, {rounds} rounds"] = latest = self.tune("cpo", cpo, 0, data, latest)
        more["dpo, 5 times the generations"] = self.tune("dpo", chosen["dpo"], 0, self.pairs("dpo", 0, 5 * GENERATIONS))
        return {
            "checkpoints": self.score("checkpoints", start | checkpoints),
            "table_7": self.score("table-7", start | table_7),
            "cfg": self.score("cfg", start | {"cpo": final["cpo"]}, "--cfg 1 1.5 3 4 7.5"),
            "more": self.score("more", start | more),
        }


def cells(row: dict[str, Any], key: str) -> list[str]:
    return [f"{row[key]:.2f}", number(row, reduction_of(key))]


def main_table(results: dict[str, Any]) -> str:
    """Pose AP, which is near its ceiling, is in `pose_table`."""
    rows = [
        [f"{task}, seed {seed}", NAMES[row["controlnet"]], *cells(row, KEYS[task]), f"{row['fid']:.2f}"]
        for task, result in results.items()
        for seed, table in enumerate(result["seeds"])
        for row in table["rows"]
    ]
    return markdown_table(["task", "method", "mean OKS, mIoU or F1", "error reduction, %", "miniature FID"], rows)


def pose_table(table: dict[str, Any]) -> str:
    rows = [
        [
            NAMES.get(row["controlnet"], row["controlnet"]),
            *cells(row, "score"),
            *cells(row, "mean_oks"),
            f"{row['fid']:.2f}",
        ]
        for row in table["rows"]
    ]
    return markdown_table(
        ["", "COCO AP", "error reduction, %", "mean OKS", "error reduction, %", "miniature FID"], rows
    )


def main(task: Literal["all", "pose", "ade20k", "canny"] = "all", work: Path = Path("runs/study")) -> None:
    """Write notebooks/results/TASK.json and print its main table."""
    for name in DETECTORS if task == "all" else [task]:
        results = json.loads(json.dumps(Study(name, work).everything()), parse_float=lambda x: float(f"{float(x):.5g}"))
        runs.write(RESULTS / f"{name}.json", json.dumps(results) + "\n")
        print(main_table({name: results}))


if __name__ == "__main__":
    tyro.cli(main)
