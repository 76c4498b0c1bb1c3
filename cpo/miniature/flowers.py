"""Make the flowers' three splits from the official archive.

    python -m cpo.miniature.flowers

The photographs are CC BY 2.0. LICENSE.txt, which credits each photographer, is written beside the splits.
"""

import io
import json
import random
import sys
import tarfile
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import tyro
from PIL import Image, ImageOps

from cpo.errors import UserError, require
from cpo.runtime import hub

URL = "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz"
# The photographs that are not for training, in their order. No photographer or near-duplicate crosses splits.
SPLITS = Path(__file__).with_name("flower_splits.json")
SIDE = 96


def row(name: str, content: bytes) -> dict[str, object]:
    picture = ImageOps.fit(Image.open(io.BytesIO(content)).convert("RGB"), (SIDE, SIDE), Image.Resampling.LANCZOS)
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=92)
    flower = name.partition("/")[0].removesuffix("s")
    return {"id": name, "image": {"bytes": jpeg.getvalue()}, "prompt": f"a photo of a {flower}"}


def write_splits(archive: Path, out: Path) -> None:
    files = {}
    with tarfile.open(archive) as tar:
        for member in tar:
            if file := tar.extractfile(member):
                files[member.name.partition("/")[2]] = file.read()
    splits = json.loads(SPLITS.read_bytes())
    listed = {name for names in splits.values() for name in names}
    splits["train"] = sorted(name for name in files if name.endswith(".jpg") and name not in listed)
    random.Random(0).shuffle(splits["train"])

    out.mkdir()
    (out / "LICENSE.txt").write_bytes(files["LICENSE.txt"])
    for split in ("train", "validation", "test"):
        rows = [row(name, files[name]) for name in splits[split]]
        pq.write_table(pa.Table.from_pylist(rows), out / f"{split}.parquet")


def fetch(out: Path = Path("flowers"), archive: Path | None = None) -> Path:
    """Write train.parquet, validation.parquet and test.parquet to a new folder, unless they are there.

    Without --archive, this downloads flower_photos.tgz, which is 218 MB.
    """
    if not (out / "test.parquet").exists():
        require(not out.exists(), f"{out} exists, and does not hold the flowers. Name a new folder.")
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent) as scratch:  # The folder appears only when it is whole.
            if not archive:
                archive = Path(scratch, "flower_photos.tgz")
                with hub.downloading(URL):
                    torch.hub.download_url_to_file(URL, str(archive))
            write_splits(archive, Path(scratch, "splits"))
            Path(scratch, "splits").rename(out)
    return out


if __name__ == "__main__":
    try:
        print(f"The flowers are in {tyro.cli(fetch)}")
    except UserError as error:
        sys.exit(f"Error: {error}")
