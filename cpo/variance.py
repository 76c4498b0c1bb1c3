"""Measurements and statistics for the variance experiment in loss.py."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpo import batches, cli, images
from cpo.backbones import Backbone
from cpo.data.examples import Data, Example
from cpo.distributed import World
from cpo.errors import require
from cpo.miniature import scenes
from cpo.settings import Common

Difference = Callable[[batches.Batch], Tensor]  # A batch of pairs to their d.

GROUP = 4  # Examples a backward pass.
SKETCH = 2**16  # Gradients are folded, with random signs, to this length. Inner products stay unbiased.
RESAMPLES = 1000
STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
CONTROL_ERROR = 1.0  # Pixels, in the sweep.
REPEATS, SWEEP_DRAWS = 4, 4  # In the sweep: pairs for each example, and noises and timesteps for each pair.


@dataclass(kw_only=True)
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

    def check(self) -> None:
        super().check()
        self.at_least(2, "draws", "sweep_examples")
        require(self.cpo_data and self.dpo_data, "Give --cpo-data and --dpo-data, the folders that curate.py wrote.")
        self.controlnet = self.locate_controlnet(self.controlnet)


def defaults(row: dict[str, Any]) -> dict[str, Any]:
    values = {"data": "scenes:test", "limit": 256, "out": f"{row['runs']}/variance"}
    for method in ("cpo", "dpo"):
        shipped = [f"miniature:pairs/{row['task']}/{method}-{seed}" for seed in (0, 1)]
        values[f"{method}_data"] = shipped if row["tiny"] else [f"{row['runs']}/curate-{method}"]
    return values


def read_flags(argv: list[str] | None = None) -> Settings:
    return cli.parse(Settings, defaults, argv, tiny=True)


def read_data(s: Settings, world: World) -> tuple[dict[str, list[list[Example]]], Data]:
    """pairs[method][curation] on the first `limit` prompts that all have, and the sweep's scenes."""
    require(world.size == 1, "The variance experiment runs on one process. Start it with python, not torchrun.")
    found: dict[str, list[dict[str, Example]]] = {"cpo": [], "dpo": []}
    for method, kind, names in (("cpo", "triplets", s.cpo_data), ("dpo", "pairs", s.dpo_data)):
        for name in names:  # DPO's filter drops about half the prompts, so look further than the limit.
            data = Data(replace(s, data=name, limit=s.limit and 4 * s.limit), world.device, "train", [kind])
            found[method].append({e.id: e for e in map(data.read, range(data.count)) if e})
    ids = [name for name in found["cpo"][0] if all(name in one for one in found["cpo"] + found["dpo"])][: s.limit]
    require(len(ids) >= 4 * GROUP, f"Only {len(ids)} prompts are in all the data. Curate more, from one source.")
    ids = ids[: len(ids) // GROUP * GROUP]
    pairs = {method: [[one[name] for name in ids] for one in curations] for method, curations in found.items()}
    return pairs, Data(replace(s, data="scenes:test"), world.device, "test")


def draws(examples: list[Example], backbone: Backbone, count: int, size: int) -> Iterator[batches.Batch]:
    """Each example `count` times. ε and t depend only on the draw and the example's position."""
    for draw in range(count):
        for start in range(0, len(examples), size):
            positions = range(start, min(start + size, len(examples)))
            yield batches.collate(examples[start : start + size], backbone, draw, positions, len(examples), 0.0)


@torch.no_grad()
def differences(d: Difference, examples: list[Example], backbone: Backbone, count: int) -> tuple[np.ndarray, ...]:
    """d and t, each (examples, draws)."""
    values = [torch.stack([d(batch), batch.t[0]]) for batch in draws(examples, backbone, count, backbone.fits(1))]
    return tuple(torch.cat(values, 1).double().reshape(2, count, -1).transpose(1, 2).cpu().numpy())


def gradients(d: Difference, net: Any, examples: list[Example], backbone: Backbone, count: int) -> np.ndarray:
    """Inner products (draws, groups, draws, groups) of the gradients of each group's mean d."""
    parameters = [p for p in net.parameters() if p.requires_grad]
    length = -(-sum(p.numel() for p in parameters) // SKETCH) * SKETCH
    signs = torch.randint(2, (length,), dtype=torch.int8, generator=torch.Generator().manual_seed(0)) * 2 - 1
    signs = signs.to(backbone.device)
    scale = 1024.0  # Keeps float16 gradients from vanishing.
    sketches = []
    for batch in draws(examples, backbone, count, GROUP):
        parts = torch.autograd.grad(scale * d(batch).mean(), parameters, materialize_grads=True)
        flat = torch.cat([part.flatten() for part in parts]) / scale
        sketches.append((torch.nn.functional.pad(flat, (0, length - len(flat))) * signs).view(-1, SKETCH).sum(0))
    stacked = torch.stack(sketches).double()
    return (stacked @ stacked.T).reshape(count, -1, count, len(examples) // GROUP).cpu().numpy()


def measure(
    d: Difference, net: Any, curations: list[list[Example]], backbone: Backbone, s: Settings
) -> tuple[Any, ...]:
    """The arguments of `statistics` for one method. Gradients are taken on the first curation."""
    values, t = zip(*(differences(d, examples, backbone, s.draws) for examples in curations), strict=True)
    return np.stack(values), t[0], gradients(d, net, curations[0], backbone, s.draws)


def statistics(d: np.ndarray, t: np.ndarray, gram: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    """One method's figures on a choice of groups. d: (curations, examples, draws). t: (examples, draws)."""
    rows = (GROUP * groups[:, None] + np.arange(GROUP)).ravel()
    d, t = d[:, rows], t[rows]
    values = {"mean": d.mean(), "variance": d.var(), "snr": abs(d.mean()) / d.std()}
    if len(d) > 1:  # Only the pair changes between curations: the setting of Appendix C.
        values["variance_fixed"] = d.var(0, ddof=1).mean()
    for low in range(0, 1000, 200):
        if (inside := (low <= t) & (t < low + 200)).sum() > 1:
            values[f"variance_t{low}"] = d[:, inside].var()
    # Different groups are independent, so their inner product estimates ‖E∇d‖² without bias.
    signal = gram.mean((0, 2))[np.ix_(groups, groups)][groups[:, None] != groups].mean()
    noise = GROUP * (np.einsum("kgkg->kg", gram)[:, groups].mean() - signal)
    return values | {"gradient_variance": noise, "gradient_snr": signal / noise}


def interval(replicates: list[float] | np.ndarray) -> list[float]:
    return list(np.nanpercentile(replicates, [2.5, 97.5]).tolist())


def compare(measured: dict[str, tuple[Any, ...]], seed: int) -> dict[str, Any]:
    """Both methods' statistics, and DPO's minus CPO's, with paired bootstrap intervals over groups of examples."""
    count = measured["cpo"][2].shape[1]
    choices = [np.arange(count), *np.random.default_rng(seed).integers(count, size=(RESAMPLES, count))]
    choices = [groups for groups in choices if np.ptp(groups)]
    samples = {name: [statistics(d, t, gram, one) for one in choices] for name, (d, t, gram) in measured.items()}
    pairs = zip(samples["cpo"], samples["dpo"], strict=True)
    samples["difference"] = [{key: dpo[key] - cpo[key] for key in cpo if key in dpo} for cpo, dpo in pairs]
    return {
        name: {key: float(value) for key, value in first.items()}
        | {f"{key}_ci": interval([one.get(key, np.nan) for one in rest]) for key in first}
        for name, (first, *rest) in samples.items()
    }


def drawn_pairs(data: Data, count: int, strength: float, repeat: int) -> list[Example]:
    """DPO-like pairs with known parts. The loser's shapes are off by CONTROL_ERROR, in directions that
    `repeat` sets, and each image's look strays from a shared one by `strength`. No prompt favours either."""
    examples = []
    for index in range(count):
        base, rng = np.random.default_rng([data.s.seed, index]), np.random.default_rng([data.s.seed, index, repeat + 1])
        layout, look = scenes.random_layout(base), scenes.random_look(base)
        sides = (layout, layout.displaced(CONTROL_ERROR, rng))
        pictures = [scenes.paint(side, look.jittered(strength, rng))[0] for side in sides]
        example = data.from_row(index, scenes.row(layout, look))
        data.detect_missing([example])  # Before the images are replaced: the condition belongs to the shared look.
        examples.append(replace(example, prompt="", images=[images.squash(p, data.s.resolution) for p in pictures]))
    return examples


def sweep(d: Difference, data: Data, backbone: Backbone, count: int) -> dict[str, Any]:
    """Var[d] with example, noise and timestep fixed, against nuisance strength s, and the fit a + 2bs + cs²."""
    values = [
        [
            differences(d, drawn_pairs(data, count, strength, repeat), backbone, SWEEP_DRAWS)[0]
            for repeat in range(REPEATS)
        ]
        for strength in STRENGTHS
    ]
    variances, s = np.var(values, axis=1, ddof=1).mean(2), np.array(STRENGTHS)  # (strengths, examples)
    choices = [np.arange(count), *np.random.default_rng(data.s.seed).integers(count, size=(RESAMPLES, count))]
    curves = np.array([variances[:, choice].mean(1) for choice in choices]).T
    terms = np.linalg.lstsq(np.stack([s**0, 2 * s, s**2], 1), curves)[0]
    result = {"strengths": STRENGTHS, "variance": curves[:, 0].tolist(), "variance_ci": list(map(interval, curves))}
    for name, fitted in zip(("control", "cross", "nuisance"), terms, strict=True):
        result |= {name: fitted[0], f"{name}_ci": interval(fitted[1:])}
    return result
