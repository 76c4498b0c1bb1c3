"""What the report calls models, data and settings."""

from collections import Counter
from pathlib import Path

from cpo.runtime import hub
from cpo.settings import Json


def without_folders(name: str) -> str:
    """A path, relative or absolute, without the folders above it. A hub id stays whole."""
    parts = Path(name).parts
    is_local = len(parts) > 1 and Path(parts[0]).is_dir()
    return hub.public(str(Path(name).absolute()) if is_local else name)


def of_models(results: Json) -> dict[str, str]:
    """For each label in the rows, the name to show. A label of the user's own is shown as it is."""
    labels = list(dict.fromkeys(row["label"] for row in results["rows"]))
    if results["protocol"]["labels"]:
        return {label: label for label in labels}
    short = [without_folders(label) for label in labels]
    counts = Counter(short)
    numbered = [name if counts[name] == 1 else f"{name} ({place})" for place, name in enumerate(short, 1)]
    return dict(zip(labels, numbered, strict=True))


def of_setting(row: Json) -> str:
    """How a row was sampled. Empty for another method's images."""
    if row["cfg"] is None:
        return ""
    side = "both sides" if row["control_side"] == "both" else "prompted side"
    return f"CFG {row['cfg']:g}, scale {row['control_scale']:g}, {side}"
