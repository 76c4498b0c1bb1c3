"""The three stages on the miniature, as the commands that a user would type."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Literal

import tyro

from cpo import report
from cpo.commands import hints

# Pose is summed up by mean OKS, since the miniature starts at the ceiling of AP.
HEADLINES = {"pose": ("mean_oks", "mean OKS"), "ade20k": ("score", "mIoU"), "canny": ("score", "F1")}


def run(stage: str, *flags: object) -> None:
    words = [str(flag) for flag in flags]
    print(f"\n$ {hints.program(stage)} {hints.joined(words)}", flush=True)
    if code := subprocess.run([sys.executable, "-m", "cpo", stage, *words]).returncode:
        sys.exit(code)


def main(task: Literal["pose", "ade20k", "canny"] = "pose", seed: int = 0, out: str = "") -> None:
    """Curate, train and evaluate on the miniature, in a few minutes and with no download."""
    out = out or f"runs/demo/{task}-seed{seed}"
    shared = ("--task", task, "--tiny", "--seed", seed)
    run("curate", *shared, "--out", f"{out}/curate")
    run("train", *shared, "--data", f"{out}/curate", "--out", f"{out}/train")
    run("evaluate", *shared, "--controlnet", "start", f"{out}/train/controlnet", "--out", f"{out}/evaluate")

    _, tuned = json.loads(Path(out, "evaluate/results.json").read_bytes())["rows"]
    key, name = HEADLINES[task]
    reduction = report.number(tuned, report.derived(key, "error_reduction"))
    print(f"\nThe error in {name} that CPO removed, in percent: {reduction}. See {out}/evaluate/samples.png")


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except KeyboardInterrupt:
        sys.exit(130)
