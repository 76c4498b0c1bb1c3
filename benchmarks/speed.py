"""Training and sampling speed beside the published recipe, in rounds that take turns.

    python benchmarks/speed.py --out runs/speed --only train --triplets 2    # SD1.5's shapes, on a GPU
    python benchmarks/speed.py --out runs/speed --tiny                       # the miniature, on the CPU

Each part adds its figures to speed.json as soon as it has them, so the parts may be run one at a time.
Ours is timed through cpo.train, cpo.load, cpo.curate and cpo.evaluate.
"""

import gc
import io
import json
import platform
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import datasets
import numpy as np
import published
import tables
import torch
import tyro
from PIL import Image
from random_stack import save_sd15
from torch.utils.tensorboard import SummaryWriter

import cpo
from cpo import miniature
from cpo.data.examples import Example
from cpo.interactive import Loaded
from cpo.runtime import hub
from cpo.runtime.hub import Network
from cpo.runtime.writing import write_json
from cpo.settings import Json
from cpo.training.monitor import Monitor

WARM_UP = 2  # Steps at the start of a run that are not timed.
READ_AHEAD = 10  # Steps that follow the timed ones of an epoch, so that all of those read its data.


@dataclass(frozen=True)
class Settings:
    """Time ours and the published recipe. 0 takes a default that suits the model's size."""

    out: Path
    only: Literal["train", "sample", "commands"] | None = None
    triplets: tuple[int, ...] = (8, 2)
    """A step, on this one process. The paper's pose run on eight GPUs has 2."""
    regulariser: tuple[Literal["fresh", "shared"], ...] = ()
    """By default both on the CPU, and fresh on a GPU, where each takes minutes to compile."""
    tiny: bool = False
    """Use the miniature, in place of random weights of SD1.5's shapes."""
    narrow: bool = False
    """Use SD1.5's layers with few channels. At --resolution 64 its time is the host's."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    resolution: int = 0
    rounds: int = 0
    steps: int = 0
    """Timed in each round, for theirs and for each epoch of ours."""
    images: int = 0
    """For each whole command."""
    sampler_steps: int = 0
    clock: Literal["wall", "processor"] = "wall"
    """With OMP_NUM_THREADS=1, other work on the machine hardly moves the processor's time."""


def reset_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def write_data(folder: Path, count: int, size: int) -> None:
    """Grainy JPEGs and PNG conditions, in the published triplets' columns. Both sides have to resize them."""
    scenes = cpo.load(task="pose", tiny=True, device="cpu", resolution=size, data=f"scenes-{count}:test").data
    examples, rows, rng = scenes.examples(range(count)), [], np.random.default_rng(0)
    for example, other in zip(examples, examples[1:] + examples[:1], strict=True):
        # Square, or the conditions' alignment would be checked, which these made-up triplets need not pass.
        pixels, jpeg = np.asarray(example.original.resize((size * 11 // 10,) * 2)), io.BytesIO()
        grainy = (pixels + rng.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(grainy).save(jpeg, "JPEG", quality=90)
        pair = {"winner": Image.fromarray(example.c), "loser": Image.fromarray(other.c)}
        rows.append({"image": {"bytes": jpeg.getvalue()}, "prompt": example.prompt} | pair)
    triplets = datasets.Dataset.from_dict({key: [row[key] for row in rows] for key in rows[0]})
    triplets = triplets.cast_column("image", datasets.Image())
    triplets.to_parquet(folder / "triplets.parquet")
    triplets.select_columns(["image", "prompt"]).to_parquet(folder / "source.parquet")


def summary(name: str, theirs: list[float], ours: list[float]) -> Json:
    """Medians over the rounds. Each ratio is taken within its round."""
    ratios = [our_rate / their_rate for their_rate, our_rate in zip(theirs, ours, strict=True)]
    medians = {name: ours, f"{name}_baseline": theirs, f"{name}_ratio": ratios}
    return {key: statistics.median(values) for key, values in medians.items()} | {f"{name}_ratios": ratios}


class Benchmark:
    """The models and data in the folder `work`, and the parts that are timed on them."""

    def __init__(self, s: Settings, work: Path, on_gpu: bool) -> None:
        self.work, self.clock = work, time.perf_counter if s.clock == "wall" else time.process_time
        self.rounds = s.rounds or (3 if on_gpu else 5)
        self.regularisers = s.regulariser or (["fresh"] if on_gpu else ["fresh", "shared"])
        self.steps = s.steps or 12
        self.images = s.images or 256
        size = s.resolution or (64 if s.tiny else 512)
        self.flags: Json = {"task": "canny", "tiny": s.tiny, "resolution": size}
        self.flags |= {"device": "cuda", "compile": "on"} if on_gpu else {"device": "cpu", "compile": "off"}
        self.sampler = {"sampler_steps": s.sampler_steps} if s.sampler_steps else {}
        base, net = (miniature.SCENES, "miniature:controlnet-canny") if s.tiny else save_sd15(work / "sd15", s.narrow)
        self.flags |= {"base_model": base, "controlnet": net}
        write_data(work, max(self.images, (WARM_UP + self.steps + READ_AHEAD) * max(s.triplets)), size)
        self.source = {"data": f"{work}/source.parquet:train", "limit": self.images}

    def seconds(self, work: Callable[[], object]) -> float:
        """Every piece of work that we time ends by reading a result from the device."""
        started = self.clock()
        work()
        return self.clock() - started

    def stock_models(self) -> tuple[Network, Network]:
        base, controlnet = (hub.locate(self.flags[name]) for name in ("base_model", "controlnet"))
        return published.load(base, controlnet, torch.device(self.flags["device"]))

    def their_training(self, triplets: int) -> float:
        """Triplets a second."""
        reset_memory()
        step, device = published.trainer(*self.stock_models()), torch.device(self.flags["device"])
        batches = published.loader(self.work / "triplets.parquet", self.flags["resolution"], triplets, device)
        with SummaryWriter(str(self.work / "published")) as board:

            def logged_steps(count: int) -> None:
                for number in range(count):
                    for name, value in step(next(batches)).items():
                        board.add_scalar(name, value, number)

            logged_steps(WARM_UP + 1)
            return triplets * self.steps / self.seconds(partial(logged_steps, self.steps))

    def our_training(self, triplets: int, regulariser: str) -> Json:
        """Triplets a second in the first epoch and the second. A huge margin keeps every hinge active."""
        reset_memory()
        epoch, after_step = WARM_UP + self.steps + READ_AHEAD, Monitor.after_step
        last, ends, peaks = epoch + self.steps, [self.clock()], [0.0]

        class Enough(Exception):
            """Ends the run before it would save, and while it still reads ahead."""

        def timed(monitor: Monitor, step: int, values: dict[str, float]) -> None:
            after_step(monitor, step, values)
            ends.append(self.clock())
            if torch.cuda.is_initialized():
                peaks.append(torch.cuda.max_memory_allocated() / 2**30)
                torch.cuda.reset_peak_memory_stats()
            if step == last:
                raise Enough

        data = {"data": self.work / "triplets.parquet", "limit": epoch * triplets, "val_data": "none", "hold_out": 0.0}
        recipe = {"recipe": "paper", "regulariser": regulariser, "margin": 100.0, "batch_size": triplets}
        with mock.patch.object(Monitor, "after_step", timed), suppress(Enough):
            cpo.train(
                **self.flags,
                **data,
                **recipe,
                steps=last + READ_AHEAD,
                save_every=last + 1,
                out=tempfile.mkdtemp(dir=self.work),
            )
        return {
            "first_epoch": triplets * self.steps / (ends[WARM_UP + self.steps] - ends[WARM_UP]),
            "later": triplets * self.steps / (ends[last] - ends[epoch]),
            "start_seconds": ends[WARM_UP] - ends[0],
            "peak_gib": max(peaks[1 + WARM_UP :], default=0.0),  # Of the steps, without the trials before them.
        }

    def train(self, triplets: int) -> Iterator[Json]:
        """The figures so far, after each round. They bear the number of triplets, unless it is 8."""
        suffix = "" if triplets == 8 else f"_at_{triplets}"
        theirs, rates, results = [], defaultdict(list), dict[str, object]()
        for _ in range(self.rounds):
            theirs.append(self.their_training(triplets))
            for regulariser in self.regularisers:
                name = "train" if regulariser == "fresh" else "train_shared"
                timed = self.our_training(triplets, regulariser)
                rates[name].append(timed["later"])
                results.setdefault(f"{name}{suffix}_compile_seconds", timed["start_seconds"])  # With loading.
                if regulariser == "fresh":
                    rates["train_first_epoch"].append(timed["first_epoch"])
                    if timed["peak_gib"]:
                        results[f"peak_gib_at_micro_batch_{triplets}"] = timed["peak_gib"]
            for key, ours in rates.items():
                results |= summary(key + suffix, theirs, ours)
            yield results

    def our_sampler(self) -> tuple[Loaded, list[Example], float]:
        """The model, a batch for it, and the seconds that the first such batch took."""
        reset_memory()
        loaded = cpo.load(**self.flags, **self.sampler, **self.source)
        examples = loaded.examples(loaded.s.batch_size)
        loaded.backbone.compile_for_sampling([loaded.model.net], len(examples), len(examples))
        return loaded, examples, self.seconds(partial(loaded.generate, examples))

    def sample(self) -> Iterator[Json]:
        loaded, examples, first = self.our_sampler()
        few = examples[: published.SAMPLING_BATCH]
        their_batch = published.sampler(self.stock_models()[0], few, loaded.s.sampler_steps, loaded.s.cfg[0])
        their_batch()
        theirs, ours, repeats = [], [], len(examples) // len(few)
        for _ in range(self.rounds):
            theirs.append(len(few) * repeats / sum(self.seconds(their_batch) for _ in range(repeats)))
            ours.append(len(examples) / self.seconds(partial(loaded.generate, examples)))
            yield summary("sample", theirs, ours) | {"sample_compile_seconds": first}

    def commands(self) -> Iterator[Json]:
        """Whole commands, from opening the data to the last report, but with imports and compiling done."""
        loaded, examples, _ = self.our_sampler()
        rate = len(examples) / self.seconds(partial(loaded.generate, examples))
        del loaded
        offline = {} if self.flags["tiny"] else {"clip_model": "none", "fid_model": "none"}
        stages: dict[str, Callable[..., object]] = {
            "curate": partial(cpo.curate, hold_out=0.0),
            "evaluate": partial(cpo.evaluate, samples=1, **offline),
        }
        for name, stage in stages.items():
            reset_memory()
            elapsed = self.seconds(partial(stage, **self.flags, **self.sampler, **self.source, out=self.work / name))
            yield {f"{name}_share": self.images / elapsed / rate}


def show(results: Json) -> None:
    print(f"\n{tables.speed(results)}\n")
    for key, value in results.items():
        if key.endswith(("_share", "_seconds")) or key.startswith("peak_gib"):
            print(f"{key}: {value:.3g}")


def main(s: Settings) -> None:
    on_gpu = s.device == "cuda" or (s.device == "auto" and not s.tiny)
    if on_gpu and not torch.cuda.is_available():
        sys.exit("Error: no GPU was found. Use --tiny, or --narrow --device cpu.")
    s.out.mkdir(parents=True, exist_ok=True)
    path = s.out / "speed.json"
    with tempfile.TemporaryDirectory(dir=s.out) as scratch:
        benchmark = Benchmark(s, Path(scratch), on_gpu)
        setting = {
            "hardware": torch.cuda.get_device_name() if on_gpu else platform.machine(),
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
            "resolution": benchmark.flags["resolution"],
        } | {name: getattr(s, name) for name in ("tiny", "narrow", "clock", "sampler_steps")}
        earlier = json.loads(path.read_bytes()) if path.exists() else {}
        results = earlier if setting.items() <= earlier.items() else setting  # Only like is put with like.
        parts = {
            "train": chain.from_iterable(map(benchmark.train, s.triplets)),
            "sample": benchmark.sample(),
            "commands": benchmark.commands(),
        }
        for name in [s.only] if s.only else parts:
            for figures in parts[name]:
                results |= figures
                write_json(path, results)
    show(results)


if __name__ == "__main__":
    main(tyro.cli(Settings))
