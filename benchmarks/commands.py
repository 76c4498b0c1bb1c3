"""Time each stage as a whole command on the miniature, for each task and objective, at two sizes.

python benchmarks/commands.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def measure(stage: str, flags: str) -> str:
    """Wall time and peak memory, start-up included."""
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        words = [sys.executable, str(ROOT / f"{stage}.py"), "--tiny", "--device", "cpu", "--out", out, *flags.split()]
        process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(words)}")
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB"


def main() -> None:
    cases = [
        (stage, f"--task {task} --data scenes-{{}}:train", 64)
        for stage in ("curate", "evaluate")
        for task in ("pose", "ade20k", "canny")
    ]
    cases += [
        ("train", f"--task ade20k --objective {objective} --val-data none --steps {{}}", 5)
        for objective in ("cpo", "dpo", "reward", "diffusion")
    ]
    print("| `--tiny` command | N | at N | at 10 N |\n|---|---|---|---|")
    for stage, flags, size in cases:
        small, large = (measure(stage, flags.format(n)) for n in (size, 10 * size))
        print(f"| `{stage}.py {flags.format('N')}` | {size} | {small} | {large} |", flush=True)


if __name__ == "__main__":
    main()
