"""Image quality: FID as clean-fid computes it, and the CLIP score."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor, nn

from cpo import images
from cpo.runtime import hub


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """‖μ_a − μ_b‖² + tr(Σ_a + Σ_b − 2 (Σ_a Σ_b)^½), for features (N, D).

    With Σ = RᵀR, the last trace is the sum of the singular values of R_a R_bᵀ. Unlike a matrix
    square root, that stays exact with fewer images than dimensions.
    """
    x, y = (torch.from_numpy(features).double() for features in (a, b))
    r_x, r_y = (torch.linalg.qr((f - f.mean(0)) / (len(f) - 1) ** 0.5, mode="r").R for f in (x, y))
    spread = r_x.square().sum() + r_y.square().sum() - 2 * torch.linalg.svdvals(r_x @ r_y.T).sum()
    return float((x.mean(0) - y.mean(0)).square().sum() + spread)


def mean_colour(picture: np.ndarray) -> np.ndarray:
    """A uint8 picture's mean L, a and b."""
    from kornia.color import rgb_to_lab

    return rgb_to_lab(images.to_tensor([picture], torch.device("cpu"))).mean((0, 2, 3)).numpy()


def colour_shift(colours: ArrayLike, other_colours: ArrayLike) -> float:
    """The distance between two sets of pictures' mean Lab colours, each set (N, 3). About 2 is just visible."""
    return float(np.linalg.norm(np.asarray(colours).mean(0) - np.asarray(other_colours).mean(0)))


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
    """CLIP's image features, and its score of an image against a prompt."""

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


class Dinov2:
    """DINOv2's class token as FID's features. It sees 224 px, or about twice the size in a run of under 128 px."""

    def __init__(self, name: str, device: torch.device, resolution: int) -> None:
        import transformers

        self.model, self.device = hub.pretrained(transformers.Dinov2Model, name).to(device), device
        self.side = min(224, self.model.config.patch_size * math.ceil(resolution / 8))

    def features(self, pictures: list[np.ndarray]) -> Tensor:
        pixels = images.to_tensor([images.squash(Image.fromarray(one), self.side) for one in pictures], self.device)
        return self.model(images.standardise(pixels)).pooler_output


class Inception:
    """The 2,048 features of the usual FID."""

    def __init__(self, name: str, device: torch.device) -> None:
        network, self.file = load_inception(name)
        self.model, self.device = network.to(device), device

    def features(self, pictures: list[np.ndarray]) -> Tensor:
        return self.model(torch.cat([clean_resize(images.to_tensor([one], self.device)) for one in pictures]))


class Measured(NamedTuple):
    """What `Quality` found, with one entry for each picture."""

    features: list[np.ndarray] | None = None  # For FID.
    clip: list[float] | None = None


class Quality:
    """The networks behind FID and the CLIP score. Either may be `none`, and one CLIP model may serve both."""

    def __init__(self, fid_model: str, clip_model: str, device: torch.device, resolution: int) -> None:
        self.clip = None if clip_model == "none" else Clip(clip_model, device)
        self.fid: Clip | Dinov2 | Inception | None
        if fid_model == "none":
            self.fid = None
        elif fid_model == clip_model:
            self.fid = self.clip
        elif fid_model == "inception" or hub.locate(fid_model).is_file():
            self.fid = Inception(fid_model, device)
        elif json.loads((hub.model_folder(fid_model) / "config.json").read_bytes()).get("model_type") == "dinov2":
            self.fid = Dinov2(fid_model, device, resolution)
        else:
            self.fid = Clip(fid_model, device)
        files = {clip_model: clip_model, fid_model: self.fid.file if isinstance(self.fid, Inception) else fid_model}
        self.hashes = {name: hub.sha256(file) for name, file in files.items() if name != "none"}

    @torch.no_grad()
    def measure(self, pictures: list[np.ndarray], prompts: Sequence[str] = ()) -> Measured:
        """Pictures may have any size. There are CLIP scores only if some picture has a prompt."""
        features = self.fid.features(pictures) if self.fid else None
        scores = None
        if self.clip and any(prompts):
            seen_by_clip = features if features is not None and self.fid is self.clip else self.clip.features(pictures)
            scores = self.clip.scores(seen_by_clip, list(prompts)).tolist()
        return Measured(None if features is None else list(features.cpu().numpy()), scores)
