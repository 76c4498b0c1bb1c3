"""Training and sampling speed beside the published recipe, in one run.

    python benchmarks/speed.py --out runs/speed           # random weights of SD1.5's shapes, on a GPU
    python benchmarks/speed.py --tiny --out runs/speed    # the miniature, on the CPU

Ours is timed through cpo.train, cpo.load, cpo.curate and cpo.evaluate.
"""

import gc
import io
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import datasets
import numpy as np
import published
import torch
import tyro
from PIL import Image
from random_stack import save_sd15
from torch.utils.tensorboard import SummaryWriter

import cpo
from cpo import miniature
from cpo.report import markdown_table
from cpo.runtime import hub
from cpo.runtime.hub import Network
from cpo.runtime.writing import write_json
from cpo.settings import Json

TRIPLETS = 8  # A step.
WARM_UP = 3  # Steps left out of the median.
TITLES = {
    "train": "training, triplets/s",
    "train_shared": "training with --regulariser shared",
    "sample": "sampling, images/s",
}


class Timed(NamedTuple):
    rate: float  # Examples a second.
    warm_up: float  # The extra seconds of the first rounds, mostly for compiling.


def timed(examples: int, times: list[float], left_out: int) -> Timed:
    median = statistics.median(times[left_out:])
    return Timed(examples / median, sum(times[:left_out]) - left_out * median)


def seconds(work: Callable[[], object]) -> float:
    """Every piece of work that we time ends by reading a result from the device."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def reset_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def write_data(folder: Path, count: int, size: int) -> None:
    """Grainy JPEGs of a photograph's shape and PNG conditions, in the published triplets' columns."""
    scenes = cpo.load(task="pose", tiny=True, device="cpu", resolution=size, data=f"scenes-{count}:test").data
    examples, rows, rng = scenes.examples(range(count)), [], np.random.default_rng(0)
    for example, other in zip(examples, examples[1:] + examples[:1], strict=True):
        pixels, jpeg = np.asarray(example.original.resize((size * 5 // 4, size * 15 // 16))), io.BytesIO()
        grainy = (pixels + rng.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(grainy).save(jpeg, "JPEG", quality=90)
        pair = {"winner": Image.fromarray(example.c), "loser": Image.fromarray(other.c)}
        rows.append({"image": {"bytes": jpeg.getvalue()}, "prompt": example.prompt} | pair)
    triplets = datasets.Dataset.from_dict({key: [row[key] for row in rows] for key in rows[0]})
    triplets = triplets.cast_column("image", datasets.Image())
    triplets.to_parquet(folder / "triplets.parquet")
    triplets.select_columns(["image", "prompt"]).to_parquet(folder / "source.parquet")


def stock_models(flags: Json) -> tuple[Network, Network]:
    return published.load(
        hub.locate(flags["base_model"]), hub.locate(flags["controlnet"]), torch.device(flags["device"])
    )


def their_training(flags: Json, work: Path, steps: int) -> Timed:
    step = published.trainer(*stock_models(flags))
    batches = published.loader(work / "triplets.parquet", flags["resolution"], TRIPLETS, torch.device(flags["device"]))
    with SummaryWriter(str(work / "published")) as board:

        def logged_step(number: int) -> None:
            for name, value in step(next(batches)).items():
                board.add_scalar(name, value, number)

        return timed(TRIPLETS, [seconds(partial(logged_step, number)) for number in range(steps)], WARM_UP)


def our_training(flags: Json, work: Path, steps: int, batch_size: int = TRIPLETS, **more: object) -> Timed:
    """A huge margin keeps every hinge active."""
    reset_memory()
    with tempfile.TemporaryDirectory(dir=work) as out:
        schedule = {"steps": steps, "batch_size": batch_size, "margin": 100.0, "val_data": "none", "hold_out": 0.0}
        log = cpo.train(**flags, **schedule, **more, recipe="paper", data=work / "triplets.parquet", out=out).log
    return timed(batch_size, [batch_size / row["samples_per_s"] for row in log], WARM_UP)


def sampling(flags: Json, work: Path, rounds: int) -> tuple[Timed, Timed]:
    """Theirs and ours."""
    reset_memory()
    loaded = cpo.load(**flags, data=f"{work}/source.parquet:train")
    s, examples = loaded.s, loaded.examples(loaded.s.batch_size)
    few = examples[: published.SAMPLING_BATCH]
    their_batch = published.sampler(stock_models(flags)[0], few, s.sampler_steps, s.cfg[0])
    theirs = timed(len(few), [seconds(their_batch) for _ in range(1 + 3 * rounds)], 1)
    del their_batch
    reset_memory()
    loaded.backbone.compile_for_sampling([loaded.model.net], len(examples), len(examples))
    return theirs, timed(len(examples), [seconds(partial(loaded.generate, examples)) for _ in range(1 + rounds)], 1)


def measure(flags: Json, work: Path, steps: int, images: int) -> Json:
    their_step = their_training(flags, work, steps)
    pairs = {
        "train": (their_step, our_training(flags, work, steps)),
        "train_shared": (their_step, our_training(flags, work, steps, regulariser="shared")),
        "sample": sampling(flags, work, max(2, steps // 10)),
    }
    results: Json = {}
    for key, (theirs, ours) in pairs.items():
        results |= {key: ours.rate, f"{key}_baseline": theirs.rate, f"{key}_ratio": ours.rate / theirs.rate}
        results[f"{key}_compile_seconds"] = ours.warm_up
    if flags["device"] == "cuda":
        our_training(flags, work, WARM_UP + 1, batch_size=16, micro_batch_size=2)
        results["peak_gib_at_micro_batch_2"] = torch.cuda.max_memory_allocated() / 2**30

    # Whole commands, from opening the data to the last report, but with Python's imports done.
    offline = {} if flags["tiny"] else {"clip_model": "none", "fid_model": "none"}
    stages: dict[str, Callable[..., object]] = {
        "curate": partial(cpo.curate, hold_out=0.0),
        "evaluate": partial(cpo.evaluate, samples=1, **offline),
    }
    for name, stage in stages.items():
        reset_memory()
        elapsed = seconds(partial(stage, **flags, data=f"{work}/source.parquet:train", out=work / name))
        results[f"{name}_share"] = images / elapsed / results["sample"]
    return results


def show(results: Json) -> None:
    rows = [
        [title, *(f"{results[key + suffix]:.3g}" for suffix in ("_baseline", "", "_ratio", "_compile_seconds"))]
        for key, title in TITLES.items()
    ]
    print("\n" + markdown_table(["", "published", "ours", "ratio", "warm-up, s"], rows) + "\n")
    print(f"Of our sampling rate: curate.py {results['curate_share']:.0%}, evaluate.py {results['evaluate_share']:.0%}")
    if "peak_gib_at_micro_batch_2" in results:
        print(f"Peak memory at batch 16 with --micro-batch-size 2: {results['peak_gib_at_micro_batch_2']:.1f} GiB")


def main(
    out: Path, tiny: bool = False, steps: int = 0, images: int = 0, device: str = "auto", resolution: int = 0
) -> None:
    """Time ours and the published recipe. 0 takes a default that suits the model's size."""
    on_gpu = device == "cuda" or (device == "auto" and not tiny)
    if on_gpu and not torch.cuda.is_available():
        sys.exit("Error: no GPU was found. Use --tiny, or --device cpu with a small --resolution.")
    steps = steps or (60 if tiny else 20)
    images = images or (512 if tiny else 256)
    if steps <= WARM_UP:
        sys.exit(f"Error: the first {WARM_UP} steps are not timed. Give more --steps.")
    flags: Json = {"task": "canny", "tiny": tiny, "resolution": resolution or (64 if tiny else 512)}
    flags |= {"device": "cuda", "compile": "on"} if on_gpu else {"device": "cpu", "compile": "off"}

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        work = Path(scratch)
        base, controlnet = (miniature.SCENES, "miniature:controlnet-canny") if tiny else save_sd15(work / "sd15")
        write_data(work, images, flags["resolution"])
        results = measure(flags | {"base_model": base, "controlnet": controlnet}, work, steps, images)
    results["hardware"] = torch.cuda.get_device_name() if on_gpu else platform.machine()
    results |= {"threads": torch.get_num_threads(), "torch": torch.__version__}
    write_json(out / "speed.json", results | {"tiny": tiny, "resolution": flags["resolution"]})
    show(results)


if __name__ == "__main__":
    tyro.cli(main)
