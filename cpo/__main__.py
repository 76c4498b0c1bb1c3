"""`cpo STAGE ...` runs a stage's file, as `python STAGE.py ...` does in a clone."""

import runpy
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
STAGES = PACKAGE / "stages" if (PACKAGE / "stages").is_dir() else PACKAGE.parent  # The wheel has copies.
COMMANDS = {name: STAGES / f"{name}.py" for name in ("curate", "train", "evaluate", "loss")}
COMMANDS["demo"] = PACKAGE / "demo.py"


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else ""
    if name not in COMMANDS:
        print(f"usage: cpo {{{','.join(COMMANDS)}}} [--help] ...")
        sys.exit(0 if name in ("-h", "--help") else 2)
    sys.path.insert(0, str(STAGES))
    runpy.run_path(str(COMMANDS[name]), run_name="__main__")


if __name__ == "__main__":
    main()
