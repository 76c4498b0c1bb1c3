"""Training and sampling speed beside the published recipe, in one run.

    python benchmarks/speed.py --out runs/speed           # random weights of SD1.5's shapes, on a GPU
    python benchmarks/speed.py --tiny --out runs/speed    # the miniature, on the CPU

Ours is timed through train.py's, curate.py's and evaluate.py's own main functions.
"""

import gc
import io
import json
import platform
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import published
import torch
import tyro
from PIL import Image
from random_stack import save_sd15

import curate
import evaluate
import train
from cpo import hub, runs
from cpo.backbones import BACKBONES
from cpo.data.examples import Data
from cpo.miniature import scenes
from cpo.report import markdown_table
from cpo.settings import common

TRIPLETS = 8  # A step.
WARM_UP = 3  # Steps left out of the median.


def write_data(path: Path, count: int, size: int) -> None:
    """Grainy JPEGs of a photograph's shape and PNG conditions, in the published triplets' columns."""
    import datasets

    task = Data(common("pose", data="scenes:test", resolution=size), torch.device("cpu"), "test")
    rows, rng = [], np.random.default_rng(0)
    for index in range(count):
        row, jpeg = scenes.scene("test", index), io.BytesIO()
        pixels = np.asarray(row["image"].resize((size * 5 // 4, size * 15 // 16)))
        Image.fromarray((pixels + rng.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8)).save(
            jpeg, "JPEG", quality=90
        )
        winner, loser = (Image.fromarray(task.parse(i).conditions[0]) for i in (index, index + 1))
        rows.append({"image": {"bytes": jpeg.getvalue()}, "prompt": row["prompt"], "winner": winner, "loser": loser})
    triplets = datasets.Dataset.from_dict({key: [row[key] for row in rows] for key in rows[0]})
    triplets = triplets.cast_column("image", datasets.Image())
    triplets.to_parquet(path / "triplets.parquet")
    triplets.select_columns(["image", "prompt"]).to_parquet(path / "source.parquet")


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


def run(stage: Any, flags: str) -> float:
    reset_memory()
    return seconds(lambda: stage.main(stage.read_flags(shlex.split(flags))))


def our_training(flags: str, out: Path, batch_size: int, steps: int) -> tuple[float, float]:
    """Seconds a step, and the extra seconds of the first steps (compiling). A huge margin keeps every hinge active."""
    run(train, f"{flags} --batch-size {batch_size} --steps {steps} --margin 100 --val-data none --out '{out}'")
    times = [batch_size / json.loads(line)["samples_per_s"] for line in (out / "log.jsonl").read_text().splitlines()]
    median = statistics.median(times[WARM_UP:])
    return median, sum(times[:WARM_UP]) - WARM_UP * median


def main(
    out: Path, tiny: bool = False, steps: int = 0, images: int = 0, device: str = "auto", resolution: int = 0
) -> None:
    """Time ours and the published recipe. 0 takes a default that suits the model's size."""
    s = common("canny", tiny, device=device)
    on = torch.device("cuda" if device == "cuda" or (device == "auto" and not tiny) else "cpu")
    if on.type == "cuda" and not torch.cuda.is_available():
        sys.exit("Error: no GPU was found. Use --tiny, or --device cpu with a small --resolution.")
    steps, images, s.resolution = (
        steps or (60 if tiny else 20),
        images or (512 if tiny else 256),
        resolution or s.resolution,
    )
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        work, controlnet = Path(scratch), "miniature:controlnet-canny"
        if not tiny:
            s.base_model, controlnet = save_sd15(work / "sd15")
        write_data(work, images, s.resolution)
        s.compile = "on" if on.type == "cuda" else "off"
        flags = f"--task canny{' --tiny' * tiny} --base-model '{s.base_model}' --controlnet '{controlnet}'"
        flags += f" --resolution {s.resolution} --device {on.type} --compile {s.compile}"
        folders, triplets = (hub.locate(s.base_model), hub.locate(controlnet)), work / "triplets.parquet"
        results: dict[str, Any] = {
            "hardware": torch.cuda.get_device_name() if on.type == "cuda" else platform.machine()
        }
        results |= {
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
            "tiny": tiny,
            "resolution": s.resolution,
        }

        their_step = published.trainer(*folders, triplets, s.resolution, TRIPLETS, on, work / "published")
        theirs = statistics.median([seconds(their_step) for _ in range(steps)][WARM_UP:])
        del their_step
        ours, compiling = our_training(f"{flags} --data '{triplets}'", work / "train", TRIPLETS, steps)
        results |= {"train": TRIPLETS / ours, "train_baseline": TRIPLETS / theirs, "train_ratio": theirs / ours}
        results["train_compile_seconds"] = compiling
        if on.type == "cuda":
            our_training(f"{flags} --data '{triplets}' --micro-batch-size 2", work / "memory", 16, WARM_UP + 1)
            results["peak_gib_at_micro_batch_2"] = torch.cuda.max_memory_allocated() / 2**30

        reset_memory()
        s.data, size = str(work / "source.parquet"), evaluate.read_flags(shlex.split(flags)).batch_size
        cfg = evaluate.read_flags(shlex.split(flags)).cfg[0]
        _, examples = next(Data(s, on, "train").batches([range(min(size, images))]))
        their_batch = published.sampler(*folders, examples[:4], s.sampler_steps, cfg, on)
        theirs = statistics.median([seconds(their_batch) for _ in range(1 + max(2, steps // 3))][1:]) / len(
            examples[:4]
        )
        backbone = BACKBONES["sd15"](s, on)
        net = backbone.load_controlnet(controlnet)
        backbone.compile_for_sampling([net], images, len(examples))
        first, *rest = [
            seconds(lambda: backbone.generate(net, examples, 0, cfg)) for _ in range(1 + max(2, steps // 10))
        ]
        ours = statistics.median(rest) / len(examples)
        results |= {"sample": 1 / ours, "sample_baseline": 1 / theirs, "sample_ratio": theirs / ours}
        results["sample_compile_seconds"] = first - statistics.median(rest)

        # Whole commands, from opening the data to the last report, but with Python's imports done.
        quality = "" if tiny else "--clip-model none --fid-model none"  # Those would have to be downloaded.
        for stage, more in ((curate, ""), (evaluate, f"--samples 1 {quality}")):
            elapsed = run(stage, f"{flags} --data '{s.data}' {more} --out '{work / stage.__name__}'")
            results[f"{stage.__name__}_share"] = images * ours / elapsed

    runs.write_json(out / "speed.json", results)
    rows = [
        [title, *(f"{results[key + suffix]:.3g}" for suffix in ("_baseline", "", "_ratio", "_compile_seconds"))]
        for key, title in (("train", "training, triplets/s"), ("sample", "sampling, images/s"))
    ]
    print("\n" + markdown_table(["", "published", "ours", "ratio", "warm-up, s"], rows))
    print(
        f"\nOf our sampling rate: curate.py {results['curate_share']:.0%}, evaluate.py {results['evaluate_share']:.0%}"
    )
    if "peak_gib_at_micro_batch_2" in results:
        print(f"Peak memory at batch 16 with --micro-batch-size 2: {results['peak_gib_at_micro_batch_2']:.1f} GiB")


if __name__ == "__main__":
    tyro.cli(main)
