"""Stable Diffusion's real autoencoder at 512 px, against stock diffusers. It is a download of 335 MB."""

import functools
import shutil

import diffusers
import pytest
import torch
from helpers import CPU, common
from matplotlib.cbook import get_sample_data
from PIL import Image

from cpo import images, presets
from cpo.errors import UserError
from cpo.runtime import hub

pytestmark = pytest.mark.slow
# A processor without bfloat16 kernels takes about a quarter of an hour at 512 px. All are slow in float16.
BFLOAT16_SIDE = 512 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else 128


def decibels(found, expected):
    return -10 * (found.clamp(0, 1) - expected.clamp(0, 1)).square().mean().log10().item()


@pytest.fixture(scope="module")
def base(model, tmp_path_factory):
    """A small random model, whose VAE is the real one."""
    try:
        real = hub.pretrained(diffusers.AutoencoderKL, "stabilityai/sd-vae-ft-mse")
    except UserError:
        pytest.skip("stabilityai/sd-vae-ft-mse could not be downloaded")
    folder = tmp_path_factory.mktemp("real_vae") / "base"
    shutil.copytree(model("sd"), folder, ignore=shutil.ignore_patterns("vae"))
    real.save_pretrained(folder / "vae")
    yield folder
    shutil.rmtree(folder)


@functools.cache
def stock(base, side):
    """A photograph, the posterior's noise, and stock diffusers' latents and reconstruction in float32."""
    photograph = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).crop((0, 0, 512, 512))
    picture = images.to_tensor([images.squash(photograph, side)], CPU).contiguous()
    vae, seed = diffusers.AutoencoderKL.from_pretrained(base / "vae"), torch.Generator().manual_seed
    with torch.no_grad():
        latents = vae.encode(2 * picture - 1).latent_dist.sample(seed(0))
        decoded = vae.decode(latents).sample / 2 + 0.5
    return picture, torch.randn(latents.shape, generator=seed(0)), 0.18215 * latents, decoded


@pytest.mark.parametrize(
    ("precision", "side", "error", "agreement"),
    [("float32", 512, 3e-4, 80), ("bfloat16", BFLOAT16_SIDE, 0.05, 40), ("float16", 128, 0.01, 55)],
)
def test_encoding_and_decoding(base, precision, side, error, agreement):
    picture, noise, latents, decoded = stock(base, side)
    backbone = presets.backbone(common("canny", base_model=str(base), precision=precision, resolution=side), CPU)
    assert backbone.vae.dtype == getattr(torch, precision)
    x_0 = backbone.encode(picture, noise)
    ours = backbone.decode(x_0)
    assert (x_0 - latents).norm() < error * latents.norm() and 0.7 < x_0.std() < 1.3
    assert decibels(ours, decoded) > agreement
    assert decibels(ours, picture) > max(20, decibels(decoded, picture) - 0.1)
