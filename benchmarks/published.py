"""The published recipe, written from its description on stock diffusers calls."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import diffusers
import torch
import torch.nn.functional as F
from diffusers.training_utils import EMAModel
from PIL import Image
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torchvision.transforms.functional import to_tensor


def load(base: Path, controlnet: Path, device: torch.device) -> Any:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    net = diffusers.ControlNetModel.from_pretrained(controlnet, dtype=dtype)
    return diffusers.StableDiffusionControlNetPipeline.from_pretrained(base, controlnet=net, dtype=dtype).to(device)


def trainer(
    base: Path, controlnet: Path, data: Path, size: int, batch_size: int, device: torch.device, logs: Path
) -> Callable[[], None]:
    """One step: VAE and text encoder; stock calls for the regulariser (B), the pair (2B) and the reference (2B);
    gradient checkpointing; two backward calls; clipping; default AdamW; diffusers' EMA."""
    stock, half = load(base, controlnet, device), device.type == "cuda"
    for frozen in (stock.vae, stock.unet, stock.text_encoder, reference := stock.controlnet):
        frozen.requires_grad_(False)
    policy = copy.deepcopy(reference).float().requires_grad_(True).train()
    policy.enable_gradient_checkpointing()
    stock.unet.enable_gradient_checkpointing()
    scheduler = diffusers.DDPMScheduler.from_config(stock.scheduler.config)
    optimizer, ema = torch.optim.AdamW(policy.parameters(), 1e-8), EMAModel(policy.parameters())
    scaler, board = torch.amp.GradScaler(device.type, enabled=half), SummaryWriter(str(logs))

    def collate(rows: list[dict[str, Any]]) -> tuple[list[str], list[Tensor]]:
        columns = (
            [row[key].convert("RGB").resize((size, size)) for row in rows] for key in ("image", "winner", "loser")
        )
        return [row["prompt"] for row in rows], [torch.stack(list(map(to_tensor, column))) for column in columns]

    rows = datasets.Dataset.from_parquet(str(data))
    endless = torch.utils.data.RandomSampler(rows, replacement=True, num_samples=10**9)
    options = {"collate_fn": collate, "num_workers": 4 * half, "pin_memory": half}  # A CPU run has no cores to spare.
    loader = iter(torch.utils.data.DataLoader(rows, batch_size, sampler=endless, **options))  # type: ignore[arg-type]

    def error(net: Any, x0: Tensor, noise: Tensor, t: Tensor, text: Tensor, condition: Tensor) -> Tensor:
        x_t = scheduler.add_noise(x0, noise, t)
        with torch.autocast(device.type, enabled=half):
            down, mid = net(x_t, t, text, condition, return_dict=False)
            output = stock.unet(x_t, t, text, down_block_additional_residuals=down, mid_block_additional_residual=mid)
        return F.mse_loss(output.sample.float(), noise.float(), reduction="none").mean((1, 2, 3))

    def step() -> None:
        prompts, tensors = next(loader)
        image, winner, loser = (tensor.to(device, stock.vae.dtype, non_blocking=True) for tensor in tensors)
        x0 = stock.vae.encode(2 * image - 1).latent_dist.sample() * stock.vae.config.scaling_factor
        text = stock.encode_prompt(prompts, device, 1, False)[0]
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
        for name, value in (("regulariser", regulariser), ("preference", preference)):
            board.add_scalar(name, value.item(), ema.optimization_step)

    return step


def sampler(
    base: Path, controlnet: Path, examples: list[Any], steps: int, cfg: float, device: torch.device
) -> Callable[[], object]:
    """One batch from the stock pipeline with UniPC, as the authors evaluate."""
    pipeline = load(base, controlnet, device)
    pipeline.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    prompts, conditions = [e.prompt for e in examples], [Image.fromarray(e.conditions[0]) for e in examples]
    return lambda: pipeline(prompts, conditions, num_inference_steps=steps, guidance_scale=cfg)
