"""Pictures as people store them, turned into upright 8-bit arrays and back."""

import hashlib
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from torch import Tensor

from cpo import metadata
from cpo.columns import Cell
from cpo.errors import BadLabel, BadRow

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif")
SUFFIXES += (".heic", ".heif")  # Pillow cannot read these, but they must be reported rather than passed over.
RAW_SUFFIXES = (".npy", ".npz", ".pfm", ".exr")  # The same goes for these, among conditions.

# Pillow refuses a PNG with over 1 MB of text or colour profile, which editors do write.
PngImagePlugin.MAX_TEXT_CHUNK = 64 << 20
PngImagePlugin.MAX_TEXT_MEMORY = 256 << 20


def public_name(name: str) -> str:
    """A file's name as it may be stored and shown: valid text, and never an absolute path."""
    path = PureWindowsPath(name)  # It takes both kinds of slash.
    return (path.name if path.root else name).encode(errors="backslashreplace").decode()


def file_bytes(cell: Cell) -> bytes:
    """The file behind a cell: a path, bytes, a `datasets` image or a picture in memory."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, Image.Image):
        return png(cell)
    if isinstance(cell, str | Path):
        from huggingface_hub import HfFileSystem

        try:  # A streamed hub dataset may name its own files. No other address is ever fetched.
            return HfFileSystem().cat_file(cell) if str(cell).startswith("hf://") else Path(cell).read_bytes()
        except OSError as error:
            raise BadRow(f"cannot read {public_name(str(cell))}: {error.strerror or error}") from error
    if not isinstance(cell, bytes):
        raise BadRow(f"expected an image but found {type(cell).__name__}")
    return cell


def decode(cell: Cell, enough: int = 0) -> Image.Image:
    """The picture upright, in its own mode. Arrays and nested lists count as pictures.

    If `enough` pixels a side will do, a large JPEG is decoded at a smaller scale, which is much faster.
    """
    if isinstance(cell, Image.Image):
        return cell
    try:
        if isinstance(cell, list | np.ndarray):
            array = np.asarray(cell)
            return Image.fromarray(array.astype(np.uint8 if 0 <= array.min() <= array.max() < 256 else np.int32))
        content = file_bytes(cell)
        if content[4:11] == b"ftyphei":
            raise BadRow("HEIC cannot be read; convert the pictures to JPEG, as with `mogrify -format jpg *.HEIC`")
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise BadRow(f"{image.width} x {image.height} is past the limit of {MAX_PIXELS:,} pixels; scale it down")
        if enough:
            image.draft(None, (enough, enough))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    except Image.UnidentifiedImageError as error:
        raise BadRow(f"not an image in one of the formats {', '.join(FORMATS)}") from error
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadRow(f"broken image ({error})") from error
    return image


def rgb(image: Image.Image, background: str = "white") -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's convert would clip 16 bits instead of scaling them.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode == "F":
        raise BadRow("floating-point pixels have no fixed range; save the image with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def in_srgb(image: Image.Image) -> Image.Image:
    """As `rgb`, with the picture's colour profile applied. As in a browser, a damaged profile counts as sRGB."""
    plain = rgb(image)
    if not (profile := image.info.get("icc_profile")):
        return plain
    described = plain  # The pixels in the colour space that the profile describes.
    if image.mode == "CMYK":
        described = image
    elif Image.getmodebase(image.mode) == "L":
        described = plain.convert("L")
    with suppress(ImageCms.PyCMSError):
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(described, io.BytesIO(profile), srgb, outputMode="RGB") or plain
    return plain


def squash(image: Image.Image, size: int, nearest: bool = False) -> np.ndarray:
    """All of the picture, resized to a square."""
    return np.asarray(image.resize((size, size), Image.Resampling.NEAREST if nearest else Image.Resampling.BICUBIC))


def central_box(size: tuple[int, int], picture: tuple[int, int]) -> tuple[int, int, int, int]:
    """The picture's central square, in the pixels of a label of this size that covers the picture."""
    side = min(picture)
    left, top = ((length - side) // 2 for length in picture)
    x, y = size[0] / picture[0], size[1] / picture[1]
    return round(left * x), round(top * y), round((left + side) * x), round((top + side) * y)


def centre(image: Image.Image, picture: tuple[int, int] | None = None) -> Image.Image:
    """What --crop keeps of a picture, or of its label. A square one is the centre already."""
    if image.width == image.height:
        return image
    return image.crop(central_box(image.size, picture or image.size))


def check_shape(label: tuple[int, int], picture: tuple[int, int]) -> None:
    """A label must cover the picture: the same shape at any scale, or already a square."""
    if label[0] != label[1] and abs(np.log(label[0] * picture[1] / (label[1] * picture[0]))) > 0.15:
        raise BadLabel(f"its label is {label} but the upright picture is {picture}; rotate or crop them alike")


def key(picture: Image.Image) -> int:
    """64 bits that stand for a picture's pixels, whatever its file is called and wherever it lies."""
    return int.from_bytes(hashlib.sha256(picture.tobytes()).digest()[:8])


def for_sharing(cell: Cell) -> bytes:
    """A picture's file as curated data keeps it: the same pixels, orientation and colours, and nothing else.

    A JPEG keeps its compressed pixels. Anything else becomes a PNG.
    """
    if isinstance(cell, Image.Image | list | np.ndarray):
        return lossless(decode(cell))
    content = file_bytes(cell)
    with suppress(BadRow, OSError), Image.open(io.BytesIO(content), formats=["JPEG"]) as opened:
        clean = metadata.strip_jpeg(content, opened)
        if clean == content or key(decode(clean)) == key(decode(content)):
            return clean
    return lossless(decode(content))


def lossless(image: Image.Image) -> bytes:
    """A PNG with no notes but transparency and the colour profile. A mode that PNG lacks is converted to sRGB."""
    fits = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    bare = image.copy() if fits else in_srgb(image)
    bare.info = {name: image.info[name] for name in ("icc_profile", "transparency") if fits and name in image.info}
    return png(bare)


def png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def to_tensor(arrays: Sequence[np.ndarray] | np.ndarray, device: torch.device) -> Tensor:
    """uint8 (H, W, 3) arrays to a channels-last (B, 3, H, W) batch in [0, 1]."""
    batch = torch.from_numpy(np.stack(list(arrays)))
    if device.type == "cuda":  # A copy from pinned memory does not wait for the GPU.
        batch = batch.pin_memory().to(device, non_blocking=True)
    return batch.permute(0, 3, 1, 2) / 255


def to_arrays(pictures: Tensor) -> list[np.ndarray]:
    """The reverse of `to_tensor`, to the nearest level."""
    levels = (255 * pictures.clamp(0, 1)).round().byte()
    return list(levels.permute(0, 2, 3, 1).contiguous().cpu().numpy())


def standardise(pictures: Tensor) -> Tensor:
    """With ImageNet's mean and deviation."""
    mean, std = pictures.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (pictures - mean) / std


def truncate(maps: Tensor) -> list[np.ndarray]:
    """(B, H, W) in [0, 1] to 8 bits by truncation, as the paper's protocol does."""
    return list((255 * maps).clamp(0, 255).byte().cpu().numpy())
