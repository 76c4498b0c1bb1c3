"""README.md in a trained ControlNet's folder. People publish it, so it names no local path."""

from dataclasses import fields
from pathlib import Path

from cpo.data.dataset import Data
from cpo.objectives import OBJECTIVES
from cpo.report import escape, markdown_table
from cpo.runtime import hub
from cpo.settings import Json
from cpo.training.selection import Selection
from cpo.training.validation import Candidate

# Of the base models that we know, as the hub spells them. What is trained on one inherits its terms.
LICENCES = {
    "stable-diffusion-v1-5/stable-diffusion-v1-5": "creativeml-openrail-m",
    "stabilityai/stable-diffusion-xl-base-1.0": "openrail++",
    "black-forest-labs/FLUX.1-dev": "flux-1-dev-non-commercial-license",
    "miniature:stable-diffusion": "apache-2.0",
    "miniature:photos": "apache-2.0",
}
HUB_LICENCES = ("creativeml-openrail-m", "openrail++", "apache-2.0")  # The hub lists any other as "other".
SETTINGS = ("backbone", "resolution", "crop", "batch_size", "lr", "warmup", "ema", "prompt_dropout", "seed")


def name_of(location: str) -> str:
    """A hub id as it is; of a local path, only the last part."""
    path = Path(location).expanduser()
    return hub.public(str(path.resolve()) if path.exists() else location)


def front_matter(settings: Json) -> str:
    base = settings["base_model"]
    licence = LICENCES.get(base, "same-as-the-base-model")
    lines = ["library_name: diffusers", "tags: [controlnet, condition-preference-optimization]"]
    lines += [f"license: {licence}"] if licence in HUB_LICENCES else ["license: other", f"license_name: {licence}"]
    if base in LICENCES and not base.startswith("miniature:"):
        lines.append(f"base_model: {base}")
        if licence not in HUB_LICENCES:
            lines.append(f"license_link: https://huggingface.co/{base}/blob/main/LICENSE.md")
    return "\n".join(["---", *lines, "---"])


def scores(selection: Selection | None, candidate: Candidate | None) -> str:
    if not selection or not candidate:
        return "None: this run had no validation data."
    validation, start = selection.validation, selection.values(selection.known.get("start", candidate))
    rows = [
        [validation.task.name_of(key), f"{start[key]:.4g}", f"{value:.4g}"]
        for key, value in selection.values(candidate).items()
    ]
    source = validation.data.name
    data = escape(str(source._replace(location=name_of(source.location))))
    use = "was not trained on" if validation.is_held_out else "was trained on"
    choice = " They chose these weights, so the scores are optimistic." if validation.s.publish == "best" else ""
    weights = f"these weights (step {candidate.step}, blend {candidate.blend:g})"
    return (
        f"On {len(candidate.by_example)} images of {data} that it {use}, at CFG {validation.s.cfg:g}.{choice}\n\n"
        + markdown_table(["", "start", weights], rows)
    )


def text(settings: Json, data: Data, selection: Selection | None, candidate: Candidate | None) -> str:
    objective = OBJECTIVES[settings["objective"]]
    own_flags = list(objective.reads)
    if objective.flags:
        own_flags += [field.name for field in fields(objective.flags)]
    base, start = (escape(name_of(settings[key])) for key in ("base_model", "controlnet"))
    origin = [
        ["base model", base],
        ["started from", f"{start}, SHA-256 {settings['controlnet_sha256'][:16]}"],
        ["data", f"{data.count:,} {data.kind} of {escape(name_of(data.name.location))}"],
        ["detector", escape(name_of(settings["detector"]))],
    ]
    values = [[name, escape(name_of(str(settings[name])))] for name in ("objective", "steps", *SETTINGS, *own_flags)]
    licence = LICENCES.get(settings["base_model"])
    terms = f"Its licence is {licence}." if licence else "Look up its licence before you share them."
    sections = [
        front_matter(settings),
        f"# A ControlNet for {escape(settings['task'])}",
        "Trained with a reference implementation of "
        "[Condition Preference Optimization](https://arxiv.org/abs/2511.04753).",
        "## Origin",
        markdown_table(["", ""], origin),
        "## Settings",
        markdown_table(["setting", "value"], values),
        "## Validation scores",
        scores(selection, candidate),
        "## Licence",
        f"These weights inherit the terms of {base}. {terms} The terms of the starting ControlNet and of the "
        "data apply too.",
    ]
    return "\n\n".join(sections) + "\n"
