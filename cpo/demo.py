"""The three stages on the miniature, as the commands that a user would type."""

import shlex
import subprocess
import sys
from typing import Literal

import tyro

from cpo.cli import command


def run(stage: str, *flags: object) -> None:
    words = [str(flag) for flag in flags]
    print(f"\n$ {command(stage)} {shlex.join(words)}", flush=True)
    if code := subprocess.run([sys.executable, "-m", "cpo", stage, *words]).returncode:
        sys.exit(code)


def main(task: Literal["pose", "ade20k", "canny"] = "pose", seed: int = 0, out: str = "") -> None:
    """Curate, train and evaluate on the miniature, in a few minutes and with no download."""
    out = out or f"runs/demo/{task}-seed{seed}"
    shared = ("--task", task, "--tiny", "--seed", seed)
    run("curate", *shared, "--out", f"{out}/curate")
    run("train", *shared, "--data", f"{out}/curate", "--out", f"{out}/train")
    run("evaluate", *shared, "--controlnet", "start", f"{out}/train/controlnet", "--out", f"{out}/evaluate")


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except KeyboardInterrupt:
        sys.exit(130)
