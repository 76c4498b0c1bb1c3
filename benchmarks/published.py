"""The published recipe, written from its description on stock diffusers calls."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import datasets
import diffusers
import torch
import torch.nn.functional as F
from diffusers.training_utils import EMAModel
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler
from torchvision.transforms.functional import to_tensor

from cpo.columns import Row
from cpo.data.examples import Example
from cpo.runtime.hub import Network

SAMPLING_BATCH = 4


class Triplets(NamedTuple):
    prompts: list[str]
    image: Tensor
    winner: Tensor
    loser: Tensor


def load(base: Path, controlnet: Path, device: torch.device) -> tuple[Network, Network]:
    """The stock pipeline, in float16 on a GPU, and its ControlNet once more in float32, to be trained."""
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    net, policy = (diffusers.ControlNetModel.from_pretrained(controlnet, dtype=one) for one in (dtype, torch.float32))
    stock = diffusers.StableDiffusionControlNetPipeline.from_pretrained(base, controlnet=net, dtype=dtype)
    return stock.to(device), policy.to(device)


def collate(rows: list[Row], size: int) -> Triplets:
    def column(name: str) -> Tensor:
        return torch.stack([to_tensor(row[name].convert("RGB").resize((size, size))) for row in rows])

    return Triplets([row["prompt"] for row in rows], column("image"), column("winner"), column("loser"))


def loader(data: Path, size: int, batch_size: int, device: torch.device) -> Iterator[Triplets]:
    rows, on_gpu = datasets.Dataset.from_parquet(str(data)), device.type == "cuda"
    batches = DataLoader(
        rows,
        batch_size,
        sampler=RandomSampler(rows, replacement=True, num_samples=10**9),
        collate_fn=partial(collate, size=size),
        num_workers=4 if on_gpu else 0,  # A CPU run has no cores to spare.
        pin_memory=on_gpu,
    )
    return iter(batches)


def trainer(stock: Network, policy: Network) -> Callable[[Triplets], dict[str, float]]:
    """One step: VAE and text encoder; stock calls for the regulariser (B), the pair (2B) and the reference (2B);
    gradient checkpointing; two backward calls; clipping; default AdamW; diffusers' EMA."""
    device, dtype = stock.unet.device, stock.unet.dtype
    for frozen in (stock.vae, stock.unet, stock.text_encoder, reference := stock.controlnet):
        frozen.requires_grad_(False)
    policy.requires_grad_(True).train().enable_gradient_checkpointing()
    stock.unet.enable_gradient_checkpointing()
    scheduler = diffusers.DDPMScheduler.from_config(stock.scheduler.config)
    optimizer, ema = torch.optim.AdamW(policy.parameters(), 1e-8), EMAModel(policy.parameters())
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    def error(net: Network, x0: Tensor, noise: Tensor, t: Tensor, text: Tensor, condition: Tensor) -> Tensor:
        x_t = scheduler.add_noise(x0, noise, t)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            down, mid = net(x_t, t, text, condition, return_dict=False)
            output = stock.unet(x_t, t, text, down_block_additional_residuals=down, mid_block_additional_residual=mid)
        return F.mse_loss(output.sample.float(), noise.float(), reduction="none").mean((1, 2, 3))

    def step(batch: Triplets) -> dict[str, float]:
        image, winner, loser = (
            pictures.to(device, dtype, non_blocking=True) for pictures in (batch.image, batch.winner, batch.loser)
        )
        x0 = stock.vae.encode(2 * image - 1).latent_dist.sample() * stock.vae.config.scaling_factor
        text = stock.encode_prompt(batch.prompts, device, 1, False)[0]
        first, second = (
            (x0, torch.randn_like(x0), torch.randint(1000, (len(x0),), device=device), text) for _ in range(2)
        )
        regulariser = error(policy, *first, winner).mean()
        scaler.scale(0.05 * regulariser).backward()

        pair = [*(torch.cat([tensor, tensor]) for tensor in second), torch.cat([winner, loser])]
        d_theta = torch.sub(*error(policy, *pair).chunk(2))
        with torch.no_grad():
            weight = (2500 * (d_theta - torch.sub(*error(reference, *pair).chunk(2)))).sigmoid()
        preference = (weight * (d_theta + 100).relu()).mean()
        scaler.scale(preference).backward()

        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        ema.step(policy.parameters())
        return {"regulariser": regulariser.item(), "preference": preference.item()}

    return step


def sampler(stock: Network, examples: list[Example], steps: int, cfg: float) -> Callable[..., Network]:
    """One batch from the stock pipeline with UniPC, as the authors evaluate."""
    stock.scheduler = diffusers.UniPCMultistepScheduler.from_config(stock.scheduler.config)
    stock.set_progress_bar_config(disable=True)
    prompts, conditions = [e.prompt for e in examples], [Image.fromarray(e.c) for e in examples]
    return partial(stock, prompts, conditions, num_inference_steps=steps, guidance_scale=cfg)
