"""Find a model's files, on disk or on the Hugging Face hub."""

import hashlib
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from cpo import miniature
from cpo.errors import UserError, require

Network: TypeAlias = Any  # A model of diffusers, transformers or ultralytics, whose attributes have no types.

NEW = "new"  # In place of a ControlNet's name: a copy of the base model's encoder.

# The first format that a folder has is used, so the fp16 variant only where there is no other.
WEIGHTS = (
    ["diffusion_pytorch_model.safetensors", "model.safetensors", "*model-?????-of-?????.safetensors"],
    ["diffusion_pytorch_model.bin", "pytorch_model.bin"],
    ["diffusion_pytorch_model.fp16.safetensors", "model.fp16.safetensors", "*model.fp16-?????-of-?????.safetensors"],
    ["diffusion_pytorch_model.fp16.bin", "pytorch_model.fp16.bin"],
)
FILE_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin", ".json")


def is_mistyped_path(path: Path) -> bool:
    """Whether a missing path begins in a folder of the user's. A clone may well be named like an owner on the hub."""
    first, second, *_ = path.parts
    is_clone = first == second or Path(first, ".git").exists()
    return Path(first, second).exists() or (Path(first).exists() and not is_clone)


def local(name: str) -> Path | None:
    """The path that `name` stands for; None if it is a hub id."""
    if name.startswith("miniature:"):
        return miniature.FOLDER / name.removeprefix("miniature:")
    path = Path(name).expanduser()
    if path.exists():
        return path
    is_hub_id = len(path.parts) > 1 and not name.startswith((".", "~", "/")) and not is_mistyped_path(path)
    require(is_hub_id, f"'{name}' does not exist. Give a path, or a hub id of the form owner/name.")
    return None


def is_file(name: str) -> bool:
    """Without downloading it."""
    path = local(name)
    return path.is_file() if path else name.count("/") > 1 and name.endswith(FILE_SUFFIXES)


@contextmanager
def downloading(name: str) -> Iterator[None]:
    """The hub's libraries have many errors for missing, gated and unreachable; they share one remedy."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or getattr(error, "filename", None) or getattr(error, "errno", None) == 28:
            raise  # Ours already, or a fault of the local disk.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(
            f"Could not get '{name}' ({cause}). Check the name and the network; for a gated repository, accept its "
            "terms on huggingface.co and run `hf auth login`. A local path works too."
        ) from error


def weight_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    formats = (sorted(file for pattern in patterns for file in path.glob(pattern)) for patterns in WEIGHTS)
    return next(filter(None, formats), [])


@cache
def download(name: str) -> Path:
    """Fetch [spaces/]owner/repository[/subfolder or /file], and no more of the repository than that."""
    import huggingface_hub

    kind = "space" if name.startswith("spaces/") else "model"
    owner, repository, *rest = name.removeprefix("spaces/").split("/")
    repository, inside = f"{owner}/{repository}", "/".join(rest)
    with downloading(name):
        if inside.endswith(FILE_SUFFIXES):
            return Path(huggingface_hub.hf_hub_download(repository, inside, repo_type=kind))
        for weights in WEIGHTS:
            patterns = [f"{inside}/{file}".lstrip("/") for file in [*weights, "*.json", "*.txt", "*.model", "seen.npz"]]
            folder = Path(str(huggingface_hub.snapshot_download(repository, allow_patterns=patterns)), inside)
            if weight_files(folder):
                break
    require(folder.is_dir(), f"The repository {repository} has no folder '{inside}'. Check the name.")
    return folder


def locate(name: str) -> Path:
    return local(name) or download(name)


def model_folder(name: str) -> Path:
    folder = locate(name)
    is_model = (folder / "config.json").exists() and weight_files(folder)
    hint = f" Did you mean {name}/controlnet?" if (folder / "controlnet").is_dir() else ""
    require(is_model, f"'{name}' is not a model: it needs config.json and weights (safetensors or .bin).{hint}")
    return folder


class Ignored:
    """Stands in for the training callback that the original Stable Diffusion checkpoints name beside their weights."""


def read_tensors(file: Path, lazily: bool = False) -> Any:
    """Nothing but tensors and plain values is unpickled."""
    callback = (Ignored, "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint")
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        with torch.serialization.safe_globals([callback]):
            return torch.load(file, "cpu", weights_only=True, mmap=lazily and zipfile.is_zipfile(file))
    except (pickle.UnpicklingError, SafetensorError, EOFError, RuntimeError, IndexError, KeyError):
        raise UserError(f"{file} is damaged, or holds more than tensors. Replace it with a good copy.") from None


def read_weights(name: str) -> dict[str, torch.Tensor]:
    state: dict[str, torch.Tensor] = {}
    for file in weight_files(locate(name)):
        stored = read_tensors(file, lazily=file.suffix == ".ckpt")  # Those are large, and read once a component.
        if isinstance(stored, dict):
            state |= stored.get("state_dict", stored)
    require(state, f"'{name}' holds no weights. Name the weights file itself.")
    return state


def pretrained(kind: Network, name: str, dtype: torch.dtype = torch.float32) -> Network:
    """A frozen transformers or diffusers model. A missing weight is an error, never a random one."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # Its loading report would repeat the check below.
    folder = model_folder(name)
    variant = "fp16" if ".fp16" in weight_files(folder)[0].name else None
    model, info = kind.from_pretrained(folder, dtype=dtype, variant=variant, output_loading_info=True)
    missing = sorted(key for key in info["missing_keys"] if not any(part in key for part in NEVER_USED))
    require(not missing, f"'{name}' lacks weights that {type(model).__name__} needs, such as {missing[:1]}.")
    return model.eval().requires_grad_(False)


# Published checkpoints omit these, and no forward pass of ours reads them.
NEVER_USED = ("neck.fusion_stage.layers.0.residual_layer1", "swin.layernorm", "num_batches_tracked")


def sha256(name: str) -> str:
    """Of the weights file, as the hub lists it; of the files in order, if there are several."""
    if name == NEW:
        return name
    digest = hashlib.sha256()
    for path in weight_files(locate(name)):
        with path.open("rb") as file:
            while chunk := file.read(1 << 24):
                digest.update(chunk)
    return digest.hexdigest()


def stamp(name: str) -> str:
    """A quick fingerprint of a model's weights. Of a large file it reads 256 evenly spaced pieces."""
    digest = hashlib.sha256()
    for path in weight_files(locate(name)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(1 << 16, size // 256)):
                file.seek(start)
                digest.update(file.read(1 << 16))
    return digest.hexdigest()[:16]


def local_stamps(**names: str) -> dict[str, str]:
    """For each flag that names a file or folder of the user's, which may change under its name, the stamp."""
    return {f"{flag}_stamp": stamp(name) for flag, name in names.items() if name and Path(name).exists()}


def public(name: str) -> str:
    """A model's or data set's name without the folders above it, for what users may publish."""
    path = Path(name)
    if not path.is_absolute() and not name.startswith(("~", "..")):
        return name
    return "/".join(path.parts[-2:]) if path.name == "controlnet" else path.name
