"""All of CPO, on stock diffusers and loss.py: curate triplets, train a Canny ControlNet, and score it.

    python examples/one_file.py              the miniature and its drawings, on a laptop
    python examples/one_file.py my_photos    a folder of JPEG or PNG files, where 001.txt may caption 001.jpg

For Stable Diffusion, change BASE_MODEL and CONTROLNET. The resolution, the micro-batch and the learning rate follow
from the models. That takes a GPU, and has never been run on the real weights.
"""

import copy
import io
import random
import sys
from pathlib import Path
from typing import NamedTuple

import kornia
import pyarrow.parquet
import torch
from diffusers import ControlNetModel, UniPCMultistepScheduler
from diffusers import StableDiffusionControlNetPipeline as Pipeline
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import to_tensor

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import loss  # noqa: E402

MINIATURE = ROOT / "cpo/miniature/weights"
BASE_MODEL = MINIATURE / "stable-diffusion"  # Or "stable-diffusion-v1-5/stable-diffusion-v1-5".
CONTROLNET = MINIATURE / "controlnet-canny"  # Or "lllyasviel/control_v11p_sd15_canny".

STEPS, BATCH_SIZE = 100, 16
REG_WEIGHT = 0.05  # λ in Eq. 11.
SAMPLING = {"num_inference_steps": 10, "guidance_scale": 2.0}  # The paper has 20 and 7.5 for Stable Diffusion.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Triplets(NamedTuple):
    """A micro-batch. The images and both conditions are (B, 3, H, W) in [0, 1]."""

    images: Tensor
    prompts: list[str]
    winners: Tensor  # c^w: each image's own edges.
    losers: Tensor  # c^l: the edges that the model drew when it was asked for c^w.


class Noisy(NamedTuple):
    """A noised latent, with the timestep and the noise that made it."""

    x_t: Tensor
    t: Tensor
    epsilon: Tensor


def edges(images: Tensor) -> Tensor:
    """The detector, R."""
    _, is_edge = kornia.filters.canny(images, 0.1, 0.2)
    return is_edge.expand_as(images)


def curate(pipe: Pipeline, examples: list[tuple[Tensor, str]], micro_batch: int) -> list[Triplets]:
    """Section 3.2: one generation makes a triplet, and nothing has to be ranked."""
    noise = torch.Generator().manual_seed(0)
    triplets = []
    for start in range(0, len(examples), micro_batch):
        pictures, prompts = zip(*examples[start : start + micro_batch], strict=True)
        images = torch.stack(pictures).to(DEVICE)
        winners = edges(images)
        generated = pipe(list(prompts), winners, generator=noise, output_type="pt", **SAMPLING).images
        triplets.append(Triplets(images, list(prompts), winners, losers=edges(generated)))
    return triplets


def score(triplets: list[Triplets]) -> float:
    """F1, in percent, of the edges that were drawn against those that were asked for."""
    asked = torch.cat([batch.winners for batch in triplets]).flatten(1)
    drawn = torch.cat([batch.losers for batch in triplets]).flatten(1)
    return (200 * (asked * drawn).sum(1) / (asked + drawn).sum(1)).nanmean().item()


@torch.no_grad()
def encode(pipe: Pipeline, batch: Triplets) -> tuple[Tensor, Tensor]:
    """The images' latents, x_0, and the prompts' embeddings."""
    x_0 = pipe.vae.encode(2 * batch.images - 1).latent_dist.sample() * pipe.vae.config.scaling_factor
    text, _ = pipe.encode_prompt(batch.prompts, DEVICE, 1, do_classifier_free_guidance=False)
    return x_0, text


def add_noise(pipe: Pipeline, x_0: Tensor) -> Noisy:
    """Eq. 1, at a random timestep."""
    t = torch.randint(pipe.scheduler.config.num_train_timesteps, (len(x_0),), device=DEVICE)
    epsilon = torch.randn(x_0.shape, device=DEVICE)
    alpha_bar = pipe.scheduler.alphas_cumprod.to(DEVICE)[t, None, None, None]
    return Noisy(alpha_bar.sqrt() * x_0 + (1 - alpha_bar).sqrt() * epsilon, t, epsilon)


def error(pipe: Pipeline, controlnet: ControlNetModel, noisy: Noisy, text: Tensor, condition: Tensor) -> Tensor:
    """e(c) = ‖ε − ε(x_t, c, t)‖². The ControlNet reads the condition, and its outputs steer the frozen UNet."""
    x_t, t, epsilon = noisy
    down, middle = controlnet(x_t, t, text, condition, return_dict=False)
    prediction = pipe.unet(x_t, t, text, down_block_additional_residuals=down, mid_block_additional_residual=middle)
    return loss.denoising_error(epsilon, prediction.sample)


def difference(pipe: Pipeline, controlnet: ControlNetModel, noisy: Noisy, text: Tensor, batch: Triplets) -> Tensor:
    """Eq. 8: d = e(c^w) − e(c^l). Both errors share one image and one noise, which is why CPO's variance is low."""
    e_w = error(pipe, controlnet, noisy, text, batch.winners)
    e_l = error(pipe, controlnet, noisy, text, batch.losers)
    return loss.difference(e_w, e_l)


def cpo(pipe: Pipeline, reference: ControlNetModel, batch: Triplets, alpha: float, margin: float) -> Tensor:
    """Eqs. 10 and 11: one loss for each triplet."""
    x_0, text = encode(pipe, batch)
    noisy = add_noise(pipe, x_0)
    d_ref = difference(pipe, reference, noisy, text, batch)
    d_theta = difference(pipe, pipe.controlnet, noisy, text, batch)
    pretrain = error(pipe, pipe.controlnet, add_noise(pipe, x_0), text, batch.winners)
    return loss.total_loss(loss.cpo_loss(d_theta, d_ref, alpha, margin), pretrain, REG_WEIGHT)


def train(pipe: Pipeline, triplets: list[Triplets], micro_batch: int) -> None:
    reference = copy.deepcopy(pipe.controlnet).requires_grad_(False)

    # α and the margin are in the units of d, so measure how large d is for this model.
    d_ref = []
    for batch in triplets:
        x_0, text = encode(pipe, batch)
        d_ref.append(difference(pipe, reference, add_noise(pipe, x_0), text, batch))
    alpha, margin = loss.automatic_scale(torch.cat(d_ref))
    print(f"Training with alpha = {alpha:.3g} and a margin of {margin:.3g}")

    # Wider layers need a lower learning rate: this is 1e-4 for the miniature, and 1e-5 for Stable Diffusion.
    learning_rate = 3.2e-3 / pipe.unet.config.block_out_channels[0]
    optimizer = torch.optim.AdamW(pipe.controlnet.parameters(), learning_rate)
    for step in range(1, STEPS + 1):
        for batch in random.choices(triplets, k=BATCH_SIZE // micro_batch):
            losses = cpo(pipe, reference, batch, alpha, margin)
            (losses.sum() / BATCH_SIZE).backward()
        torch.nn.utils.clip_grad_norm_(pipe.controlnet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"Step {step} of {STEPS}")


def load_pipeline() -> Pipeline:
    """Only the ControlNet is left trainable."""
    controlnet = ControlNetModel.from_pretrained(CONTROLNET)
    pipe = Pipeline.from_pretrained(BASE_MODEL, controlnet=controlnet, safety_checker=None).to(DEVICE)
    pipe.scheduler = UniPCMultistepScheduler.from_config(pipe.scheduler.config)
    pipe.unet.requires_grad_(False)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def load_examples(folder: str | None, resolution: int) -> list[tuple[Tensor, str]]:
    """Square images with their prompts: the folder's, or else 128 drawings that come with the miniature."""

    def read(file: Path | io.BytesIO) -> Tensor:
        upright = ImageOps.exif_transpose(Image.open(file))
        return to_tensor(ImageOps.fit(upright.convert("RGB"), (resolution, resolution)))

    if folder is None:
        rows = pyarrow.parquet.read_table(MINIATURE / "pairs/pose/cpo-0/train-000000.parquet").to_pylist()
        return [(read(io.BytesIO(row["image"]["bytes"])), row["prompt"]) for row in rows]
    captions = {file.stem: file.read_text("utf-8").strip() for file in Path(folder).glob("*.txt")}
    files = sorted(file for file in Path(folder).iterdir() if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    return [(read(file), captions.get(file.stem, "")) for file in files]


def main(folder: str | None = None) -> None:
    random.seed(0)
    torch.manual_seed(0)
    pipe = load_pipeline()
    resolution = pipe.unet.config.sample_size * pipe.vae_scale_factor
    micro_batch = BATCH_SIZE if resolution <= 128 else 1

    examples = load_examples(folder, resolution)
    if len(examples) < 4:
        sys.exit(f"{folder} has {len(examples)} JPEG or PNG files. Give a folder of a hundred or more.")
    random.shuffle(examples)
    held_out, training = examples[: len(examples) // 4], examples[len(examples) // 4 :]

    before = score(curate(pipe, held_out, micro_batch))
    print(f"Curating {len(training)} triplets")
    train(pipe, curate(pipe, training, micro_batch), micro_batch)
    after = score(curate(pipe, held_out, micro_batch))

    pipe.controlnet.save_pretrained("runs/one_file/controlnet")
    print(f"Edge F1 on {len(held_out)} held-out images: {before:.1f} before, {after:.1f} after")
    print("The ControlNet is in runs/one_file/controlnet")


if __name__ == "__main__":
    main(*sys.argv[1:])
