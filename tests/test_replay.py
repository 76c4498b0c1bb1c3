"""Replay's bookkeeping, with a stand-in for the CUDA graph. test_gpu.py has the real one."""

from contextlib import nullcontext

import pytest
import torch
from helpers import lines, run

import train
from cpo.backbones.stable_diffusion import StableDiffusion
from cpo.objectives import REPLAYABLE
from cpo.runtime import memory
from cpo.training.replay import Replay

# Two micro-batches a step, dropped prompts, three epochs, and validation in between.
SCHEDULE = (
    "--limit 8 --hold-out 0 --steps 6 --batch-size 4 --micro-batch-size 2 --recipe paper --lr 1e-4 --warmup 0 "
    "--beta 20 --margin 1 --prompt-dropout 0.3 "
    "--val-data scenes:validation --val-limit 2 --val-every 3 --sampler-steps 1"
)


@pytest.fixture
def pretend(monkeypatch):
    """The graph repeats the passes on the very batch that it recorded. Returns the replays, and sets the GPU's size."""
    replays = []

    class Graph:
        def replay(self):
            replays.append(self)
            for name, value in self.passes(self.batch).items():
                self.outputs[name].copy_(value)

    class Recording(Replay):
        def __init__(self, passes, backbone):
            def recordable(batch):
                if not self.graph:
                    self.terms = passes(batch)
                    return self.terms
                self.graph.passes, self.graph.batch = passes, batch
                self.graph.outputs = {name: torch.zeros_like(value) for name, value in self.terms.items()}
                return self.graph.outputs

            super().__init__(recordable, backbone)

    def install(capacity):
        monkeypatch.setattr(StableDiffusion, "can_replay", True)
        monkeypatch.setattr(train, "Replay", Recording)
        monkeypatch.setattr(memory, "capacity", lambda device: capacity)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "graph", lambda graph, **options: nullcontext())
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 8)
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 14)
        return replays

    return install


def trained(objective, out):
    data = f"miniature:pairs/canny/{'dpo' if objective == 'dpo' else 'cpo'}-0"
    log = lines(
        run("train", f"--tiny --task canny --objective {objective} --data {data} {SCHEDULE}", out) / "log.jsonl"
    )
    return [row[key] for row in log for key in ("loss", "grad_norm")]


@pytest.mark.parametrize("objective", sorted({terms.__name__ for terms in REPLAYABLE}))
def test_each_batch_is_copied_whole_into_the_recorded_one(pretend, objective):
    direct = trained(objective, "direct")
    replays = pretend(capacity=20)
    assert trained(objective, "replayed") == pytest.approx(direct, rel=1e-4)
    assert len(replays) == 11


def test_nothing_is_recorded_where_validation_would_lack_room(pretend):
    replays = pretend(capacity=19)  # 8 are held, and a pass takes 6 more.
    assert len(trained("cpo", "out")) == 12 and not replays
