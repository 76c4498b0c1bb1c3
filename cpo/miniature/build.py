"""Build a miniature from nothing. Seeded; run it again to resume.

    python -m cpo.miniature.build                                  # from the drawn scenes
    python -m cpo.miniature.build --data flowers --name photos     # from any photographs, for Canny

A part that is already in cpo/miniature/weights is kept, so delete what you want remade.
"""

import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Literal

import torch
import tyro
from PIL import Image

import cpo
from cpo import images, presets
from cpo.data.dataset import Data
from cpo.miniature import DETECTORS, FOLDER, SCENES, corpus, pretrain
from cpo.miniature.corpus import Corpus
from cpo.runtime.writing import atomic
from cpo.settings import Common, Json

WORK = Path("runs/miniature")
PARTS = {  # In the order of training.
    "clip": pretrain.clip,
    "stable-diffusion": pretrain.stable_diffusion,
    "pose-detector": pretrain.pose_detector,
    "segmenter": pretrain.segmenter,
    "judge": pretrain.judge,
}
PAIRS = {"pose": 128, "ade20k": 64, "canny": 64}  # Prompts in the shipped pairs.


def publish(folder: Path, name: str) -> None:
    """Copy into the package under a hidden name first, so that a part is either whole or absent."""
    partial = FOLDER / f".partial-{folder.name}"
    left_out = shutil.ignore_patterns(".*", "preview.png", "README.md", "seen.npz")
    shutil.copytree(folder, partial, dirs_exist_ok=True, ignore=left_out)
    (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
    partial.rename(FOLDER / name)


def frozen_models(pictures: Callable[[], Corpus], work: Path, names: dict[str, str]) -> None:
    """Train the parts in `names` that are missing, and publish each under the name given there."""
    work.mkdir(parents=True, exist_ok=True)
    missing = {part: name for part, name in names.items() if not (FOLDER / name).exists()}
    needed = set(missing)
    if "stable-diffusion" in needed:
        needed.add("clip")  # For its text encoder.
    for part, train in PARTS.items():
        if part in needed and not (work / part).exists():
            torch.manual_seed(0)
            train(pictures(), work / part)
        if part in missing:
            publish(work / part, missing[part])


def controlnet(name: str, **flags: object) -> None:
    """From the UNet's encoder, with the plain diffusion loss, like a real ControlNet."""
    schedule: Json = {"steps": 5000, "decay_steps": 5000, "warmup": 100, "batch_size": 32, "lr": 2e-3}
    schedule |= {"prompt_dropout": 0.15, "save_every": 500, "val_data": "none", "hold_out": 0}
    out = WORK / f"train-{name}"
    trained = cpo.train(tiny=True, objective="diffusion", controlnet="new", out=out, **schedule | flags)
    publish(trained.controlnet, name)


def pairs(task: str) -> None:
    """Both kinds of pairs on the same prompts, twice over: loss.py holds the example fixed and varies the pair."""
    for objective in ("cpo", "dpo"):
        for seed in (0, 1):
            name = f"pairs/{task}/{objective}-{seed}"
            if not (FOLDER / name).exists():
                data = f"scenes-{PAIRS[task]}:train"
                cpo.curate(task=task, tiny=True, objective=objective, seed=seed, data=data, out=WORK / name)
                publish(WORK / name, name)


def from_scenes(tasks: list[str]) -> None:
    frozen_models(cache(corpus.of_scenes), WORK, {part: part for part in PARTS})
    for task in tasks:
        if not (FOLDER / f"controlnet-{task}").exists():
            controlnet(f"controlnet-{task}", task=task, base_model=SCENES)
        pairs(task)


def from_photographs(data: str, name: str) -> None:
    @cache
    def views() -> Corpus:
        s = Common(**presets.shared(presets.Choice("canny", tiny=True)), data=data, out="")
        opened = Data(s, presets.task(s, torch.device("cpu")), "train")
        examples = opened.examples(range(opened.count))
        return corpus.of_photographs([e.original for e in examples], [e.prompt for e in examples])

    frozen_models(views, WORK / name, {"stable-diffusion": name})
    if not (FOLDER / f"controlnet-{name}").exists():
        table = WORK / name / "views.parquet"
        if not table.exists():
            write_table(views(), table)
        controlnet(f"controlnet-{name}", task="canny", base_model=f"miniature:{name}", data=table)


def write_table(views: Corpus, path: Path) -> None:
    """The augmented pictures, as data that train.py reads."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = [images.png(Image.fromarray(picture)) for picture in views.pictures.numpy()]
    with atomic(path) as partial:
        pq.write_table(pa.table({"image": files, "prompt": views.prompts}), partial)


def main(task: Literal["all", "pose", "ade20k", "canny"] = "all", data: str = "", name: str = "photos") -> None:
    """Train whatever part is missing. With --data: miniature:NAME and miniature:controlnet-NAME."""
    if data:
        from_photographs(data, name)
    else:
        from_scenes(list(DETECTORS) if task == "all" else [task])


if __name__ == "__main__":
    tyro.cli(main)
