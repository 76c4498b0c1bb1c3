"""Frozen passes, run for several steps at once.

They do not depend on what the steps before them learn. Where a rank has only a few examples a step, one larger
pass takes a fraction of the calls, and fills the device better.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import torch
from torch.utils._pytree import tree_map

from cpo.backbones.base import Backbone, Noisy
from cpo.backbones.cache import Caches
from cpo.batches import Batch
from cpo.objectives import FROZEN_PASSES, OBJECTIVES, Models
from cpo.settings import TrainingOptions
from cpo.training.workers import ALONE, Workers

MOST_STEPS = 4
GPU_PIXELS = 8 * 512**2  # The most in one such pass.
CPU_PIXELS = 32 * 64**2
TENSORS = ("image", "losing_image", "condition", "losing_condition", "text", "vae_noise", "draw", "fresh_draw")
LISTS = ("prompts", "labels", "keys", "indices")


def steps_at_once(backbone: Backbone, s: TrainingOptions, size: int, per_rank: int) -> int:
    """For micro-batches of `size`. It is 1 unless a rank's whole step is one of them, and memory is not short."""
    is_possible = OBJECTIVES[s.objective].terms in FROZEN_PASSES and backbone.has_fixed_text
    if not is_possible or size < per_rank or backbone.is_saving_memory:
        return 1
    pixels = GPU_PIXELS if backbone.device.type == "cuda" else CPU_PIXELS
    return max(1, min(MOST_STEPS, pixels // (size * s.resolution**2)))


def in_whole_groups(steps: range, count: int) -> range:
    """The steps, widened at both ends. A step then rounds alike wherever a run starts or stops."""
    if not steps:
        return steps
    groups_before = (steps[0] - 1) // count
    groups_in_all = math.ceil(steps[-1] / count)
    return range(groups_before * count + 1, groups_in_all * count + 1)


def joined(group: Sequence[Batch]) -> Batch:
    """All their examples, as one batch."""
    fields: dict[str, Any] = {}
    for name in TENSORS:
        fields[name] = tree_map(lambda *same: torch.cat(same), *(getattr(batch, name) for batch in group))
    for name in LISTS:
        fields[name] = [item for batch in group for item in getattr(batch, name)]
    return replace(group[0], **fields)


def with_frozen_passes(
    batches: Iterable[Batch],
    count: int,
    models: Models,
    s: TrainingOptions,
    caches: Caches | None = None,
    workers: Workers = ALONE,
) -> Iterator[Batch]:
    """The batches, each with its rows of the passes that were run for `count` of them."""
    if count == 1:
        yield from batches
        return

    def run(group: Sequence[Batch]) -> Sequence[Batch]:
        whole, size = joined(group), len(group[0].image)
        if caches:
            caches.assign(models.backbone, whole.indices, whole.image, whole.losing_image)
        results = FROZEN_PASSES[OBJECTIVES[s.objective].terms](models, whole, s)
        for number, batch in enumerate(group):
            own = slice(number * size, (number + 1) * size)
            batch.frozen = [result.rows(own) if isinstance(result, Noisy) else result[own] for result in results]
        return group

    groups = batched(batches, count)
    for one_each in batched(groups, workers.number):  # A group for each worker.
        for group in workers.map(run, one_each):
            yield from group
