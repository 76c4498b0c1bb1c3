"""ImageReward (Xu et al., 2023), DPO's quality filter: its published weights in transformers' BLIP classes."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cpo import images
from cpo.runtime import hub

MEAN, STD = 0.16717362830052426, 1.0333394966054072  # Its scores are published standardised.
PIXELS = [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]]
TOKENIZER, TOKENS, SIZE = "google-bert/bert-base-uncased", 35, 224

VISION_NAMES = {
    "cls_token": "embeddings.class_embedding",
    "pos_embed": "embeddings.position_embedding",
    "patch_embed.proj": "embeddings.patch_embedding",
    "blocks.": "encoder.layers.",
    ".attn.proj": ".attn.projection",
    ".attn.": ".self_attn.",
    ".norm": ".layer_norm",
}


def vision_name(key: str) -> str:
    for theirs, ours in VISION_NAMES.items():
        key = key.replace(theirs, ours)
    return f"post_layer{key}" if key.startswith("norm.") else key


class ImageReward:
    """`name` holds ImageReward.pt and med_config.json; a local folder may hold BERT's tokenizer too."""

    def __init__(self, name: str, device: torch.device) -> None:
        import transformers

        weights = hub.read_weights(f"{name}/ImageReward.pt")

        def part(prefix: str) -> dict[str, Tensor]:
            found = (key for key in weights if key.startswith(prefix) and not key.endswith("position_ids"))
            return {key.removeprefix(prefix): weights[key] for key in found}

        vision = {vision_name(key): tensor for key, tensor in part("blip.visual_encoder.").items()}
        width, depth = len(vision["post_layernorm.bias"]), sum(key.endswith("qkv.weight") for key in vision)
        shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
        config = transformers.BlipVisionConfig(**shape, num_hidden_layers=depth, image_size=SIZE, layer_norm_eps=1e-6)
        self.vision = transformers.BlipVisionModel(config)
        self.vision.load_state_dict(vision)

        text = json.loads(hub.locate(f"{name}/med_config.json").read_bytes()) | {"encoder_hidden_size": width}
        text.pop("model_type", None)
        self.text = transformers.BlipTextModel(transformers.BlipTextConfig(**text), add_pooling_layer=False)
        self.text.load_state_dict(part("blip.text_encoder."))

        head = {key: tensor.to(device) for key, tensor in part("mlp.layers.").items()}  # Linear layers, no activation.
        self.head = [(head[f"{i}.weight"], head[f"{i}.bias"]) for i in (0, 2, 4, 6, 7)]
        folder = hub.local(name)
        folder = (
            folder if folder and (folder / "vocab.txt").exists() else hub.locate(f"{TOKENIZER}/tokenizer.json").parent
        )
        self.tokenizer, self.device = transformers.BertTokenizer.from_pretrained(folder), device
        for model in (self.vision, self.text):
            torch.nn.Module.to(model.eval(), device)

    @torch.no_grad()
    def __call__(self, prompt: str, pictures: list[np.ndarray]) -> list[float]:
        """One score for each square picture."""
        pixels = images.to_tensor([images.squash(Image.fromarray(picture), SIZE) for picture in pictures], self.device)
        mean, std = pixels.new_tensor(PIXELS)[..., None, None]
        patches = self.vision((pixels - mean) / std).last_hidden_state
        tokens = self.tokenizer([prompt] * len(pictures), truncation=True, max_length=TOKENS, return_tensors="pt")
        x = self.text(tokens.input_ids.to(self.device), encoder_hidden_states=patches).last_hidden_state[:, 0]
        for weight, bias in self.head:
            x = F.linear(x, weight, bias)
        return ((x[:, 0] - MEAN) / STD).tolist()
