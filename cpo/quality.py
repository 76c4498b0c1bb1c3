"""Image quality: FID as clean-fid computes it, and the CLIP score."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpo import hub, images


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """‖μ_a − μ_b‖² + tr(Σ_a + Σ_b − 2 (Σ_a Σ_b)^½), for features (N, D).

    With Σ = RᵀR, the last trace is the sum of the singular values of R_a R_bᵀ. Unlike a matrix
    square root, that stays exact with fewer images than dimensions.
    """
    x, y = (torch.from_numpy(features).double() for features in (a, b))
    r_x, r_y = (torch.linalg.qr((f - f.mean(0)) / (len(f) - 1) ** 0.5, mode="r").R for f in (x, y))
    spread = r_x.square().sum() + r_y.square().sum() - 2 * torch.linalg.svdvals(r_x @ r_y.T).sum()
    return float((x.mean(0) - y.mean(0)).square().sum() + spread)


def clean_resize(picture: Tensor) -> Tensor:
    """(1, 3, H, W) in [0, 1] to Inception's input: bicubic, antialiased, and never rounded."""
    return (F.interpolate(255 * picture, 299, mode="bicubic", antialias=True).clamp(0, 255) - 128) / 128


def load_inception(name: str) -> tuple[nn.Module, str]:
    """FID's Inception-v3 without its own resizing and classifier, and the file of its weights."""
    from torch_fidelity import feature_extractor_inceptionv3 as inception

    if name == "inception":
        with hub.downloading(url := inception.URL_INCEPTION_V3):
            torch.hub.load_state_dict_from_url(url, weights_only=True)
        name = str(Path(torch.hub.get_dir(), "checkpoints", Path(url).name))
    hub.read_weights(name)  # Refuses anything but tensors, which the library's own loading would not.
    network = inception.FeatureExtractorInceptionV3("fid", ["2048"], feature_extractor_weights_path=name)
    return nn.Sequential(*list(network.children())[:-1], nn.Flatten()).eval(), name


class Clip:
    def __init__(self, name: str, device: torch.device) -> None:
        import transformers

        self.model, self.device = hub.pretrained(transformers.CLIPModel, name).to(device), device
        self.tokenizer = transformers.CLIPTokenizer.from_pretrained(hub.locate(name))
        self.processor = transformers.CLIPImageProcessor.from_pretrained(hub.locate(name))

    def features(self, pictures: list[np.ndarray]) -> Tensor:
        inputs = self.processor(pictures, return_tensors="pt", input_data_format="channels_last", device=self.device)
        return self.model.vision_model(inputs.pixel_values).pooler_output

    def scores(self, features: Tensor, prompts: list[str]) -> Tensor:
        """100 times the cosine between each image and its prompt."""
        longest = self.model.config.text_config.max_position_embeddings
        tokens = self.tokenizer(prompts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        text = self.model.text_projection(self.model.text_model(**tokens.to(self.device)).pooler_output)
        return 100 * F.cosine_similarity(self.model.visual_projection(features), text)


class Quality:
    def __init__(self, fid_model: str, clip_model: str, device: torch.device) -> None:
        self.device, self.fid_model, self.clip_model = device, fid_model, clip_model
        self.inception, files = None, {name: name for name in (fid_model, clip_model) if name != "none"}
        self.clips = {name: Clip(name, device) for name in files if name != "inception" and hub.locate(name).is_dir()}
        if fid_model not in ("none", *self.clips):
            network, files[fid_model] = load_inception(fid_model)
            self.inception = network.to(device)
        self.hashes = {name: hub.sha256(file) for name, file in files.items()}

    @torch.no_grad()
    def measure(self, pictures: list[np.ndarray], prompts: list[str] | None) -> dict[str, Any]:
        """For each picture, of any size: "features" for FID, and with prompts its "clip" score."""
        wanted = {self.fid_model, self.clip_model if prompts else "none"}
        features = {name: clip.features(pictures) for name, clip in self.clips.items() if name in wanted}
        if self.inception:
            resized = [clean_resize(images.to_tensor([picture], self.device)) for picture in pictures]
            features[self.fid_model] = self.inception(torch.cat(resized))
        values: dict[str, Any] = {}
        if self.fid_model in features:
            values["features"] = features[self.fid_model].cpu().numpy()
        if prompts and self.clip_model in features:
            values["clip"] = self.clips[self.clip_model].scores(features[self.clip_model], prompts).tolist()
        return values
