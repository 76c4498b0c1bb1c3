"""FLUX.1-dev (Appendix G). The flow-matching error takes the place of the noise error."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cpo.backbones.base import Backbone, Defaults, Noisy, Published
from cpo.backbones.files import Weights
from cpo.errors import require
from cpo.runtime.hub import Network
from cpo.settings import Json, ModelOptions

TEXT_TOKENS = 512
TRAINING_GUIDANCE = 3.5  # The model takes the guidance scale as an input, in training too.
NEW_BLOCKS = 4  # Of each kind in a new ControlNet, as in the authors' code.


def pack(latents: Tensor) -> Tensor:
    """(B, C, H, W) to one token for each 2 x 2 patch."""
    return F.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


class Flux(Backbone):
    """A flow-matching transformer, whose conditions go through the VAE."""

    half = torch.bfloat16
    components = ("transformer", "vae", "text_encoder", "text_encoder_2")
    controlnet_class = "FluxControlNetModel"
    blocks = ("FluxTransformerBlock", "FluxSingleTransformerBlock")
    sampler = "FlowMatchEuler"
    has_sides = False
    has_fixed_text = True

    @staticmethod
    def preset(task: Published) -> Defaults:
        defaults = Defaults(
            base_model="black-forest-labs/FLUX.1-dev", resolution=1024, guidance=3.5, sampling_batch=2, table_9=True
        )
        if task["task"] == "lineart":
            defaults["plain"] = defaults["start"] = "promeai/FLUX.1-controlnet-lineart-promeai"
            defaults["released"] = "ucfzl/FLUX_Lineart_CPO"
        return defaults

    def __init__(self, s: ModelOptions, device: torch.device) -> None:
        import diffusers
        import transformers

        super().__init__(s, device)
        require(s.resolution % (2 * self.vae_scale) == 0, f"--resolution must be a multiple of {2 * self.vae_scale}.")
        require(not s.negative_prompt, "FLUX's distilled guidance has no negative prompt. Leave the flag out.")
        self.denoiser = self.component(diffusers.FluxTransformer2DModel, "transformer")
        self.clip = self.component(transformers.CLIPTextModel, "text_encoder")
        self.t5 = self.files.load(transformers.T5EncoderModel, "text_encoder_2", self.dtype).to(device)
        self.clip_tokenizer = transformers.CLIPTokenizer.from_pretrained(self.folder("tokenizer"))
        self.t5_tokenizer = transformers.T5Tokenizer.from_pretrained(self.folder("tokenizer_2"))
        self.text_tokens = TEXT_TOKENS
        self.solver: Network = diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(self.folder("scheduler"))
        self.training_timesteps = self.solver.timesteps.clone()
        side = torch.arange(self.latent_shape[-1] // 2.0, device=device)
        self.image_ids = F.pad(torch.cartesian_prod(side, side), (1, 0))

    def save_memory(self, controlnet: Network) -> None:
        """Also keep T5's 9 GB off the GPU between uses. Training needs both to fit 80 GB."""
        import accelerate

        super().save_memory(controlnet)
        accelerate.cpu_offload(self.t5.cpu(), self.device)

    def new_controlnet(self) -> tuple[Json, Weights]:
        import diffusers

        config = self.denoiser.config
        depth = {key: min(NEW_BLOCKS, config[key]) for key in ("num_layers", "num_single_layers")}
        heads = {key: config[key] for key in ("attention_head_dim", "num_attention_heads")}
        with torch.random.fork_rng(devices=[]):  # Every layer is then copied or zeroed.
            net = diffusers.FluxControlNetModel.from_transformer(self.denoiser, **depth, **heads)
        return json.loads(net.to_json_string()), net.state_dict()

    def controlnet_from_file(self, weights: Weights) -> tuple[Json, Weights]:
        def count(blocks: str) -> int:
            return len({key.split(".")[1] for key in weights if key.startswith(f"{blocks}.")})

        require("controlnet_x_embedder.weight" in weights, "it is no ControlNet for FLUX with diffusers' key names")
        config = {key: value for key, value in self.denoiser.config.items() if key != "out_channels"}
        config["num_layers"] = count("transformer_blocks")
        config["num_single_layers"] = count("single_transformer_blocks")
        config["guidance_embeds"] = any(".guidance_embedder." in key for key in weights)
        return config, weights

    def controlnet_needs(self, config: Json) -> Json:
        keys = ("in_channels", "attention_head_dim", "num_attention_heads", "joint_attention_dim")
        return {key: self.denoiser.config[key] for key in keys} | dict.fromkeys(
            ("num_mode", "conditioning_embedding_channels")  # Union and pixel-input ControlNets are not supported.
        )

    @torch.no_grad()
    def text(self, prompts: list[str]) -> list[Tensor]:
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        t5_ids = self.t5_tokenizer(prompts, max_length=TEXT_TOKENS, **options).input_ids
        clip_ids = self.clip_tokenizer(prompts, **options).input_ids
        tokens = self.t5(t5_ids.to(self.device, non_blocking=True)).last_hidden_state
        return [tokens, self.clip(clip_ids.to(self.device, non_blocking=True)).pooler_output]

    def cuts(self, prompt: str) -> bool:
        return len(self.t5_tokenizer(prompt, verbose=False).input_ids) > self.text_tokens

    def timesteps(self, uniform: Tensor) -> Tensor:
        """A logit-normal draw indexes the scheduler's timesteps, as in diffusers' training script."""
        count = len(self.training_timesteps)
        return self.training_timesteps[(torch.special.ndtri(uniform).sigmoid() * count).long().clamp_max(count - 1)]

    def scales(self, t: Tensor) -> tuple[Tensor, Tensor]:
        sigma = t[:, None, None, None] / 1000
        return torch.ones_like(sigma), sigma

    def noisy(self, x0: Tensor, noise: Tensor, t: Tensor, text: list[Tensor]) -> Noisy:
        _, sigma = self.scales(t)
        return Noisy((1 - sigma) * x0 + sigma * noise, t, noise - x0, [*text, torch.full_like(t, TRAINING_GUIDANCE)])

    def hint(self, controlnet: Network, conditions: Tensor) -> Tensor:
        return pack(self.encode(conditions, 0.0)).to(self.dtype)

    def predict(self, controlnet: Network, noisy: Noisy, hint: Tensor, scale: float = 1.0) -> Tensor:
        tokens, pooled, guidance = noisy.context

        def inputs(model: Network) -> Json:
            return {
                "hidden_states": pack(noisy.x_t).to(self.dtype),
                "timestep": noisy.t / 1000,
                "guidance": guidance if model.config.guidance_embeds else None,
                "encoder_hidden_states": tokens,
                "pooled_projections": pooled,
                "txt_ids": self.image_ids.new_zeros(tokens.shape[1], 3),
                "img_ids": self.image_ids,
                "return_dict": False,
            }

        with self.autocast(controlnet):
            double, single = controlnet(**inputs(controlnet), controlnet_cond=hint, conditioning_scale=scale)
        (velocity,) = self.denoiser(
            **inputs(self.denoiser), controlnet_block_samples=double, controlnet_single_block_samples=single
        )
        return F.pixel_shuffle(velocity.float().transpose(1, 2).unflatten(2, (-1, self.latent_shape[-1] // 2)), 2)

    def denoise(self, controlnet: Network, x: Tensor, hint: Tensor, prompts: list[str], cfg: float) -> Tensor:
        config, steps = self.solver.config, self.s.sampler_steps
        slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
        shift = config.base_shift + slope * (len(self.image_ids) - config.base_image_seq_len)
        self.solver.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=shift, device=self.device)
        self.solver.set_begin_index(0)  # Or it would search for its place, and wait for the GPU.
        context = [*self.text(prompts), torch.full((len(x),), float(cfg), device=self.device)]
        for t in self.solver.timesteps:
            velocity = self.predict(controlnet, Noisy(x, t.expand(len(x)), x, context), hint, self.s.control_scale)
            x = self.solver.step(velocity, t, x).prev_sample
        return x
