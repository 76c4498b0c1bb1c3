"""Stable Diffusion XL: SD1.5's passes, with a second text encoder whose summary joins the time embedding."""

import torch
from torch import Tensor

from cpo.backbones.base import Defaults, Published
from cpo.backbones.stable_diffusion import StableDiffusion
from cpo.errors import require
from cpo.runtime.hub import Network
from cpo.settings import ModelOptions

CONTROLNETS = {"canny": "diffusers/controlnet-canny-sdxl-1.0", "depth": "diffusers/controlnet-depth-sdxl-1.0"}


class StableDiffusionXL(StableDiffusion):
    """SD1.5's code, with SDXL's prompt encoding and time embedding."""

    components = ("unet", "vae", "text_encoder", "text_encoder_2")
    blocks = ("ResnetBlock2D", "BasicTransformerBlock")
    has_miniature = False
    vae_overflows = True
    added_input = "text_time"
    text_parts = 2

    @staticmethod
    def preset(task: Published) -> Defaults:
        controlnet = CONTROLNETS.get(task["task"], "")
        return Defaults(
            base_model="stabilityai/stable-diffusion-xl-base-1.0",
            resolution=1024,
            guidance=5.0,
            plain=controlnet,
            start=controlnet,
            sampling_batch=4,
        )

    def __init__(self, s: ModelOptions, device: torch.device) -> None:
        import transformers

        super().__init__(s, device)
        require(not self.vae.config.latents_mean, f"{s.base_model} scales its latents unlike SDXL. Choose another.")
        self.text_encoder_2 = self.component(transformers.CLIPTextModelWithProjection, "text_encoder_2")
        self.tokenizer_2 = transformers.CLIPTokenizer.from_pretrained(self.folder("tokenizer_2"))
        # The original size, the crop's corner and the target size: an uncropped square, as in the stock pipeline.
        self.geometry = torch.tensor([s.resolution, s.resolution, 0, 0, s.resolution, s.resolution]).to(device)

    @torch.no_grad()
    def text(self, prompts: list[str]) -> list[Tensor]:
        """Both encoders' last layers but one, side by side, and the second's summary."""
        first = self.text_encoder(self.tokens(self.tokenizer, prompts), output_hidden_states=True)
        second = self.text_encoder_2(self.tokens(self.tokenizer_2, prompts), output_hidden_states=True)
        return [torch.cat([first.hidden_states[-2], second.hidden_states[-2]], -1), second.text_embeds]

    def negative_text(self) -> list[Tensor]:
        """SDXL was trained with zeros for no prompt."""
        text = super().negative_text()
        return text if self.s.negative_prompt else [torch.zeros_like(part) for part in text]

    def embed_time(self, net: Network, t: Tensor, text: list[Tensor]) -> Tensor:
        _, summary = text
        geometry = net.add_time_proj(self.geometry).flatten().to(self.dtype).expand(len(t), -1)
        return super().embed_time(net, t, text) + net.add_embedding(torch.cat([summary, geometry], 1))
