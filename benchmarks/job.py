"""The time of the whole job, curation plus training, on the miniatures: the published recipe beside ours.

    OMP_NUM_THREADS=1 python benchmarks/job.py --flowers flowers

The settings are those that benchmarks/study.py chose. Ours are whole stages. The published recipe's time is
its median batch and step, multiplied up; it is charged nothing for loading, detecting or saving.
"""

import contextlib
import io
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import published
import torch
import tyro
from defaults import photographs
from study import GENERATIONS, Case, case_named

import cpo
from cpo import presets, study_results
from cpo.report import markdown_table
from cpo.runtime import hub
from cpo.settings import Json

BATCH, SAMPLING_BATCH = 16, 4  # The published recipe samples four at a time.


def seconds(work: Callable[[], object]) -> float:
    """Of processor time."""
    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        work()
    return time.process_time() - started


def ours(case: Case, curation: Json, training: Json, triplets: Path) -> float:
    flags = case.flags | case.training_flags | {"tiny": True}
    curating = seconds(lambda: cpo.curate(**flags | curation, data=case.train, out=triplets))
    return curating + seconds(lambda: cpo.train(**flags | training, data=triplets, val_data="none", out=cpo.scratch()))


def with_defaults(case: Case, objective: str, folder: Path) -> float:
    """On a user's folder, with all that the defaults do: measuring the model, validating, and choosing the result."""
    flags = case.flags | {"tiny": True, "objective": objective}

    def job() -> None:
        data = cpo.curate(**flags, data=folder, out=cpo.scratch()).folder if objective == "cpo" else folder
        cpo.train(**flags, data=data, out=cpo.scratch())

    return seconds(job)


def theirs(case: Case, triplets: Path, steps: int) -> float:
    model, cpu = cpo.load(**case.flags | case.test, tiny=True), torch.device("cpu")
    s = model.s
    stock, policy = published.load(hub.locate(s.base_model), hub.locate(presets.controlnet(s, "start")), cpu)
    sample = published.sampler(stock, model.examples(SAMPLING_BATCH), s.sampler_steps, s.cfg[0])
    sampling = statistics.median(seconds(sample) for _ in range(15))
    step, batches = published.trainer(stock, policy), published.loader(triplets, s.resolution, BATCH, cpu)
    training = statistics.median(seconds(lambda: step(next(batches))) for _ in range(9))
    return GENERATIONS / SAMPLING_BATCH * sampling + steps * training


def main(flowers: Path = Path("flowers"), cases: tuple[str, ...] = tuple(study_results.CASES)) -> None:
    """Print the table of docs/performance.md."""
    ours(case_named("canny", flowers), {"limit": 2}, {"steps": 1}, cpo.scratch())  # Python's imports.
    rows = []
    for name in cases:
        case, results = case_named(name, flowers), study_results.load(name)
        recipes = {"quick": results["cheap"]["chosen"]}
        if "patient" in results:
            recipes["patient"] = results["patient"]["recipe"]
        for title, recipe in recipes.items():
            curation = {"limit": recipe["triplets"], "sampler_steps": recipe["sampler_steps"]}
            triplets = cpo.scratch()
            thrifty = ours(case, curation, recipe["values"] | {"recipe": "paper", "margin": 0.1}, triplets)
            stock = theirs(case, triplets / "train-000000.parquet", results["tuning"]["cpo"]["best"]["steps"])
            rows.append([f"{name}, {title}", f"{stock:.0f}", f"{thrifty:.0f}", f"{thrifty / stock:.2f}"])
        if name == "flowers":
            folder = photographs(flowers, cpo.scratch() / "photos")
            for objective in ("cpo", "guided"):
                taken = statistics.median(with_defaults(case, objective, folder) for _ in range(3))
                rows.append([f"300 flowers, {objective}", f"{stock:.0f}", f"{taken:.0f}", f"{taken / stock:.2f}"])
    print(markdown_table(["", "published recipe, s", "ours, s", "share"], rows))


if __name__ == "__main__":
    tyro.cli(main)
