"""Train the miniature's frozen models from nothing: VAE, CLIP, UNet and three detectors."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor, nn
from tqdm import trange

from cpo.images import standardise
from cpo.miniature import scenes
from cpo.miniature.corpus import Corpus
from cpo.runtime.hub import Network
from cpo.tasks.keypoint_net import STRIDE, KeypointNet

TOKENS = 16


def smudge(images: Tensor) -> Tensor:
    """Blur, tint and speckle, so that detectors cope with generated pictures."""
    blurred = F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    images = images.lerp(blurred, torch.rand(len(images), 1, 1, 1))
    blotches = F.interpolate(torch.randn(len(images), 3, 16, 16), scale_factor=4, mode="bilinear")
    return images + 0.05 * torch.rand(len(images), 1, 1, 1) * blotches + 0.03 * torch.randn(len(images), 3, 1, 1)


def fit(
    model: nn.Module, loss: Callable[[Tensor], Tensor], count: int, steps: int, batch_size: int, lr: float, out: Path
) -> None:
    """Minimise loss(indices below count), resuming from OUT.pt. Muon needs far fewer steps than Adam alone."""
    work = out.with_suffix(".pt")
    hidden = [p for p in model.parameters() if p.ndim > 1 and min(len(p), p[0].numel()) >= 16]
    matrices = [p.detach().view(len(p), -1) for p in hidden]  # Muon takes only 2-D tensors.
    others = [p for p in model.parameters() if not any(p is q for q in hidden)]
    optimizers = [
        torch.optim.Muon(matrices, lr, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr, betas=(0.9, 0.99), weight_decay=0, fused=True),
    ]
    parts: list[nn.Module | torch.optim.Optimizer] = [model, *optimizers]
    first, states = torch.load(work) if work.exists() else (0, [])
    for part, state in zip(parts, states, strict=False):
        part.load_state_dict(state)
    model.train()
    for step in (bar := trange(first, steps, desc=work.stem, mininterval=20)):
        torch.manual_seed(step)
        value = loss(torch.randint(count, (batch_size,)))
        model.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for matrix, p in zip(matrices, hidden, strict=True):
            matrix.grad = None if p.grad is None else p.grad.reshape_as(matrix)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 50, 1, 1.5 * (1 - step / steps))
            optimizer.step()
        bar.set_postfix(loss=value.item(), refresh=False)
        if (step + 1) % 250 == 0:
            torch.save((step + 1, [part.state_dict() for part in parts]), work.with_suffix(".partial"))
            work.with_suffix(".partial").replace(work)
    model.eval()


def vae(corpus: Corpus, out: Path) -> Network:
    model = diffusers.AutoencoderKL(
        block_out_channels=(16, 32, 32),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=4,
        mid_block_add_attention=False,
        sample_size=scenes.SIZE,
    )

    @torch.compile
    def reconstruction(x: Tensor) -> Tensor:
        # The mean plus a little noise: training on posterior samples loses a colour axis.
        with torch.autocast("cpu"):
            z = model.quant_conv(model.encoder(x))[:, :4].float()
            error = model.decoder(model.post_quant_conv(z + 0.08 * torch.randn_like(z))).float() - x
        moments = z.mean((0, 2, 3)).square().mean() + (z.std((0, 2, 3)) - 1).square().mean()
        return error.square().mean() + 0.1 * error.abs().mean() + 0.01 * moments

    fit(model, lambda indices: reconstruction(2 * corpus.pixels(indices) - 1), len(corpus), 3500, 12, 4e-3, out)
    with torch.no_grad():
        model.quant_conv.weight[4:], model.quant_conv.bias[4:] = 0, -10  # A narrow posterior, like SD's.
        spread = model.encode(2 * corpus.pixels(torch.arange(256)) - 1).latent_dist.mean.std()
    model.register_to_config(scaling_factor=round(1 / spread.item(), 4))
    return model


def tokenizer(corpus: Corpus) -> transformers.CLIPTokenizer:
    """CLIP's byte-level vocabulary, which spells any text, with merges for the captions' words."""
    trained = transformers.CLIPTokenizer().train_new_from_iterator(corpus.prompts[:2000], vocab_size=1000)
    merges = [tuple(pair) for pair in json.loads(trained.backend_tokenizer.to_str())["model"]["merges"]]
    letters = sorted(ByteLevel.alphabet())
    words = [*letters, *(letter + "</w>" for letter in letters), *dict.fromkeys(map("".join, merges))]
    vocab = {word: index for index, word in enumerate([*words, "<|startoftext|>", "<|endoftext|>"])}
    return transformers.CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=TOKENS)


def clip(corpus: Corpus, out: Path) -> None:
    words = tokenizer(corpus)
    tower = {"num_hidden_layers": 2, "num_attention_heads": 2, "projection_dim": 32}
    special = {f"{name}_token_id": getattr(words, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    text = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": len(words), "max_position_embeddings": TOKENS}
    vision = {"hidden_size": 64, "intermediate_size": 128, "image_size": scenes.SIZE, "patch_size": 8}
    config = transformers.CLIPConfig(
        text_config=tower | text | special, vision_config=tower | vision, projection_dim=32
    )
    model = transformers.CLIPModel(config)
    ids = words(corpus.prompts, padding="max_length", truncation=True, return_tensors="pt").input_ids

    def loss(indices: Tensor) -> Tensor:
        return model(input_ids=ids[indices], pixel_values=2 * corpus.pixels(indices) - 1, return_loss=True).loss

    fit(model, loss, len(corpus), 1500, 64, 2e-3, out)
    processor = transformers.CLIPImageProcessor(
        size={"shortest_edge": scenes.SIZE}, crop_size=scenes.SIZE, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    for part in (model, words, processor):
        part.save_pretrained(out)


def stable_diffusion(corpus: Corpus, out: Path) -> None:
    """The UNet, saved as a Stable Diffusion folder with the VAE and the text tower of the CLIP beside `out`."""
    autoencoder = vae(corpus, out.with_name("vae"))
    torch.manual_seed(0)
    text_encoder = transformers.CLIPTextModel.from_pretrained(out.with_name("clip"))
    words = transformers.CLIPTokenizer.from_pretrained(out.with_name("clip"))
    scheduler = diffusers.DDPMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1, clip_sample=False
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 64, 64),
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        layers_per_block=1,
        cross_attention_dim=32,
        attention_head_dim=4,
        norm_num_groups=8,
    )
    with torch.no_grad():
        chunks = torch.arange(len(corpus)).split(64)
        latents = torch.cat([autoencoder.encode(2 * corpus.pixels(chunk) - 1).latent_dist.mean for chunk in chunks])
        latents *= autoencoder.config.scaling_factor
        ids = words([*corpus.prompts, ""], padding="max_length", truncation=True, return_tensors="pt").input_ids
        texts = torch.cat([text_encoder(chunk).last_hidden_state for chunk in ids.split(1024)])
    predict = torch.compile(unet)

    def loss(indices: Tensor) -> Tensor:
        noise, t = torch.randn(len(indices), 4, 16, 16), torch.randint(1000, (len(indices),))
        text = texts[indices.where(torch.rand(len(indices)) > 0.15, len(corpus))]  # Empty prompts, for guidance.
        with torch.autocast("cpu"):
            prediction = predict(scheduler.add_noise(latents[indices], noise, t), t, text).sample
        return F.mse_loss(prediction.float(), noise)

    fit(unet, loss, len(corpus), 12_000, 64, 3e-3, out)
    pipeline = diffusers.StableDiffusionPipeline(
        autoencoder, text_encoder, words, unet, scheduler, None, None, requires_safety_checker=False
    )
    unet.half()  # For the package's size.
    pipeline.save_pretrained(out)


def pose_detector(corpus: Corpus, out: Path) -> None:
    model = KeypointNet()
    rng = np.random.default_rng(0)
    layouts = [replace(scenes.random_layout(rng), joints=np.zeros((0, 2))) for _ in range(4096)]
    empty = torch.from_numpy(np.array([scenes.paint(layout, scenes.random_look(rng))[0] for layout in layouts]))
    centres = torch.arange(scenes.SIZE // STRIDE) + 0.5

    def loss(indices: Tensor) -> Tensor:
        nobody = empty[torch.randint(len(empty), (2,))].permute(0, 3, 1, 2) / 255
        logit, dx, dy = model(smudge(torch.cat([corpus.pixels(indices), nobody]))).unbind(2)
        x, y = (corpus.labels["keypoints"][indices, 0, :, :2, None, None].float() / STRIDE).unbind(2)
        to_x, to_y = x - centres, y - centres[:, None]
        near = (-(to_x**2 + to_y**2) / 2).exp()
        presence = F.binary_cross_entropy_with_logits(logit, torch.cat([near, 0 * near[:2]]))
        return 10 * presence + (near**2 * ((dx[:-2] - to_x).abs() + (dy[:-2] - to_y).abs())).sum() / (near**2).sum()

    fit(model, loss, len(corpus), 3000, 30, 4e-3, out)
    model.save_pretrained(out)


def fit_segmenter(model: transformers.PreTrainedModel, corpus: Corpus, out: Path) -> None:
    def loss(indices: Tensor) -> Tensor:
        logits = model(standardise(smudge(corpus.pixels(indices)))).logits
        logits = F.interpolate(logits, scenes.SIZE, mode="bilinear")
        return F.cross_entropy(logits, corpus.labels["seg_map"][indices].long() - 1)

    fit(model, loss, len(corpus), 2500, 16, 4e-3, out)
    model.save_pretrained(out)


def segmenter(corpus: Corpus, out: Path) -> None:
    """Makes losers and gives rewards."""
    backbone = transformers.ResNetConfig(
        embedding_size=32, hidden_sizes=[32, 48, 64], depths=[1, 1, 1], layer_type="basic", out_indices=[1, 2, 3]
    )
    config = transformers.UperNetConfig(
        backbone_config=backbone, hidden_size=32, pool_scales=[1, 2], use_auxiliary_head=False, num_labels=17
    )
    fit_segmenter(transformers.UperNetForSemanticSegmentation(config), corpus, out)


def judge(corpus: Corpus, out: Path) -> None:
    """Only ever scores. Another architecture, so that the two segmenters share few blind spots."""
    config = transformers.SegformerConfig(
        num_encoder_blocks=3,
        depths=[1, 1, 1],
        hidden_sizes=[24, 48, 64],
        patch_sizes=[7, 5, 3],
        strides=[4, 2, 2],
        sr_ratios=[4, 2, 1],
        num_attention_heads=[1, 2, 2],
        mlp_ratios=[2, 2, 2],
        decoder_hidden_size=48,
        drop_path_rate=0.0,
        classifier_dropout_prob=0.0,
        num_labels=17,
    )
    fit_segmenter(transformers.SegformerForSemanticSegmentation(config), corpus, out)
