"""Stable Diffusion 1.5, with the UNet run in two halves.

A ControlNet adds only to the skip connections and the middle block's output. So the UNet's
encoder depends on neither the condition nor the trained weights: it runs once for each x_t,
without gradients, and the four passes of Eq. 7 share it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cpo.backbones import base_models, files
from cpo.backbones.base import Backbone, Defaults, Noisy, Published, repeated
from cpo.backbones.files import Weights
from cpo.errors import require
from cpo.runtime.hub import Network
from cpo.settings import Json, ModelOptions

# Entries of a UNet's config that ask for class labels, a distilled guidance scale, or other text or latents than ours.
OTHER_INPUTS = ("class_embed_type", "num_class_embeds", "time_cond_proj_dim", "encoder_hid_dim", "center_input_sample")


def run_block(block: Network, h: Tensor, time: Tensor, text: Tensor, **more: Any) -> Any:
    attention = {"encoder_hidden_states": text} if getattr(block, "has_cross_attention", False) else {}
    return block(hidden_states=h, temb=time, **attention, **more)


def encoder(net: Network, x_t: Tensor, time: Tensor, text: Tensor, hint: Tensor | None = None) -> list[Tensor]:
    """The half that the UNet and a ControlNet have in common: [*skips, middle]."""
    h = net.conv_in(x_t.to(text.dtype))
    h = h if hint is None else h + hint
    skips = [h]
    for block in net.down_blocks:
        h, outputs = run_block(block, h, time, text)
        skips += outputs
    return [*skips, run_block(net.mid_block, h, time, text)]


def decoder(unet: Network, time: Tensor, features: list[Tensor], text: Tensor) -> Tensor:
    *skips, h = features
    for block in unet.up_blocks:
        skips, inputs = skips[: -len(block.resnets)], skips[-len(block.resnets) :]
        h = run_block(block, h, time, text, res_hidden_states_tuple=tuple(inputs))
    return unet.conv_out(unet.conv_act(unet.conv_norm_out(h)))


class StableDiffusion(Backbone):
    """A UNet that predicts noise, sampled with UniPC."""

    half = torch.float16
    components: tuple[str, ...] = ("unet", "vae", "text_encoder")
    controlnet_class = "ControlNetModel"
    blocks = ("ResnetBlock2D", "Transformer2DModel")
    sampler = "UniPC"
    has_miniature = True
    has_fixed_text = True
    added_input: str | None = None  # What joins the time embedding, by diffusers' name.
    text_parts = 1  # How many tensors `text` gives. The first is attended to.

    @staticmethod
    def preset(task: Published) -> Defaults:
        return Defaults(
            base_model="stable-diffusion-v1-5/stable-diffusion-v1-5",
            resolution=512,
            guidance=7.5,
            plain=task["plain"],
            start=task["start"],
            released=task["released"],
            table_9=True,
        )

    def __init__(self, s: ModelOptions, device: torch.device) -> None:
        import diffusers
        import transformers

        super().__init__(s, device)
        self.solver: Network = diffusers.UniPCMultistepScheduler.from_config(self.noise_schedule())
        self.alpha_bar = self.solver.alphas_cumprod.to(device)
        self.denoiser = unet = self.component(diffusers.UNet2DConditionModel, "unet")
        self.check_inputs(unet)
        self.text_encoder = self.component(transformers.CLIPTextModel, "text_encoder")
        self.tokenizer = transformers.CLIPTokenizer.from_pretrained(self.folder("tokenizer"))
        self.text_tokens = self.tokenizer.model_max_length
        multiple = self.vae_scale * 2**unet.num_upsamplers
        require(s.resolution % multiple == 0, f"--resolution must be a multiple of {multiple} for this model.")

    def noise_schedule(self) -> Json:
        """The scheduler's config. Eq. 1 and the sampler need a model that predicts noise on a schedule of betas."""
        import diffusers

        config: Json = diffusers.UniPCMultistepScheduler.load_config(self.folder("scheduler"))
        base, prediction = f"--base-model {self.s.base_model}", config.get("prediction_type", "epsilon")
        require(prediction == "epsilon", f"{base} has the prediction type {prediction}. {base_models.PREDICT_NOISE}")
        require(
            config.get("beta_schedule") or config.get("trained_betas"),
            f"{base} has another kind of noise schedule ({config.get('_class_name')}). {base_models.PREDICT_NOISE}",
        )
        return config

    def check_inputs(self, unet: Network) -> None:
        """Refuse a UNet that takes more than this backbone gives it."""
        base, config, channels = f"--base-model {self.s.base_model}", unet.config, self.latent_shape[0]
        require(
            config.in_channels == channels,
            f"{base} takes {config.in_channels} input channels, not the latents' {channels}, as models for inpainting "
            "and editing do. Choose a text-to-image model.",
        )
        require(
            config.addition_embed_type == self.added_input,
            f"{base} is not built like --backbone {self.s.backbone}: its addition_embed_type is "
            f"{config.addition_embed_type}. Check both flags.",
        )
        for entry in OTHER_INPUTS:
            require(not config[entry], f"{base} needs a further input ({entry} in its UNet's config). Choose another.")

    def controlnet_needs(self, config: Json) -> Json:
        unet, stages = self.denoiser.config, config.get("conditioning_embedding_out_channels", ())
        require(2 ** (len(stages) - 1) == self.vae_scale, "it does not shrink conditions to the latents' size")
        require(config.get("controlnet_conditioning_channel_order", "rgb") == "rgb", "it takes BGR conditions")
        keys = ("in_channels", "layers_per_block", "cross_attention_dim", "addition_embed_type")
        same = {key: unet[key] for key in keys}
        return same | {"block_out_channels": list(unet.block_out_channels)}

    def new_controlnet(self) -> tuple[Json, Weights]:
        unrounded = self.files.load(type(self.denoiser), "unet", torch.float32)
        return files.copy_of_encoder(unrounded, self.vae_scale, self.s.seed)

    def controlnet_from_file(self, weights: Weights) -> tuple[Json, Weights]:
        return files.controlnet_for(self.denoiser, weights)

    def build_controlnet(self, config: Json, weights: Weights) -> Network:
        require("dino.conv_out.weight" not in weights, "it has a DINOv2 adapter, so use --backbone dinov2")
        require(
            "task_embedding" not in weights, "it is a Union ControlNet, which needs to be told the condition's type"
        )
        first = weights.get("controlnet_cond_embedding.conv_in.weight")
        channels = 3 if first is None else first.shape[1]
        require(channels == 3, f"it takes {channels}-channel conditions, and ours are RGB images")
        return super().build_controlnet(config, weights)

    def cuts(self, prompt: str) -> bool:
        return len(self.tokenizer(prompt, verbose=False).input_ids) > self.text_tokens

    def tokens(self, tokenizer: Network, prompts: list[str]) -> Tensor:
        ids = tokenizer(prompts, padding="max_length", truncation=True, return_tensors="pt").input_ids
        return ids.to(self.device, non_blocking=True)

    @torch.no_grad()
    def text(self, prompts: list[str]) -> list[Tensor]:
        return [self.text_encoder(self.tokens(self.tokenizer, prompts)).last_hidden_state]

    def negative_text(self) -> list[Tensor]:
        return self.text([self.s.negative_prompt])

    def embed_time(self, net: Network, t: Tensor, text: list[Tensor]) -> Tensor:
        return net.time_embedding(net.time_proj(t).to(self.dtype))

    def timesteps(self, uniform: Tensor) -> Tensor:
        return (uniform * len(self.alpha_bar)).long()

    def scales(self, t: Tensor) -> tuple[Tensor, Tensor]:
        alpha_bar = self.alpha_bar[t][:, None, None, None]
        return alpha_bar.sqrt(), (1 - alpha_bar).sqrt()

    def noisy(self, x0: Tensor, noise: Tensor, t: Tensor, text: list[Tensor]) -> Noisy:
        signal, sigma = self.scales(t)
        return self.run_unet_encoder(signal * x0 + sigma * noise, t, noise, text)

    def run_encoder(
        self, net: Network, x_t: Tensor, t: Tensor, text: list[Tensor], hint: Tensor | None, is_doubled: bool
    ) -> list[Tensor]:
        """[time, *skips, middle]. CFG's doubled batch is the same in both halves until the text comes in.

        So its first half runs alone that far. The earlier skips then have only that half.
        """
        if is_doubled:
            x_t, t = x_t[: len(x_t) // 2], t[:1]
        time = self.embed_time(net, t, text)
        return [time, *encoder(net, x_t, time, text[0], hint)]

    @torch.no_grad()
    def run_unet_encoder(
        self, x_t: Tensor, t: Tensor, target: Tensor, text: list[Tensor], is_doubled: bool = False
    ) -> Noisy:
        features = self.run_encoder(self.denoiser, x_t, t, text, None, is_doubled)
        return Noisy(x_t, t, target, [*text, *(repeated(h, len(x_t)) for h in features)])

    def hint(self, controlnet: Network, conditions: Tensor) -> Tensor:
        with self.autocast(controlnet):
            return controlnet.controlnet_cond_embedding(conditions.to(self.dtype, memory_format=self.layout))

    def predict(self, controlnet: Network, noisy: Noisy, hint: Tensor, scale: float = 1.0) -> Tensor:
        text = noisy.context[: self.text_parts]
        time, *features = noisy.context[self.text_parts :]
        with self.autocast(controlnet):
            _, *outputs = self.run_encoder(controlnet, noisy.x_t, noisy.t, text, hint, len(hint) < len(noisy.x_t))
            zero_convs = [*controlnet.controlnet_down_blocks, controlnet.controlnet_mid_block]
            controls = (repeated(conv(h), len(time)) for conv, h in zip(zero_convs, outputs, strict=True))
            steered = [h.add(control, alpha=scale) for h, control in zip(features, controls, strict=True)]
        return decoder(self.denoiser, time, steered, text[0]).float()

    def predict_uncontrolled(self, controlnet: Network, noisy: Noisy, hint: Tensor) -> Tensor:
        time, *features = noisy.context[self.text_parts :]
        return decoder(self.denoiser, time, features, noisy.context[0]).float()

    def predict_sides(self, controlnet: Network, noisy: Noisy, hint: Tensor) -> Sequence[Tensor]:
        """CFG's unprompted and prompted estimates. `noisy` holds the batch twice, in that order."""
        scale, half = self.s.control_scale, len(noisy.x_t) // 2
        if self.s.control_side == "both":
            return self.predict(controlnet, noisy, hint, scale).chunk(2)
        unprompted = self.predict_uncontrolled(controlnet, noisy.rows(slice(half)), hint)
        return unprompted, self.predict(controlnet, noisy.rows(slice(half, None)), hint, scale)

    def denoise(self, controlnet: Network, x: Tensor, hint: Tensor, prompts: list[str], cfg: float) -> Tensor:
        from cpo.backbones.layers import can_double

        text = self.text(prompts)
        runs_once = cfg != 1 and not self.added_input and can_double(self.denoiser) and can_double(controlnet)
        if cfg != 1:  # Classifier-free guidance: the batch twice, first with the negative prompt.
            sides = zip(self.negative_text(), text, strict=True)
            text = [torch.cat([negative.expand_as(positive), positive]) for negative, positive in sides]
            hint = hint if runs_once or self.s.control_side == "prompted" else torch.cat([hint, hint])
        self.solver.set_timesteps(self.s.sampler_steps)
        self.solver.sigmas = self.solver.sigmas.to(self.device, non_blocking=True)  # Once, not at every step.
        for t in self.solver.timesteps.tolist():
            x_t = x if cfg == 1 else torch.cat([x, x])
            noisy = self.run_unet_encoder(x_t, torch.full((len(x_t),), t, device=self.device), x_t, text, runs_once)
            if cfg == 1:
                prediction = self.predict(controlnet, noisy, hint, self.s.control_scale)
            else:
                unprompted, prompted = self.predict_sides(controlnet, noisy, hint)
                prediction = unprompted + cfg * (prompted - unprompted)
            x = self.solver.step(prediction, t, x).prev_sample
        return x
