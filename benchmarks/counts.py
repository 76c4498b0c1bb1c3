"""Arithmetic and memory at SD1.5's full size, ours beside the published recipe's. It needs no GPU.

    python benchmarks/counts.py --out runs/counts

The real code runs on torch's fake tensors, which have a shape but no memory. Nothing here is timed.
"""

import gc
import json
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import diffusers
import numpy as np
import published
import random_stack
import tables
import torch
import tyro
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import train
from cpo import batches, images, presets
from cpo.backbones import Backbone, files, layers
from cpo.data.examples import Example
from cpo.models import Model
from cpo.objectives import Models
from cpo.runtime import hub
from cpo.runtime.distributed import World
from cpo.runtime.hub import Network
from cpo.runtime.writing import write_json
from cpo.settings import Json
from cpo.training.state import TrainState, flatten

CPU, META, aten = torch.device("cpu"), torch.device("meta"), torch.ops.aten
HALF = torch.bfloat16  # As large as float16, and needs no loss scale, which fake tensors could not update.
FAKE = FakeTensorMode(allow_non_fake_inputs=True)
TRIPLETS, IMAGES = 8, 16  # At once.

# torch's own formulas. Its FlopCounterMode would keep recomputed activations alive, and knows only the GPU's attention.
FLOPS = flop_registry | {
    aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[aten._scaled_dot_product_flash_attention],
    aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        aten._scaled_dot_product_flash_attention_backward
    ],
}


class Count(NamedTuple):
    tflop: float  # For one example.
    operators: int
    moved_gb: float  # What the operators read and write.
    peak_gib: float


class Ledger(TorchDispatchMode):
    """Follows the fake tensors: the bytes that are alive, and each operator's arithmetic and the bytes it touches."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: set[int] = set()
        self.held = self.peak = self.flops = self.moved = self.operators = 0

    def hold(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.alive:
            self.alive.add(id(storage))
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self.drop, id(storage), storage.nbytes())

    def drop(self, identity: int, size: int) -> None:
        self.alive.remove(identity)
        self.held -= size

    def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Json | None = None) -> object:
        if operator is aten._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            return 0.0  # No work that is counted depends on a value.
        result = operator(*args, **kwargs or {})
        inputs, outputs = ([t for t in tree_leaves(side) if isinstance(t, FakeTensor)] for side in (args, result))
        for tensor in outputs:
            self.hold(tensor.untyped_storage())
        if outputs and not operator.is_view and operator is not aten._unsafe_view.default:
            self.operators += 1
            self.moved += sum(tensor.nbytes for tensor in inputs + outputs)
        if outputs and operator.overloadpacket in FLOPS:
            self.flops += FLOPS[operator.overloadpacket](*args, **kwargs or {}, out_val=result)
        return result

    def count(self, work: Callable[[int], object], examples: int) -> Count:
        gc.collect()
        self.peak = self.held
        self.flops = self.moved = self.operators = 0
        work(examples)
        return Count(self.flops / examples / 1e12, self.operators, self.moved / 1e9, self.peak / 2**30)


@contextmanager
def autocast_as_on_cuda() -> Iterator[None]:
    """There, autocast runs norms in float32, which takes memory."""

    def widened(norm: Callable[..., Tensor], *args: object) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            return norm(*(arg.float() if isinstance(arg, Tensor) else arg for arg in args))
        return norm(*args)

    norms: Json = {name: partial(widened, getattr(nn.functional, name)) for name in ("group_norm", "layer_norm")}
    with mock.patch.multiple(nn.functional, **norms):
        yield


def shaped(name: str, dtype: torch.dtype) -> Network:
    """One of SD1.5's models, on the meta device."""
    with META:
        model = random_stack.make(name) if name != "control" else diffusers.ControlNetModel(cross_attention_dim=768)
    return nn.Module.to(model, dtype).eval().requires_grad_(False)


def faked(model: Network) -> Network:
    """From the meta device, which has no autocast and no fused attention, to fake tensors on the CPU."""
    for layer in model.modules():
        for name, old in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            with FAKE:
                new = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype)
            setattr(layer, name, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)
    return model


@contextmanager
def our_backbone() -> Iterator[tuple[train.Settings, Backbone]]:
    """Only the reading of weights is replaced. Load ControlNets from it, and then call `ready`."""
    control = shaped("control", torch.float32)
    with (
        tempfile.TemporaryDirectory() as base,
        mock.patch.object(hub, "pretrained", lambda _, name, dtype: shaped(Path(name).name, dtype)),
        mock.patch.object(
            files, "read_controlnet", lambda _: (json.loads(control.to_json_string()), control.state_dict())
        ),
    ):
        for name in random_stack.WEIGHTED:
            Path(base, name).mkdir()
        random_stack.tokenizer().save_pretrained(Path(base, "tokenizer"))
        random_stack.scheduler().save_pretrained(Path(base, "scheduler"))
        s = train.STAGE.settings(task="canny", recipe="paper", base_model=base, precision="bfloat16")
        yield s, presets.backbone(s, META)


def ready(backbone: Network, *controlnets: Network) -> None:
    for model in (backbone.vae, backbone.denoiser, backbone.text_encoder, *controlnets):
        faked(model)
    backbone.device, backbone.alpha_bar = CPU, backbone.solver.alphas_cumprod


def stock_pipeline() -> Network:
    models = {name: faked(shaped(name, HALF)) for name in random_stack.WEIGHTED}
    return diffusers.StableDiffusionControlNetPipeline(
        **models,
        controlnet=faked(shaped("control", HALF)),
        tokenizer=random_stack.tokenizer(),
        scheduler=random_stack.scheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def blank_examples(count: int) -> list[Example]:
    black = np.zeros((512, 512, 3), np.uint8)
    pictures: Json = {"image": black, "file": black, "condition": black, "losing_condition": black}
    return [Example(index=index, id="", prompt="", label=black[..., 0], **pictures) for index in range(count)]


def our_training(ledger: Ledger) -> dict[str, Count]:
    with our_backbone() as (s, backbone):
        policy, reference = backbone.load_controlnet("", trainable=True), backbone.load_reference("")
    ready(backbone, policy, reference)
    models = Models(backbone, Model(backbone, policy), Model(backbone, reference), presets.task(s, CPU))
    with FAKE:
        adamw = torch.optim.AdamW([flatten(policy)], fused=True)
        state = TrainState(policy, adamw, World(CPU), HALF, s.ema)

    def step(size: int, settings: train.Settings = s, is_cached: bool = False) -> None:
        with ExitStack() as stack:
            if is_cached:  # Fake tensors cannot be written to a file, so outputs of the right shapes stand in.
                with FAKE:
                    latents = torch.empty(size, *backbone.latent_shape, dtype=HALF)
                    text = [torch.empty(size, 77, 768, dtype=HALF)]
                encoded = SimpleNamespace(latent_dist=SimpleNamespace(mean=latents, std=latents))
                stack.enter_context(mock.patch.object(backbone.vae, "encode", lambda _: encoded))
                stack.enter_context(mock.patch.object(backbone, "text", lambda _: text))
            batch = batches.collate(blank_examples(size), backbone, batches.MicroBatch(1, range(size), size))
            batch.step_t = torch.tensor([0] + [999] * (size - 1))  # So guided-reward samples one example.
            train.train_step(1, [batch], models, state, replace(settings, batch_size=size))

    shared, guided = replace(s, regulariser="shared"), replace(s, objective="guided")
    counts = {}
    for name, settings in {"train": s, "train_shared": shared, "guided": guided}.items():
        counts[name] = ledger.count(partial(step, settings=settings), TRIPLETS)
        counts[f"{name}_cached"] = ledger.count(partial(step, settings=settings, is_cached=True), TRIPLETS)
    rewarded = train.STAGE.settings(task="canny", objective="guided-reward", lr=1e-5)
    counts["guided_reward"] = ledger.count(partial(step, settings=rewarded), 5)
    counts["train_one"] = ledger.count(step, 1)
    backbone.save_memory(policy)
    return counts | {"train_one_recomputed": ledger.count(step, 1)}


def published_training(ledger: Ledger) -> dict[str, Count]:
    their_step = published.trainer(stock_pipeline(), faked(shaped("control", torch.float32)))

    def step(size: int) -> None:
        their_step(published.Triplets([""] * size, *torch.zeros(3, size, 3, 512, 512)))

    step(1)  # AdamW's state comes with the first.
    return {"published_train": ledger.count(step, TRIPLETS), "published_train_one": ledger.count(step, 1)}


def our_sampling(ledger: Ledger) -> dict[str, Count]:
    with our_backbone() as (s, backbone):
        net = backbone.load_controlnet("")
    ready(backbone, net)

    def sample(size: int) -> None:
        conditions = images.to_tensor([example.c for example in blank_examples(size)], CPU)
        backbone.sample(net, torch.zeros(size, *backbone.latent_shape), conditions, [""] * size, s.cfg)

    return {"sample": ledger.count(sample, IMAGES)}


def published_sampling(ledger: Ledger) -> dict[str, Count]:
    s, stock = train.STAGE.settings(task="canny"), stock_pipeline()

    def sample(size: int) -> None:
        published.sampler(stock, blank_examples(size), s.sampler_steps, s.cfg)(output_type="pt")

    return {"published_sample": ledger.count(sample, IMAGES)}


def main(out: Path) -> None:
    """Count, and write counts.json to the folder `out`."""
    counts: dict[str, Count] = {}
    for part in (our_training, published_training, our_sampling, published_sampling):
        in_one_part = mock.patch.object(layers, "CPU_EMBEDDED_PIXELS", sys.maxsize)  # As on a GPU.
        with autocast_as_on_cuda(), in_one_part, Ledger() as ledger:
            counts |= part(ledger)

    results = {f"{name}_{unit}": value for name, count in counts.items() for unit, value in count._asdict().items()}
    results["train_tflop_shared"] = results.pop("train_shared_tflop")
    results["smallest_peak_gib"] = counts["train_one_recomputed"].peak_gib
    write_json(out / "counts.json", results)
    print(tables.counts(results))


if __name__ == "__main__":
    tyro.cli(main)
