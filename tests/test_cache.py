"""Decoded pictures and the frozen encoders' outputs are kept between epochs, and no result depends on it."""

import functools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from helpers import CPU, data, run, same_weights, spawn, wait

import train
from cpo import batches
from cpo.backbones import BACKBONES
from cpo.backbones.cache import Cache
from cpo.data.dataset import Data
from cpo.runtime.distributed import World
from cpo.training import ahead

# Three epochs over six rows, in batches that straddle the epochs' ends.
EPOCHS = "--tiny --task canny --limit 6 --batch-size 4 --steps 5 --beta 100 --margin 1 --val-data none"


def count_inputs(patch=setattr):
    """From step 1 on, files in the current folder get one character for each image or prompt that is encoded."""
    is_training, loop = [], train.train
    patch(train, "train", lambda *arguments: (is_training.append(True), loop(*arguments), is_training.clear()))

    def counted(name, original):
        def call(self, inputs):
            if is_training:
                with open(name, "a") as file:
                    file.write(os.environ.get("RANK", "0") * len(inputs))
            return original(self, inputs)

        return call

    patch(diffusers.AutoencoderKL, "encode", counted("images", diffusers.AutoencoderKL.encode))
    patch(transformers.CLIPTextModel, "forward", counted("prompts", transformers.CLIPTextModel.forward))


def encoded(name):
    count = len(Path(name).read_text())
    Path(name).unlink()
    return count


@pytest.mark.parametrize(("objective", "images_a_row"), [("cpo", 1), ("dpo", 2)])
def test_what_is_cached_changes_no_bit(monkeypatch, objective, images_a_row):
    count_inputs(monkeypatch.setattr)
    monkeypatch.setattr(ahead, "MOST_STEPS", 1)  # Or it would read past the last step.
    flags = f"{EPOCHS} --objective {objective} --prompt-dropout 0.3"
    uncached = run("train", f"{flags} --cache-gib 0", "uncached")
    assert (encoded("images"), encoded("prompts")) == (20 * images_a_row, 20)

    assert same_weights(run("train", flags, "cached"), uncached)
    assert encoded("images") <= 8 * images_a_row  # Step 2 may show a row twice.
    assert encoded("prompts") <= 9

    room_for_three = 2 * 3.5 * (2 * 4 * 16 * 16 * 4) / 2**30
    run("train", f"{flags} --steps 1", "resumed")
    assert same_weights(run("train", f"{flags} --cache-gib {room_for_three}", "resumed"), uncached)
    assert 8 * images_a_row < encoded("images") < 20 * images_a_row


def test_steps_that_share_their_frozen_passes_encode_each_row_once(monkeypatch):
    count_inputs(monkeypatch.setattr)
    run("train", f"{EPOCHS} --limit 16 --batch-size 2 --steps 16")  # Two epochs, of two groups each.
    assert (encoded("images"), encoded("prompts")) == (16, 16)


def test_rows_are_decoded_once_while_there_is_room(monkeypatch):
    opened, parse, parsed = data("scenes:train", limit=5), Data.parse, []
    monkeypatch.setattr(Data, "parse", lambda self, index: parsed.append(index) or parse(self, index))
    opened.keep_decoded(2.5 * sum(a.nbytes for a in vars(parse(opened, 0)).values() if hasattr(a, "nbytes")) / 2**30)
    first, second = ([opened.read_for_training(index) for index in (4, 0, 3)] for _ in range(2))
    assert parsed == [4, 0, 3, 3] and opened.reads == 6
    for one, other in zip(first, second, strict=True):
        np.testing.assert_equal(vars(one), vars(other))
    assert opened.read(4).original.size == opened.read(4).size  # Validation may share the data, and needs the file.


def test_what_an_objective_does_to_a_label_is_gone_by_the_next_epoch(plugins):
    def erasing(models, batch, s):
        assert all(label.any() for label in batch.labels)
        for label in batch.labels:
            label.fill(0)
        return train.diffusion(models, batch, s)

    train.OBJECTIVES["erasing"] = train.Objective(erasing, ("images",), reads=(), has_reference=False)
    flags = f"{EPOCHS} --task ade20k --data scenes:train --objective erasing"
    assert (run("train", flags) / "checkpoint-5").exists()


def test_training_decodes_each_row_in_its_first_epoch_only(monkeypatch):
    parse, loop, parsed = Data.parse, train.train, []
    monkeypatch.setattr(Data, "parse", lambda self, index: parsed.append(index) or parse(self, index))
    monkeypatch.setattr(train, "train", lambda *arguments: (parsed.clear(), loop(*arguments)))
    monkeypatch.setattr(batches, "prefetch", map)  # In threads, two epochs may ask for a row at once.
    run("train", EPOCHS, "kept")
    assert sorted(parsed) == list(range(6))
    run("train", f"{EPOCHS} --cache-gib 0", "not_kept")
    assert len(parsed) == 32  # Two whole groups of four steps.


def in_a_rank(folder):
    tempfile.tempdir = folder
    count_inputs()


@pytest.mark.slow
def test_ranks_share_what_they_encode_and_leave_no_file():
    Path("temporary").mkdir()
    prepare = functools.partial(in_a_rank, str(Path("temporary").resolve()))
    assert wait(spawn("train", f"{EPOCHS} --limit 8 --steps 7 --micro-batch-size 1 --out out", 2, prepare)) == [0, 0]
    assert encoded("images") <= 8 + 2  # A rank may ask for a row just before the other has written it.
    assert not list(Path("temporary").glob("cpo*"))


@pytest.mark.parametrize("in_place", [False, True])
def test_images_that_an_objective_changes_are_encoded_anew(plugins, in_place):
    def darkening(models, batch, s):
        factor = 1 / (2 + batch.step_t[0] % 7)
        batch = replace(batch, image=batch.image.mul_(factor) if in_place else factor * batch.image)
        found, expected = (models.backbone.encode(image, 0.0) for image in (batch.image, batch.image.clone()))
        assert torch.equal(found, expected)
        return train.diffusion(models, batch, s)

    train.OBJECTIVES["darkening"] = train.Objective(darkening, reads=(), has_reference=False)
    assert (run("train", f"{EPOCHS} --objective darkening --steps 3") / "controlnet").exists()


def test_a_backbone_may_pad_prompts_to_the_longest(plugins):
    class Padded(BACKBONES["sd15"]):
        has_fixed_text = False

        def text(self, prompts):
            return [super().text(prompts)[0][:, : 1 + max(map(len, prompts)) % 5]]

    BACKBONES["padded"] = Padded
    flags = f"{EPOCHS} --backbone padded --steps 3"
    assert same_weights(run("train", flags, "cached"), run("train", f"{flags} --cache-gib 0", "uncached"))


def test_half_precision_comes_back_whole_and_the_limit_holds():
    outputs = [torch.randn(4, 3, 5).bfloat16(), torch.randn(4, 7).half()]
    cache, asked = Cache(World(CPU), limit=3 * (1 + 2 * 15 + 2 * 7)), []

    def encode(part):
        asked.append(part.start)
        return [output[part] for output in outputs]

    for _ in range(2):
        torch.testing.assert_close(cache.outputs([2, 0, 3, 1], encode), outputs, rtol=0, atol=0)
        cache.write()
    assert asked == [0, 1, 2, 3, 2] and os.fstat(cache.file.fileno()).st_size == cache.limit
    cache.close()


def test_threads_that_read_at_once_get_their_own_rows():
    cache, rows = Cache(World(CPU), 2**20), torch.arange(64.0)[:, None].repeat(1, 256)
    cache.outputs(list(range(64)), lambda part: [rows[part]])
    cache.write()
    orders = [np.random.default_rng(seed).permutation(64).tolist() for seed in range(100)]
    with ThreadPoolExecutor(4) as pool:
        for order, (found,) in zip(orders, pool.map(cache.read, orders), strict=True):
            assert torch.equal(found, rows[order])
    cache.close()
