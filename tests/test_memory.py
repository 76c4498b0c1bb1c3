"""Finding what fits. Running out of memory is staged, so these need no GPU."""

import weakref
from dataclasses import dataclass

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


@dataclass
class Card:
    """In units of the headroom, which is made 1 byte."""

    room: float
    per_example: float = 4
    ballast: int = 0

    def trial(self, size):
        if self.ballast + size * self.per_example > self.room:
            raise torch.OutOfMemoryError

    def recompute(self):
        self.per_example = 1

    def choose(self, monkeypatch, sizes=SIZES, world=None):
        monkeypatch.setattr(memory, "GIB", 1)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (self.room, 0))
        monkeypatch.setattr(torch, "empty", lambda size, **_: setattr(self, "ballast", size))
        return memory.micro_batch(self.trial, sizes, self.recompute, world or World(CPU))


@pytest.mark.parametrize(
    ("room", "size", "recomputed"),
    [(99, 16, False), (33, 8, False), (32, 4, False), (5, 1, False), (4, 2, True), (1, 1, True)],
)
def test_the_largest_pass_that_leaves_headroom_is_chosen(monkeypatch, room, size, recomputed):
    card = Card(room)
    assert card.choose(monkeypatch) == size
    assert (card.per_example == 1) == recomputed


def test_a_card_that_is_too_small_is_named(monkeypatch):
    with pytest.raises(UserError, match="A pass of 1 does not fit.*lower --resolution"):
        Card(0.5).choose(monkeypatch)
    with pytest.raises(UserError, match="A pass of 8 does not fit.*Leave out --micro-batch-size"):
        Card(5).choose(monkeypatch, [8])


def test_processes_follow_the_one_with_least_room(monkeypatch):
    others_answers = iter([False, True, True, False])  # It must recompute, and then fits 2.
    world, card = World(CPU), Card(99)
    monkeypatch.setattr(world, "gather", lambda fits: [fits, next(others_answers)])
    assert card.choose(monkeypatch, world=world) == 2
    assert card.per_example == 1


@pytest.mark.parametrize("flags", ["--objective cpo --ema", "--objective reward --data scenes:train"])
def test_the_trial_holds_everything_and_changes_nothing(monkeypatch, flags):
    flags += " --tiny --task canny --steps 2 --batch-size 2 --val-data none"
    plain, tried = run("train", f"{flags} --micro-batch-size 1", "plain"), []

    def tried_on_the_cpu(s, data, models, state):
        def largest(trial, sizes, save_memory, world):
            assert len(state.adamw.state) == len(state.parameters)
            models.backbone.vae.decoder.register_forward_hook(lambda _, __, output: tried.append(len(output)))
            for size in sizes:
                trial(size)
            assert tried == ([1, 2] if s.objective == "reward" else [])  # At worst, every image is decoded.
            tried.append("done")
            return 1

        monkeypatch.setattr(memory, "micro_batch", largest)
        return choose(s, data, models, state)

    choose = planning.micro_batch_size
    monkeypatch.setattr(planning, "micro_batch_size", tried_on_the_cpu)
    monkeypatch.setattr(memory, "can_try", lambda device: True)
    assert same_weights(run("train", flags, "tried"), plain) and "done" in tried


def out_of_memory_above(most):
    def hook(module, inputs):
        if len(inputs[0]) > most:
            raise torch.OutOfMemoryError

    return hook


def test_sampling_and_decoding_adapt_separately(model):
    backbone, shown = load("sd15", model("sd"), sampler_steps=2), examples(5)
    generator = steered(backbone, model("sd") / "control")
    expected = generator.generate(shown, 0, 2.0)
    backbone.denoiser.conv_in.register_forward_pre_hook(out_of_memory_above(6))  # Guidance doubles the batch.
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
