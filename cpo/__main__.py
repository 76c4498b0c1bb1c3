"""`cpo STAGE ...` runs a stage's file, as `python STAGE.py ...` does in a clone."""

import runpy
import sys

COMMANDS = {name: f"cpo.stages.{name}" for name in ("curate", "train", "evaluate", "loss")}
COMMANDS["demo"] = "cpo.commands.demo"


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else ""
    if name not in COMMANDS:
        print(f"usage: cpo {{{','.join(COMMANDS)}}} [--help] ...")
        sys.exit(0 if name in ("-h", "--help") else 2)
    runpy.run_module(COMMANDS[name], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
