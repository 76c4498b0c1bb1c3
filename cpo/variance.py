"""The measurements that the estimators in loss.py are applied to."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cpo import batches, images, plots, presets, variance_report
from cpo.batches import Batch, MicroBatch
from cpo.data.dataset import Data, chunks
from cpo.data.examples import Example, detect_conditions
from cpo.data.formats import origin
from cpo.errors import require
from cpo.metrics import bootstrap
from cpo.miniature import scenes
from cpo.models import Model
from cpo.report import for_a_terminal
from cpo.runtime import runs
from cpo.runtime.writing import write_json
from cpo.settings import READING_FLAGS, SAMPLING_FLAGS, Common, Json
from cpo.variance_report import BANDS

Difference = Callable[[Model, Batch], Tensor]  # A batch of pairs to their d.
Figures = dict[str, float]

GROUP = 4  # Examples a backward pass.
SKETCH = 2**16  # Gradients are folded, with random signs, to this length. Inner products stay unbiased.
LOSS_SCALE = 1024.0  # Keeps float16 gradients from vanishing.
STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
CONTROL_ERROR = 1.0  # Pixels, in the sweep.
REPEATS, SWEEP_DRAWS = 4, 4  # In the sweep: pairs for each example, and noises and timesteps for each pair.
RATIOS = ("variance", "variance_fixed", "snr", "gradient_snr")


@dataclass(frozen=True, kw_only=True)
class Settings(Common):
    """Measure the variance of CPO's and DPO's score differences. --no-tiny takes the full-size models."""

    controlnet: str = "start"
    cpo_data: list[str]
    """Outputs of curate.py. Two or more, made with different seeds, add the variance with the example fixed."""
    dpo_data: list[str]
    """The same, from curate.py --objective dpo on the same source."""
    draws: int = 8
    """Noises and timesteps for each pair."""
    sweep_examples: int = 64
    """Drawn scenes for the sweep over nuisance strength. 0 leaves it out."""

    def check(self) -> None:
        super().check()
        self.at_least(2, "draws")
        require(self.sweep_examples == 0 or self.sweep_examples > 1, "Give --sweep-examples 0, or at least 2.")
        require(self.cpo_data and self.dpo_data, "Give --cpo-data and --dpo-data, the folders that curate.py wrote.")
        made_for = presets.task_of(self.controlnet) or self.task
        require(
            made_for == self.task, f"{self.controlnet} follows {made_for}, not {self.task}. Give --task {made_for}."
        )

    def resolved(self) -> Self:
        return replace(self, controlnet=presets.controlnet(self, self.controlnet))

    def unused(self) -> set[str]:
        sampling = {*SAMPLING_FLAGS, "judge", "compile"}
        return {"data", *READING_FLAGS} | sampling | presets.unused(self)


def defaults(choice: presets.Choice) -> Settings:
    return Settings(**presets.for_variance(choice))


class Measurement(NamedTuple):
    """Of one method."""

    d: np.ndarray  # (curations, examples, draws)
    t: np.ndarray  # (examples, draws)
    products: np.ndarray  # (groups, groups): ⟨g_i, g_j⟩, averaged over all pairs of draws.
    squares: np.ndarray  # (groups,): ‖g_i‖², averaged over draws.


class Bench:
    """The starting model, and both methods' pairs on the first `limit` prompts that all the data has."""

    def __init__(self, run: runs.Run, s: Settings, difference: Difference) -> None:
        self.run, self.s, self.difference = run, s, difference
        self.task = presets.task(s, run.world.device)
        curations = {
            "cpo": [self.read(name, "triplets") for name in s.cpo_data],
            "dpo": [self.read(name, "pairs") for name in s.dpo_data],
        }
        everything = curations["cpo"] + curations["dpo"]
        ids = [name for name in everything[0] if all(name in one for one in everything)][: s.limit]
        require(len(ids) >= 4 * GROUP, f"Only {len(ids)} prompts are in all the data. Curate more, from one source.")
        ids = ids[: len(ids) - len(ids) % GROUP]
        self.pairs = {method: [[one[name] for name in ids] for one in each] for method, each in curations.items()}

        backbone = presets.backbone(s, run.world.device)
        self.model = Model(backbone, backbone.load_controlnet(s.controlnet, trainable=True))
        run.record()

    def read(self, name: str, kind: str) -> dict[str, Example]:
        limit = self.s.limit and 4 * self.s.limit  # DPO's filter drops about half the prompts, so look further.
        data = Data(replace(self.s, data=name, limit=limit), self.task, "train")
        require(data.kind == kind, f"{name} holds {data.kind}, not {kind}. Check --cpo-data and --dpo-data.")
        origin.check(name, data.source.origin, self.s)
        return {example.id: example for example in data.examples(range(data.count))}

    def draws(self, examples: list[Example], count: int, size: int) -> Iterator[Batch]:
        """Each example `count` times. ε and t depend only on the draw and the example's position."""
        for draw in range(count):
            for part in chunks(range(len(examples)), size):
                slot = MicroBatch(draw, range(part[0], part[-1] + 1), len(examples))
                yield batches.collate([examples[i] for i in part], self.model.backbone, slot)

    @torch.no_grad()
    def differences(self, examples: list[Example], count: int) -> tuple[np.ndarray, np.ndarray]:
        """d and t, each (examples, draws)."""
        d, t = [], []
        for batch in self.draws(examples, count, max(1, 256**2 // self.s.resolution**2)):
            d += self.difference(self.model, batch).tolist()
            t += batch.draw.t.tolist()
        return np.reshape(d, (count, -1)).T, np.reshape(t, (count, -1)).T

    def gradients(self, examples: list[Example]) -> Tensor:
        """(draws, groups, SKETCH): the gradient of each group's mean d."""
        parameters = [p for p in self.model.net.parameters() if p.requires_grad]
        length = SKETCH * math.ceil(sum(p.numel() for p in parameters) / SKETCH)
        signs = torch.randint(2, (length,), dtype=torch.int8, generator=torch.Generator().manual_seed(0)) * 2 - 1
        signs = signs.to(self.run.world.device)
        sketches = []
        for batch in self.draws(examples, self.s.draws, GROUP):
            value = LOSS_SCALE * self.difference(self.model, batch).mean()
            parts = torch.autograd.grad(value, parameters, materialize_grads=True)
            flat = torch.cat([part.flatten() for part in parts]) / LOSS_SCALE
            sketches.append((F.pad(flat, (0, length - len(flat))) * signs).view(-1, SKETCH).sum(0))
        return torch.stack(sketches).double().view(self.s.draws, -1, SKETCH)

    def measure(self, method: str) -> Measurement:
        """Gradients are taken on the first curation."""
        d, t = zip(*(self.differences(examples, self.s.draws) for examples in self.pairs[method]), strict=True)
        g = self.gradients(self.pairs[method][0])
        products, squares = g.mean(0) @ g.mean(0).T, g.square().sum(2).mean(0)
        return Measurement(np.stack(d), t[0], products.cpu().numpy(), squares.cpu().numpy())

    def sweep(self) -> Json | None:
        """Var[d] with example, noise and timestep fixed, against nuisance strength k, and DPO's fit a + 2bk + ck²."""
        count = self.s.sweep_examples
        if not count:
            return None
        data = Data(replace(self.s, data="scenes:test"), self.task, "test")
        weights = bootstrap.weights(count, self.s.seed)

        def curves(method: str) -> np.ndarray:
            """(strengths, 1 + resamples)"""
            by_example = []
            for strength in STRENGTHS:
                pairs = (drawn_pairs(data, method, count, strength, repeat, self.s.seed) for repeat in range(REPEATS))
                d = [self.differences(examples, SWEEP_DRAWS)[0] for examples in pairs]
                by_example.append(np.var(d, axis=0, ddof=1).mean(1))
            return np.array(by_example) @ weights.T / weights.sum(1)

        dpo, cpo, k = curves("dpo"), curves("cpo"), np.array(STRENGTHS)
        result: Json = {"strengths": STRENGTHS}
        for name, values in (("variance", dpo), ("cpo_variance", cpo)):
            result[name] = values[:, 0].tolist()
            result[f"{name}_ci"] = [bootstrap.interval(one, count) for one in values]
        terms = np.linalg.lstsq(np.stack([k**0, 2 * k, k**2], 1), dpo)[0]
        for name, fitted in zip(("control", "cross", "nuisance"), terms, strict=True):
            result |= bootstrap.estimate(name, fitted, count)
        return result

    def report(self, results: Json) -> Json:
        folder = self.run.folder
        write_json(folder / "variance.json", results)
        plots.save(variance_report.figure(results), folder / "variance.png")
        print(for_a_terminal(f"{variance_report.text(results)}\n"))
        print(f"Wrote variance.json and variance.png to {folder}")
        return results


@contextmanager
def start(s: Settings, difference: Difference) -> Iterator[Bench]:
    with runs.start(runs.ResumePolicy("loss", work=("variance.json",)), s) as run:
        require(run.world.size == 1, "The variance experiment runs on one process. Start it with python, not torchrun.")
        yield Bench(run, s, difference)


def drawn_pairs(data: Data, method: str, count: int, strength: float, repeat: int, seed: int = 0) -> list[Example]:
    """Pairs with known parts. The loser's shapes are off by CONTROL_ERROR, in directions that `repeat` sets.

    Each image's look strays from a shared one by `strength`. DPO's loser is a second image; CPO's is that
    second layout's condition. No prompt favours either side.
    """
    winners: list[Example] = []
    losers: list[Example] = []
    for index in range(count):
        shared, own = np.random.default_rng([seed, index]), np.random.default_rng([seed, index, repeat + 1])
        layout, look = scenes.random_layout(shared), scenes.random_look(shared)
        for side, examples in ((layout, winners), (layout.displaced(CONTROL_ERROR, own), losers)):
            example = data.reader.example(index, scenes.row(side, look))
            detect_conditions(data.task, [example])  # First, since the condition belongs to the shared look.
            picture, _ = scenes.paint(side, look.jittered(strength, own))
            examples.append(replace(example, prompt="", image=images.squash(picture, data.s.resolution)))
    for winner, loser in zip(winners, losers, strict=True):
        if method == "dpo":
            winner.losing_image = loser.image
        else:
            winner.losing_condition = loser.condition
    return winners


def compare(
    cpo: Measurement,
    dpo: Measurement,
    of_d: Callable[[np.ndarray], Figures],
    of_gradient: Callable[[np.ndarray, np.ndarray, int], Figures],
    seed: int,
) -> Json:
    """Each method's figures, DPO's minus CPO's, and CPO's over DPO's, with a paired bootstrap over groups."""
    count = len(cpo.squares)
    resamples = [np.repeat(np.arange(count), weights) for weights in bootstrap.weights(count, seed)]
    resamples = [groups for groups in resamples if np.ptp(groups)]  # A product needs two different groups.

    def figures(measured: Measurement, groups: np.ndarray) -> Figures:
        examples = (GROUP * groups[:, None] + np.arange(GROUP)).ravel()
        d, t = measured.d[:, examples], measured.t[examples]
        products = measured.products[np.ix_(groups, groups)][groups[:, None] != groups]
        values = of_d(d) | of_gradient(products, measured.squares[groups], GROUP)
        for low in BANDS:
            band = d[:, (low <= t) & (t < low + BANDS.step)]
            values[f"mean_t{low}"] = band.mean() if band.size else math.nan
            values[f"variance_t{low}"] = band.var() if band.size else math.nan
        return values

    def resampled(measured: Measurement) -> dict[str, np.ndarray]:
        rows = [figures(measured, groups) for groups in resamples]
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}

    ours, theirs = resampled(cpo), resampled(dpo)
    both = [name for name in ours if name in theirs]
    results: Json = {"examples": GROUP * count, "cpo": {}, "dpo": {}, "difference": {}, "ratio": {}}
    for name in both:
        results["cpo"] |= bootstrap.estimate(name, ours[name], count)
        results["dpo"] |= bootstrap.estimate(name, theirs[name], count)
        results["difference"] |= bootstrap.estimate(name, theirs[name] - ours[name], count)
        if name in RATIOS:
            results["ratio"] |= bootstrap.ratio(name, ours[name], theirs[name], count)
    results["samples"] = {
        "t": cpo.t.ravel().tolist(),
        "cpo": cpo.d[0].ravel().tolist(),
        "dpo": dpo.d[0].ravel().tolist(),
    }
    return results
