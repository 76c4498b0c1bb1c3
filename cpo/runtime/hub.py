"""Find a model's files, on disk or on the Hugging Face hub."""

import hashlib
import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.error import URLError

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from cpo import miniature
from cpo.errors import UserError, require
from cpo.runtime.writing import write

type Network = Any  # A model of diffusers, transformers or ultralytics, whose attributes have no types.

NEW = "new"  # In place of a ControlNet's name: a copy of the base model's encoder.

# The first format that a folder has is used, so the fp16 variant only where there is no other.
WEIGHTS = (
    ["diffusion_pytorch_model.safetensors", "model.safetensors", "*model-?????-of-?????.safetensors"],
    ["diffusion_pytorch_model.bin", "pytorch_model.bin"],
    ["diffusion_pytorch_model.fp16.safetensors", "model.fp16.safetensors", "*model.fp16-?????-of-?????.safetensors"],
    ["diffusion_pytorch_model.fp16.bin", "pytorch_model.fp16.bin"],
)
FILE_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin", ".json")
LARGE = 100_000_000  # The bytes of weights above which their SHA-256 is remembered.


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
        names_a_file = getattr(error, "filename", None) and not isinstance(error, URLError)  # There it is the URL.
        if isinstance(error, UserError) or names_a_file or getattr(error, "errno", None) == 28:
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
            try:
                snapshot = huggingface_hub.snapshot_download(repository, repo_type=kind, allow_patterns=patterns)
            except huggingface_hub.errors.IncompleteSnapshotError as error:  # Offline, another format may be cached.
                snapshot = error.snapshot_path
                if not weight_files(Path(snapshot, inside)):
                    raise
            folder = Path(str(snapshot), inside)
            if weight_files(folder):
                break
    require(folder.is_dir(), f"The repository {repository} has no folder '{inside}'. Check the name.")
    return folder


def check_whole(file: Path) -> None:
    """Refuse what a clone without Git LFS, or a broken download, leaves in place of a weights file."""
    with file.open("rb") as stream:
        start = stream.read(32)
    require(
        not start.startswith(b"version https://git-lfs"),
        f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in its clone, or download the file itself.",
    )
    damaged = f"{file} is damaged or incomplete. Download or copy it again."
    require(not start.startswith(b"PK") or zipfile.is_zipfile(file), damaged)  # What torch.save writes.
    if file.suffix == ".safetensors":
        try:
            safe_open(file, "pt")
        except SafetensorError:
            raise UserError(damaged) from None


def locate(name: str) -> Path:
    """The file or folder, downloaded if need be. Any weights in it are whole."""
    path = local(name) or download(name)
    files = weight_files(path)
    for file in files:
        check_whole(file)
    if path.is_dir() and files and (shards := re.search(r"-of-(\d+)", files[0].name)):
        count = int(shards[1])
        require(
            len(files) >= count, f"{path} is incomplete: it has {len(files)} of {count} weights files. Get the rest."
        )
    return path


def model_folder(name: str) -> Path:
    folder = locate(name)
    is_model = (folder / "config.json").exists() and weight_files(folder)
    hint = f" Did you mean {name}/controlnet?" if (folder / "controlnet").is_dir() else ""
    require(is_model, f"'{name}' is not a model: it needs config.json and weights (safetensors or .bin).{hint}")
    return folder


class Ignored:
    """Stands in for any object that a trainer pickled beside its weights, so that none of that object's code runs."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def read_tensors(file: Path, skip_objects: bool = False) -> Any:
    """Nothing but tensors and plain values is unpickled. Any other object is refused, or else skipped."""
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        skips = skip_objects and zipfile.is_zipfile(file)  # torch's format before 1.6 cannot be listed or mapped.
        objects = torch.serialization.get_unsafe_globals_in_checkpoint(file) if skips else []
        with torch.serialization.safe_globals([(Ignored, name) for name in objects]):
            return torch.load(file, "cpu", weights_only=True, mmap=skips)
    except (pickle.UnpicklingError, EOFError, RuntimeError, ValueError, IndexError, KeyError):
        raise UserError(f"{file} is damaged, or holds more than tensors. Replace it with a good copy.") from None


def flattened(stored: object, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested dictionaries, under dotted keys. Where one has a state_dict, only that counts."""
    if isinstance(stored, torch.Tensor):
        yield prefix.removesuffix("."), stored
    elif isinstance(stored, dict) and "state_dict" in stored:
        yield from flattened(stored["state_dict"], prefix)
    elif isinstance(stored, dict):
        for key, value in stored.items():
            yield from flattened(value, f"{prefix}{key}.")


def read_weights(name: str, skip_objects: bool = False) -> dict[str, torch.Tensor]:
    """The tensors may be mapped from their files."""
    state: dict[str, torch.Tensor] = {}
    for file in weight_files(locate(name)):
        state.update(flattened(read_tensors(file, skip_objects)))
    require(state, f"'{name}' holds no weights. Name the weights file itself.")
    return state


def short(error: Exception) -> str:
    """A library's message, on one line."""
    return " ".join(str(error).split())[:300]


def pretrained(kind: Network, name: str, dtype: torch.dtype = torch.float32) -> Network:
    """A frozen transformers or diffusers model. A missing weight is an error, never a random one."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # Its loading report would repeat the check below.
    folder = model_folder(name)
    variant = "fp16" if ".fp16" in weight_files(folder)[0].name else None
    try:
        model, info = kind.from_pretrained(folder, dtype=dtype, variant=variant, output_loading_info=True)
    except (OSError, ValueError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"'{name}' does not load as a {kind.__name__}: {short(error)} Check its files.") from None
    missing = sorted(key for key in info["missing_keys"] if not any(part in key for part in NEVER_USED))
    require(not missing, f"'{name}' lacks weights that {type(model).__name__} needs, such as {missing[:1]}.")
    return model.eval().requires_grad_(False)


# Published checkpoints omit these, and no forward pass of ours reads them.
NEVER_USED = ("neck.fusion_stage.layers.0.residual_layer1", "swin.layernorm", "num_batches_tracked")


def sha256(name: str) -> str:
    """A model's fingerprint: of its weights file, as the hub lists it, or of its files in order if it has several.

    Large weights are read only once. Their digest is kept in the hub's cache, under their paths, sizes and times.
    """
    from huggingface_hub.constants import HF_ASSETS_CACHE

    if name == NEW:
        return name
    files = weight_files(locate(name))
    stats = [(str(path.resolve()), path.stat()) for path in files]
    if sum(stat.st_size for _, stat in stats) < LARGE:
        return digest_of(files)
    state = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    note = Path(HF_ASSETS_CACHE, "cpo", hashlib.sha256(ascii(state).encode()).hexdigest())
    with suppress(OSError):
        if known := note.read_text():  # It is empty while another process rewrites it.
            return known
    digest = digest_of(files)
    with suppress(OSError):  # The cache may be read-only.
        write(note, digest)
    return digest


def digest_of(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            while chunk := file.read(1 << 24):
                digest.update(chunk)
    return digest.hexdigest()


def public(name: str) -> str:
    """A model's or data set's name without the folders above it, for what users may publish."""
    path = Path(name)
    if not path.is_absolute() and not name.startswith(("~", "..")):
        return name
    return "/".join(path.parts[-2:]) if path.name == "controlnet" else path.name
