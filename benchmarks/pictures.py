"""The README's picture, from the models and the settings that benchmarks/study.py chose.

python benchmarks/pictures.py --flowers flowers
"""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import tyro
from study import STOCK, Study, case_named, sampling

import cpo
from cpo import plots
from cpo.data.examples import Example

DOCS = Path(__file__).resolve().parents[1] / "docs"


def typical(examples: list[Example]) -> list[Example]:
    """Of each kind of flower, the photographs a tenth and a third of the way up in edge pixels. No model has a say."""
    chosen = []
    for prompt in sorted({example.prompt for example in examples}):
        kind = sorted((e for e in examples if e.prompt == prompt), key=lambda example: np.count_nonzero(example.c))
        chosen += [kind[len(kind) // 10], kind[len(kind) // 3]]
    return chosen


def main(flowers: Path = Path("flowers"), work: Path = Path("runs/study")) -> None:
    """Write docs/flowers.png, and print the photographers' credits."""
    study = Study(case_named("flowers", flowers), work / "flowers")
    flags = study.case.flags | study.case.test
    start = cpo.load(**flags)
    examples = typical(start.examples(start.data.count))

    shown = [
        ("Untrained", "start", STOCK),
        ("CPO", "cpo", STOCK),
        ("Untrained, at its best settings", "start", study.chosen("start")),
        ("Guided reward, at its best settings", "guided_reward", study.chosen("guided_reward")),
    ]
    rows, captions = [[example.c for example in examples]], ["Edges"]
    for title, method, point in shown:
        controlnet = study.model(method, study.chosen(method))["controlnet"]
        model = cpo.load(**flags, controlnet=controlnet, **sampling(point))
        rows.append(model.generate(examples))
        captions.append(f"{title}: F1 {np.mean(model.score(examples, rows[-1])):.0f}")
    plots.save(plots.grid(rows, [example.prompt.split()[-1] for example in examples], captions), DOCS / "flowers.png")

    licence = re.findall(r"(\S+) CC-BY by (.*) - (http\S+)", (flowers / "LICENSE.txt").read_text("utf-8"))
    credits = {name: f"[{who}]({where})" for name, who, where in licence}
    print("Photographs by", ", ".join(credits[example.id] for example in examples))


if __name__ == "__main__":
    tyro.cli(main)
