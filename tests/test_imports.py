"""Imports point one way."""

import ast

import pytest
from helpers import ROOT

# A module may import from its own line and those above it.
LAYERS = [
    "errors metadata settings columns miniature miniature.scenes",
    "runtime images",
    "tasks backbones",
    "data.formats",
    "data",
    "models batches objectives metrics report plots variance_report study_results",
    "presets",
    "commands",
    "curation training evaluation variance interactive",
    "notebook",
    "__init__ __main__ stages miniature.corpus miniature.pretrain miniature.build miniature.flowers",
]
RANKS = {name: rank for rank, line in enumerate(LAYERS) for name in line.split()}
MODULES = sorted(ROOT.glob("cpo/**/*.py"))
STAGES = {"curate", "train", "evaluate", "loss"}


def imports(path):
    """Also those inside functions, and those only for types."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part(name):
    """The entry of LAYERS that holds cpo.NAME."""
    words = name.split(".")[1:] or ["__init__"]
    return ".".join(words[:2]) if ".".join(words[:2]) in RANKS else words[0]


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_module_imports_only_what_lies_below_it(path):
    own = part(".".join(path.relative_to(ROOT).with_suffix("").parts))
    used = {part(name) for name in imports(path) if name.split(".")[0] == "cpo"}
    assert [name for name in used if RANKS[name] > RANKS[own]] == []
    assert not {"tasks", "backbones"} <= used | {own} or own not in ("tasks", "backbones")
    assert own == "stages" or not (STAGES & {name.split(".")[0] for name in imports(path)} or "stages" in used)


def test_only_the_presets_use_both_registries():
    def uses_both(path):
        return {"cpo.tasks.TASKS", "cpo.backbones.BACKBONES"} <= set(imports(path))

    assert [path.name for path in [*MODULES, *ROOT.glob("*.py")] if uses_both(path)] == ["presets.py"]


@pytest.mark.parametrize("stage", sorted(STAGES))
def test_a_stage_imports_no_other_but_the_equations(stage):
    names = {name.removeprefix("cpo.stages.").split(".")[0] for name in imports(ROOT / f"{stage}.py")}
    assert names & STAGES <= {"loss"}
