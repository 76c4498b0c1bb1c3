"""What a backbone must know: how to encode, add noise, predict, estimate x0 and sample."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from cpo import miniature
from cpo.backbones import base_models, files
from cpo.backbones.files import Weights
from cpo.errors import UserError, require
from cpo.runtime import hub, memory, support
from cpo.runtime.distributed import say
from cpo.runtime.hub import Network
from cpo.runtime.writing import write, write_safetensors
from cpo.settings import Json, ModelOptions, RunOptions

SAMPLING = 0  # The number of the random stream that generated images start from. cpo.batches has the others.
DECODED_PIXELS = 16 * 512**2  # The most to decode at once: the VAE needs more memory an image than the denoiser.
CPU_DECODED_PIXELS = 128**2  # There, activations that stay in the cache are quicker.


class Noisy(NamedTuple):
    """x_t, with all that is known about it before a condition is chosen."""

    x_t: Tensor
    t: Tensor
    target: Tensor  # What the model should predict: the noise, or FLUX's velocity.
    context: list[Tensor]  # The prompt's encoding, and any activations that no condition changes.

    def rows(self, part: slice) -> "Noisy":
        return Noisy(self.x_t[part], self.t[part], self.target[part], [tensor[part] for tensor in self.context])


def concat(*parts: Noisy) -> Noisy:
    x_t, t, target, contexts = zip(*parts, strict=True)
    context = [torch.cat(same) for same in zip(*contexts, strict=True)]
    return Noisy(torch.cat(x_t), torch.cat(t), torch.cat(target), context)


def repeated(x: Tensor, length: int) -> Tensor:
    """The batch over again, until it has this length."""
    return x if len(x) == length else torch.cat([x] * (length // len(x)))


def is_trained(model: nn.Module) -> bool:
    return any(p.requires_grad for p in model.parameters())


class Published(TypedDict):
    """A task's name and its ControlNets for SD1.5, which are empty where it has none."""

    task: str
    plain: str
    start: str
    released: str


class Defaults(TypedDict):
    """The flags' defaults that a backbone brings."""

    base_model: str
    resolution: int
    guidance: float
    plain: NotRequired[str]  # A backbone has only the ControlNets that it names.
    start: NotRequired[str]
    released: NotRequired[str]
    sampling_batch: NotRequired[int]
    steps: NotRequired[int]  # Of training, where Table 9's do not hold.
    table_9: NotRequired[bool]  # Whether the paper's beta and margin suit it. If not, they are measured.


class Backbone(ABC):
    """A frozen diffusion model that ControlNets steer. Subclasses supply the abstract methods."""

    reads: tuple[str, ...] = ()  # Of --adapter and --adapter-resize.
    half: torch.dtype
    components: tuple[str, ...]  # The base model's subfolders that hold weights.
    controlnet_class: str  # Its name in diffusers.
    blocks: tuple[str, ...]  # The classes that are worth compiling.
    sampler: str
    has_miniature = False  # Whether --tiny's models fit it.
    has_sides = True  # Whether CFG runs an unprompted and a prompted half, which --control-side tells apart.
    has_fixed_text = False  # Whether `text` gives every prompt the same shapes, so that they can be cached.
    vae_overflows = False  # Whether the VAE overflows in float16, and so must run in float32.
    is_saving_memory = False

    denoiser: Network
    text_tokens: int  # The most that the text encoder reads of a prompt.
    latent_shape: tuple[int, ...]

    @staticmethod
    @abstractmethod
    def preset(task: Published) -> Defaults:
        """This backbone's defaults for a task."""

    def __init__(self, s: ModelOptions, device: torch.device) -> None:
        import diffusers

        self.s, self.device, self.compiled_batch = s, device, 0
        automatic = self.half if device.type == "cuda" else torch.float32
        self.dtype = automatic if s.precision == "auto" else getattr(torch, s.precision)
        support.check_precision(self.dtype, device)
        # CUDA's group norm has no channels-last kernel, so there that layout pays only once it is compiled.
        self.layout = torch.contiguous_format if device.type == "cuda" else torch.channels_last
        self.cached = WeakIdKeyDictionary()  # Training's images, each with its version and its look-up: see cache.py.
        self.sampling = memory.Parts()
        decoded_pixels = DECODED_PIXELS if device.type == "cuda" else CPU_DECODED_PIXELS
        self.decoding = memory.Parts(max(1, decoded_pixels // s.resolution**2))

        usual = self.preset(Published(task="", plain="", start="", released=""))["base_model"]
        is_miniature = self.has_miniature and isinstance(s, RunOptions) and s.tiny
        self.files = base_models.find(s.base_model, self.components, miniature.SCENES if is_miniature else usual)
        self.vae_dtype = torch.float32 if self.vae_overflows and self.dtype == torch.float16 else self.dtype
        self.vae = self.place(self.files.load(diffusers.AutoencoderKL, "vae", self.vae_dtype))
        self.vae_scale = 2 ** (len(self.vae.config.block_out_channels) - 1)
        self.latent_shape = (self.vae.config.latent_channels, *[s.resolution // self.vae_scale] * 2)
        self.shift = self.vae.config.shift_factor or 0.0

    def component(self, kind: Network, name: str) -> Network:
        return self.place(self.files.load(kind, name, self.dtype))

    def place(self, model: Network) -> Network:
        """Trained weights have one layout everywhere, since the optimiser's saved state must match it."""
        from cpo.backbones import layers

        layers.streamline(model)
        layout = torch.channels_last if is_trained(model) else self.layout
        return nn.Module.to(model, self.device, memory_format=layout)  # type: ignore[call-overload]

    def folder(self, name: str) -> Path:
        return self.files.folder(name)

    def autocast(self, net: Network = None) -> torch.autocast:
        """Mixed precision. A `net` without float32 weights runs as it is: its norms then move half the bytes."""
        is_mixed = net is None or any(p.dtype == torch.float32 for p in net.parameters())
        return torch.autocast(self.device.type, self.dtype, enabled=is_mixed and self.dtype != torch.float32)

    def save_memory(self, controlnet: Network) -> None:
        """Recompute activations in the backward pass, instead of keeping them."""
        self.is_saving_memory = True
        for model in (controlnet, self.denoiser, self.vae):
            if getattr(model, "_supports_gradient_checkpointing", False):
                model.enable_gradient_checkpointing()

    def compile(self, models: list[Network], worthwhile: bool) -> bool:
        """Compile block by block: blocks of one shape share their code, which keeps compiling short."""
        if self.s.compile == "off" or (self.s.compile == "auto" and not (worthwhile and self.device.type == "cuda")):
            return False
        if fault := support.compiler_fault(self.device):
            say(f"{fault}, so the models run uncompiled.")
            return False
        say("Compiling the models. At full size the first batch then takes some minutes. --compile off skips this.")
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
        torch.backends.cudnn.benchmark = True
        self.layout = torch.channels_last
        for model in (self.denoiser, *models):
            if not is_trained(model):
                self.place(model)
            for block in model.modules():
                if type(block).__name__ in self.blocks:
                    block.compile(dynamic=False)
        return True

    def compile_for_training(self, controlnets: list[Network], count: float) -> bool:
        """`count` is how many examples this process has to train on."""
        return self.compile([*controlnets, self.vae.encoder], count >= 20_000)

    def compile_for_sampling(self, controlnets: list[Network], count: float, batch_size: int) -> None:
        """`count` is how many images this process has to make."""
        if self.compile([*controlnets, self.vae.decoder], count >= 2000):
            self.compiled_batch = batch_size

    def sha256(self) -> dict[str, str]:
        """The fingerprint of each of the base model's components, or of its single file."""
        return self.files.sha256()

    # ControlNets

    def load_controlnet(self, name: str, trainable: bool = False) -> Network:
        """In float32 if it is to be trained, else frozen in the run's precision."""
        config, weights = self.new_controlnet() if name == hub.NEW else files.read_controlnet(name)
        try:
            if config is None:
                config, weights = self.controlnet_from_file(weights)
            net = self.build_controlnet(config, weights)
        except (UserError, RuntimeError) as error:
            raise UserError(
                f"The ControlNet '{name}' does not fit {self.s.base_model}: {hub.short(error)}. "
                "Check --controlnet, --base-model and --backbone."
            ) from None
        if not trainable:
            net.requires_grad_(False)
        return self.place(nn.Module.to(net, torch.float32 if trainable else self.dtype).eval())

    def load_reference(self, name: str) -> Network:
        """Frozen, but rounded only where autocast rounds the policy. Otherwise Eq. 10's weight would not start at ½."""
        net = self.load_controlnet(name, trainable=True).requires_grad_(False)
        for layer in net.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.to(self.dtype)
        return net

    def new_controlnet(self) -> tuple[Json, Weights]:
        """The config and weights of a ControlNet that has no effect yet."""
        raise UserError(f"--backbone {self.s.backbone} cannot make a new ControlNet. Name one with --controlnet.")

    def controlnet_from_file(self, weights: Weights) -> tuple[Json, Weights]:
        """The config that a file without one implies, and its weights under diffusers' names."""
        raise UserError("this backbone needs its config.json, so name its folder")

    def build_controlnet(self, config: Json, weights: Weights) -> Network:
        import accelerate
        import diffusers

        config = {key: value for key, value in config.items() if not key.startswith("_")}
        for key, needed in self.controlnet_needs(config).items():
            found = config.get(key)
            require(found == needed or not (found or needed), f"its {key} is {found}, not {needed}")
        with accelerate.init_empty_weights():
            net = getattr(diffusers, self.controlnet_class).from_config(config)
        net.load_state_dict(weights, assign=True)
        return net

    @abstractmethod
    def controlnet_needs(self, config: Json) -> Json:
        """The entries that a ControlNet's config must have to fit the base model."""

    def save_controlnet(self, net: Network, weights: Weights, folder: Path) -> None:
        """A diffusers folder. `weights` are the net's own, or their moving average."""
        tensors = {name: tensor.detach().contiguous().cpu() for name, tensor in weights.items()}
        write_safetensors(folder / "diffusion_pytorch_model.safetensors", tensors)
        write(folder / "config.json", net.to_json_string())

    # The diffusion process

    @torch.no_grad()
    def encode(self, pictures: Tensor, noise: Tensor | float) -> Tensor:
        """Pictures in [0, 1] to x0: the VAE's posterior mean plus `noise` standard deviations."""

        def posterior(part: slice) -> list[Tensor]:
            found = self.vae.encode((2 * pictures[part] - 1).to(self.vae_dtype, memory_format=self.layout)).latent_dist
            return [found.mean, found.std]

        version, look_up = self.cached.get(pictures, (None, None))
        mean, std = look_up(posterior) if look_up and version == pictures._version else posterior(slice(None))
        return (mean.float() + std.float() * noise - self.shift) * self.vae.config.scaling_factor

    def decode(self, x0: Tensor) -> Tensor:
        latents = x0 / self.vae.config.scaling_factor + self.shift
        return self.vae.decode(latents.to(self.vae_dtype)).sample.float() / 2 + 0.5

    @abstractmethod
    def text(self, prompts: list[str]) -> list[Tensor]: ...

    def cuts(self, prompt: str) -> bool:
        """Whether the prompt is longer than `text_tokens`."""
        return False

    @abstractmethod
    def timesteps(self, uniform: Tensor) -> Tensor:
        """Uniform draws from [0, 1) to training timesteps, on the scale 0 to 1000."""

    @abstractmethod
    def noisy(self, x0: Tensor, noise: Tensor, t: Tensor, text: list[Tensor]) -> Noisy:
        """Eq. 1, and the work on x_t that all conditions and ControlNets share."""

    @abstractmethod
    def hint(self, controlnet: Network, conditions: Tensor) -> Tensor:
        """Conditions in [0, 1], embedded once however often they are used."""

    @abstractmethod
    def predict(self, controlnet: Network, noisy: Noisy, hint: Tensor, scale: float = 1.0) -> Tensor:
        """The model's estimate of `noisy.target`, in float32."""

    def predict_uncontrolled(self, controlnet: Network, noisy: Noisy, hint: Tensor) -> Tensor:
        """The base model's own estimate. A backbone can override this to leave out the ControlNet's pass."""
        return self.predict(controlnet, noisy, hint, scale=0.0)

    @abstractmethod
    def scales(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """(a, b), shaped to multiply latents, such that x_t = a x0 + b target."""

    @abstractmethod
    def denoise(self, controlnet: Network, x: Tensor, hint: Tensor, prompts: list[str], cfg: float) -> Tensor:
        """Pure noise to x0."""

    def starting_noise(self, keys: Sequence[tuple[int, int]]) -> Tensor:
        """Each (example, sample) has its own, whatever the batch, the process or the ControlNet."""
        streams = (np.random.default_rng([self.s.seed, SAMPLING, *key]) for key in keys)
        return torch.from_numpy(np.stack([rng.standard_normal(self.latent_shape, np.float32) for rng in streams]))

    @torch.no_grad()
    def sample(self, controlnet: Network, noise: Tensor, conditions: Tensor, prompts: list[str], cfg: float) -> Tensor:
        """Pure noise to pictures in about [0, 1]."""
        x0 = self.denoise(controlnet, noise, self.hint(controlnet, conditions), prompts, cfg)
        return torch.stack(self.decoding.map(self.decode, x0))
