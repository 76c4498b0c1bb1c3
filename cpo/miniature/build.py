"""Rebuild the miniature from nothing. Seeded; run it again to resume.

    python -m cpo.miniature.build

A part that is already in cpo/miniature/weights is kept, so delete what you want remade.
"""

import shutil
from pathlib import Path
from typing import Literal

import diffusers
import torch
import tyro

from cpo.demo import run
from cpo.miniature import DETECTORS, FOLDER, pretrain

WORK = Path("runs/miniature")
FROZEN = {
    "clip": pretrain.clip,
    "pose-detector": pretrain.pose_detector,
    "segmenter": pretrain.segmenter,
    "judge": pretrain.judge,
    "stable-diffusion": pretrain.stable_diffusion,
}
PAIRS = {"pose": 128, "ade20k": 64, "canny": 64}  # Prompts in the shipped pairs.


def publish(folder: Path, name: str) -> None:
    """Copy into the package under a hidden name first, so that a part is either whole or absent."""
    partial = FOLDER / f".partial-{folder.name}"
    shutil.copytree(folder, partial, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "preview.png"))
    (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
    partial.rename(FOLDER / name)


def frozen_models() -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    for name, train in FROZEN.items():
        if not (FOLDER / name).exists():
            torch.manual_seed(0)
            train(WORK / name)
            publish(WORK / name, name)


def controlnet(task: str) -> None:
    """From the UNet's encoder, with the plain diffusion loss, like a real ControlNet."""
    if (FOLDER / f"controlnet-{task}").exists():
        return
    untrained, out = WORK / f"untrained-{task}", WORK / f"train-{task}"
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel.from_pretrained(FOLDER / "stable-diffusion/unet")
    diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(16, 16, 32)).save_pretrained(
        untrained
    )
    schedule = "--steps 5000 --decay-steps 5000 --warmup 100 --batch-size 32 --lr 2e-3 --prompt-dropout 0.15"
    flags = f"--task {task} --tiny --objective diffusion {schedule} --save-every 500 --val-every 500"
    run("train", *flags.split(), "--controlnet", untrained, "--out", out)
    publish(out / "controlnet", f"controlnet-{task}")


def pairs(task: str) -> None:
    """Both kinds of pairs on the same prompts, twice over: loss.py holds the example fixed and varies the pair."""
    for objective in ("cpo", "dpo"):
        for seed in (0, 1):
            name = f"pairs/{task}/{objective}-{seed}"
            if not (FOLDER / name).exists():
                flags = f"--task {task} --tiny --objective {objective} --seed {seed} --data scenes-{PAIRS[task]}:train"
                run("curate", *flags.split(), "--out", WORK / name)
                publish(WORK / name, name)


def main(task: Literal["all", "pose", "ade20k", "canny"] = "all") -> None:
    """Train whatever part of the miniature is missing."""
    frozen_models()
    for name in DETECTORS if task == "all" else [task]:
        controlnet(name)
        pairs(name)


if __name__ == "__main__":
    tyro.cli(main)
