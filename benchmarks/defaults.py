"""What train.py's defaults give on a user's own folder. A stopped run continues where it was.

    python benchmarks/defaults.py flowers     # 300 photographs, three seeds, scored on the test flowers
    python benchmarks/defaults.py mistakes    # the same with ten times the learning rate, and five times the steps
    python benchmarks/defaults.py drawings    # the drawn tasks as folders, and the docs' brightness plug-in

Each stores its rows in benchmarks/results/, from where tables.py puts them in docs/results.md.
"""

import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import pyarrow.parquet as pq
import tables
import tyro

import cpo
from cpo import miniature
from cpo.errors import UserError
from cpo.miniature import scenes
from cpo.report import derived
from cpo.runtime.runs import read_settings
from cpo.runtime.writing import write_json
from cpo.settings import Json

EXTENDING = Path(__file__).resolve().parents[1] / "docs/extending.md"
PICTURES = 300
SEEDS = (0, 1, 2)
PHOTOS: Json = {"task": "canny", "tiny": True, "base_model": miniature.PHOTOS}
# No anchor and no choice, at a rate tuned by task.
FIXED_RATE: Json = {"recipe": "paper", "beta": "auto", "margin": "auto"}


def photographs(flowers: Path, folder: Path) -> Path:
    """The first training flowers as JPEG files, with no captions."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, row in enumerate(pq.read_table(flowers / "train.parquet").slice(0, PICTURES).to_pylist()):
        (folder / f"{index:03}.jpg").write_bytes(row["image"]["bytes"])
    return folder


def drawings(folder: Path) -> Path:
    """The first training scenes as PNG files with captions, and no labels."""
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(PICTURES):
        scene = scenes.scene("train", index)
        scene["image"].save(folder / f"{index:03}.png")
        (folder / f"{index:03}.txt").write_text(scene["prompt"])
    return folder


def trained(out: Path, **flags: object) -> Path | None:
    """The published ControlNet; None if the run refused to publish one."""
    if not (out / "controlnet").exists():
        with suppress(UserError):
            cpo.train(**flags, out=out)
    return out / "controlnet" if (out / "controlnet").exists() else None


def compare(models: dict[str, Path | None], key: str = "score", start: object = "start", **flags: object) -> list[Json]:
    published = {name: model for name, model in models.items() if model}
    results = cpo.evaluate(**flags, controlnet=[start, *published.values()], labels=["start", *published])
    rows = [
        {
            "label": row["label"],
            "score": row[key],
            "difference": row[derived(key, "difference")],
            "difference_ci": row[derived(key, "difference") + "_ci"],
            "fid_ratio": row["fid"] / results["rows"][0]["fid"],
            "colour_shift": row["colour_shift"],
        }
        for row in results["rows"]
    ]
    return rows + [{"label": name} for name in models if name not in published]


def on_flowers(part: str, flowers: Path, work: Path) -> list[Json]:
    folder = photographs(flowers, work / "photos")
    models: dict[str, Path | None] = {}
    for objective in ("cpo", "guided", "guided-reward"):
        for seed in SEEDS if part == "flowers" else SEEDS[:1]:
            flags: Json = PHOTOS | {"objective": objective, "data": folder, "seed": seed}
            if objective == "cpo":
                flags["data"] = cpo.curate(**flags, out=work / f"triplets-{seed}").folder
            run = work / f"{objective}-{seed}"
            usual = trained(run, **flags)
            if part == "flowers":
                models[f"{objective}, seed {seed}"] = usual
                continue
            for name, factor in (("lr", 10), ("steps", 5)):
                changed = flags | {name: factor * read_settings(run)[name]}
                models[f"{objective}, {factor} x {name}"] = trained(work / f"{objective}-{name}", **changed)
    return compare(models, **PHOTOS, data=flowers / "test.parquet", out=work / "scores")


def on_drawings(work: Path) -> list[Json]:
    folder, plugin, rows = drawings(work / "drawings"), work / "brightness.py", []
    plugin.write_text(re.findall(r"```python\n(.*?)```", EXTENDING.read_text(), re.DOTALL)[1])
    for task in ("pose", "ade20k", "canny", "brightness"):
        flags: Json = {"task": task, "tiny": True}
        source: Json = {"data": folder}
        start, fixed_rate = "start", FIXED_RATE
        if task == "brightness":  # As in docs/extending.md.
            flags, source, fixed_rate = flags | {"plugin": plugin}, {"limit": 512}, FIXED_RATE | {"lr": 1e-4}
            start = str(trained(work / "brightness-new", **flags, objective="diffusion", controlnet="new"))
        triplets = cpo.curate(**flags, **source, controlnet=start, out=work / f"{task}-triplets").folder
        training = flags | {"controlnet": start, "data": triplets}
        models = {
            "CPO, fixed rate": trained(work / f"{task}-fixed", **training, **fixed_rate),
            "CPO, defaults": trained(work / f"{task}-cpo", **training),
            "guided, defaults": trained(work / f"{task}-guided", **training, objective="guided"),
        }
        if task in ("ade20k", "canny"):  # The others have no reward.
            rewarded = flags | source | {"objective": "guided-reward"}
            models["guided-reward, defaults"] = trained(work / f"{task}-guided-reward", **rewarded)
        key = "mean_oks" if task == "pose" else "score"
        scored = compare(models, key, start, **flags, data="scenes:test", out=work / f"{task}-scores")
        rows += [row | {"task": task} for row in scored]
    return rows


def main(
    part: Literal["flowers", "mistakes", "drawings"],
    /,
    flowers: Path = Path("flowers"),
    work: Path = Path("runs/defaults"),
) -> None:
    """Train with every default, and score on the test split."""
    rows = on_drawings(work) if part == "drawings" else on_flowers(part, flowers, work)
    write_json(tables.RESULTS / f"{part}.json", {"rows": rows})
    print("\n" + tables.defaults(part))


if __name__ == "__main__":
    tyro.cli(main)
