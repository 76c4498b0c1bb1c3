"""Finding what fits. Running out of memory is staged, so these need no GPU."""

import weakref
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from helpers import CPU, data, run, same_weights
from test_backbones import examples, load, steered

from cpo.errors import UserError
from cpo.runtime import memory
from cpo.runtime.distributed import World
from cpo.training import planning

SIZES = [1, 2, 4, 8, 16]
CUDNN = RuntimeError("GET was unable to find an engine to execute this computation")


@dataclass
class Gpu:
    """In units of the headroom, which is made 1 byte. With no `error` it spills into main memory, as on Windows."""

    room: float
    error: Exception | None = field(default_factory=torch.OutOfMemoryError)
    per_example: float = 4
    peak: float = 0
    tried: list[int] = field(default_factory=list)
    limit: float = 1.0

    def trial(self, size):
        self.tried.append(size)
        self.peak = size * self.per_example
        if self.peak > self.room and self.error:
            raise self.error

    def recompute(self):
        self.per_example = 1

    def fitting(self, monkeypatch, sizes=SIZES, world=None):
        monkeypatch.setattr(memory, "GIB", 1)
        monkeypatch.setattr(memory, "HEADROOM", 0)
        monkeypatch.setattr(memory, "release", lambda: None)
        answers = {"memory_reserved": 0, "memory_allocated": 0, "reset_peak_memory_stats": None}
        for name, answer in (answers | {"get_per_process_memory_fraction": self.limit}).items():
            monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (self.room, self.room))
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: self.peak)
        return memory.Fitting(self.trial, sizes, self.recompute, world or World(CPU))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), torch.AcceleratorError("out of memory"), CUDNN, None])
@pytest.mark.parametrize(
    ("room", "size", "recomputed"),
    [(99, 16, False), (33, 8, False), (32, 4, False), (5, 1, False), (4, 2, True), (3, 2, True), (1, 1, True)],
)
def test_the_largest_pass_that_leaves_headroom_is_chosen(monkeypatch, error, room, size, recomputed):
    gpu = Gpu(room, error)
    assert gpu.fitting(monkeypatch).choose() == size
    assert (gpu.per_example == 1) == recomputed
    assert max(gpu.tried) == size  # The next was predicted not to fit.


def test_torchs_own_limit_counts(monkeypatch):
    assert Gpu(99, limit=0.1).fitting(monkeypatch).choose() == 2


def test_a_gpu_that_is_too_small_is_named(monkeypatch):
    with pytest.raises(UserError, match="(?s)of 1 does not fit the .* GiB.*lower --resolution.*using it.$"):
        Gpu(0.5).fitting(monkeypatch).choose()
    with pytest.raises(UserError, match="(?s)of 8 does not fit.*Leave out --micro-batch-size.*find an engine"):
        Gpu(5, CUDNN).fitting(monkeypatch, [8]).choose()


@pytest.mark.parametrize(("compiled", "size", "recomputed"), [(4, 8, False), (9, 2, False), (40, 1, True)])
def test_the_real_pass_falls_back_if_it_takes_more(monkeypatch, compiled, size, recomputed):
    gpu = Gpu(33, CUDNN)
    fitting = gpu.fitting(monkeypatch)
    chosen, gpu.per_example = fitting.choose(), compiled
    assert fitting.confirm(chosen) == size
    assert (gpu.per_example == 1) == recomputed


def test_ranks_follow_the_one_with_least_room(monkeypatch):
    # Each size is first predicted and then tried. The other rank must recompute, and then expects 4 not to fit.
    others_answers = iter([True, False, True, True, True, True, False])
    world, gpu = World(CPU), Gpu(99)
    monkeypatch.setattr(world, "gather", lambda fits: [fits, next(others_answers)])
    assert gpu.fitting(monkeypatch, world=world).choose() == 2
    assert gpu.per_example == 1 and gpu.tried == [1, 1, 2]


@pytest.mark.parametrize("flags", ["--objective cpo --ema", "--objective reward --data scenes:train"])
def test_the_trial_holds_everything_and_changes_nothing(monkeypatch, flags):
    flags += " --tiny --task canny --steps 2 --batch-size 2 --val-data none"
    plain, tried = run("train", f"{flags} --micro-batch-size 1", "plain"), []

    def tried_on_the_cpu(s, data, models, state):
        def largest(fitting):
            assert state.adamw.state[state.weights]["exp_avg_sq"].shape == state.weights.shape
            models.backbone.vae.decoder.register_forward_hook(lambda _, __, output: tried.append(len(output)))
            for size in fitting.sizes:
                fitting.trial(size)
            assert tried == ([1, 2] if s.objective == "reward" else [])  # At worst, every image is decoded.
            tried.append("done")
            return 2

        monkeypatch.setattr(memory.Fitting, "choose", largest)
        monkeypatch.setattr(memory.Fitting, "confirm", lambda fitting, size: size // 2)
        return choose(s, data, models, state)

    choose = planning.micro_batch_size
    monkeypatch.setattr(planning, "micro_batch_size", tried_on_the_cpu)
    monkeypatch.setattr(memory, "can_try", lambda device: True)
    assert same_weights(run("train", flags, "tried"), plain) and "done" in tried


def out_of_memory_above(most, error=torch.OutOfMemoryError):
    def hook(module, inputs):
        if len(inputs[0]) > most:
            raise error

    return hook


def test_sampling_and_decoding_adapt_separately(model):
    backbone, shown = load("sd15", model("sd"), sampler_steps=2), examples(5)
    generator = steered(backbone, model("sd") / "control")
    expected = generator.generate(shown, 0, 2.0)
    backbone.denoiser.conv_out.register_forward_pre_hook(out_of_memory_above(6, CUDNN))  # CFG doubles the batch.
    backbone.vae.decoder.register_forward_pre_hook(out_of_memory_above(1))
    assert np.abs(np.stack(generator.generate(shown, 0, 2.0)).astype(int) - expected).max() <= 1
    assert (backbone.sampling.size, backbone.decoding.size) == (3, 1)

    backbone.vae.decoder.register_forward_pre_hook(out_of_memory_above(0))
    with pytest.raises(torch.OutOfMemoryError):
        generator.generate(shown, 0, 2.0)


def test_detection_adapts():
    opened = data("scenes:test", "ade20k")
    task, pictures = opened.task, [example.image for example in opened.examples(range(3))]
    expected = task.detect(pictures, "miniature:segmenter")
    task.model("miniature:segmenter").backbone.embedder.register_forward_pre_hook(out_of_memory_above(1))
    assert np.array_equal(task.detect(pictures, "miniature:segmenter"), expected)
    assert task.parts.size == 1


def test_a_failed_part_is_freed_before_the_next_try():
    made = []

    def work(part):
        assert not any(earlier() is not None for earlier in made)
        activations = torch.ones(1)
        made.append(weakref.ref(activations))
        out_of_memory_above(1)(None, [part])
        return part

    assert memory.Parts().map(work, [1, 2, 3]) == [1, 2, 3]
