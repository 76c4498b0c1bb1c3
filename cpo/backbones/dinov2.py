"""The paper's DINOv2 variant (Tables 4 and 5): a stock ControlNet with a second look at the condition."""

import json
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

from cpo.backbones.base import Defaults, Published
from cpo.backbones.files import Weights
from cpo.backbones.stable_diffusion import StableDiffusion
from cpo.runtime import hub
from cpo.runtime.hub import Network
from cpo.settings import Json

# Newer transformers renamed these layers. Files keep the released names, so any version reads them.
RELEASED_NAMES = {
    ".attention.q_proj.": ".attention.attention.query.",
    ".attention.k_proj.": ".attention.attention.key.",
    ".attention.v_proj.": ".attention.attention.value.",
    ".attention.o_proj.": ".attention.output.dense.",
}


def released(key: str) -> str:
    for ours, theirs in RELEASED_NAMES.items():
        key = key.replace(ours, theirs)
    return key


class Adapter(nn.Module):
    """One DINOv2 patch for each latent pixel, through a linear layer that starts at zero."""

    def __init__(self, model: Network, channels: int, resize: str) -> None:
        super().__init__()
        self.model, self.resize = model.requires_grad_(True), resize
        self.model.embeddings.mask_token.requires_grad_(False)
        self.conv_out = nn.Linear(model.config.hidden_size, channels)
        nn.init.zeros_(self.conv_out.weight)
        nn.init.zeros_(self.conv_out.bias)

    def add_to(self, _: nn.Module, inputs: tuple[Tensor], embedding: Tensor) -> Tensor:
        """A forward hook on the ControlNet's own condition embedding."""
        grid = embedding.shape[-2:]
        size = [side * self.model.config.patch_size for side in grid]
        enlarged = F.interpolate(inputs[0], size, mode=self.resize, align_corners=self.resize == "bicubic" or None)
        patches = self.model(2 * enlarged - 1).last_hidden_state[:, 1:]
        return embedding + self.conv_out(patches).unflatten(1, grid).permute(0, 3, 1, 2)


class DinoStableDiffusion(StableDiffusion):
    """SD1.5, whose ControlNets carry an Adapter."""

    reads = ("adapter", "adapter_resize")

    @staticmethod
    def preset(task: Published) -> Defaults:
        checkpoint = task["released"].replace("ControlNet_", "ControlNet_DINO_")
        return StableDiffusion.preset(task) | {"released": checkpoint, "steps": 4000}  # "At most 4000 steps."

    def build_controlnet(self, config: Json, weights: Weights) -> Network:
        """A plain ControlNet gets a new adapter, which leaves its output as it was."""
        import transformers

        saved = {key.removeprefix("dino."): weights.pop(key) for key in list(weights) if key.startswith("dino.")}
        size, model_config = config.pop("adapter_size", None), config.pop("adapter_config", None)
        resize = config.pop("adapter_resize", self.s.adapter_resize)
        if saved:  # The authors' scripts override this entry, so their files may have it wrong.
            config["cross_attention_dim"] = self.denoiser.config.cross_attention_dim
            origin = f"facebook/dinov2-{size}" if size else self.s.adapter
            model_config = model_config or json.loads(hub.locate(f"{origin}/config.json").read_bytes())
            model = transformers.Dinov2Model(transformers.Dinov2Config(**model_config))
        else:
            model = hub.pretrained(transformers.Dinov2Model, self.s.adapter)
        net = super().build_controlnet(config, weights)
        net.dino = Adapter(model, net.config.block_out_channels[0], resize)
        if saved:
            ours = {released(key): key for key in net.dino.state_dict()}
            net.dino.load_state_dict({ours.get(released(key), key): tensor for key, tensor in saved.items()})
        net.controlnet_cond_embedding.register_forward_hook(net.dino.add_to)
        model_config = json.loads(model.config.to_json_string())
        model_config.pop("_name_or_path", None)  # A local path, in a file that may be published.
        net.register_to_config(adapter_resize=resize, adapter_config=model_config)
        return net

    def save_controlnet(self, net: Network, weights: Weights, folder: Path) -> None:
        super().save_controlnet(net, {released(key): tensor for key, tensor in weights.items()}, folder)
