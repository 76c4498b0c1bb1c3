"""How a stage is called, as a command or from Python: plug-ins, flags and error messages."""

import argparse
import errno
import importlib.util
import io
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import torch
import tyro

from cpo.errors import Stopped, UserError, require
from cpo.presets import Choice, check_sides
from cpo.runtime import signals
from cpo.settings import Common, Json, flag

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)


def run_plugin(file: str) -> None:
    require(Path(file).is_file(), f"--plugin {file} does not exist. Name a Python file.")
    spec = importlib.util.spec_from_file_location(f"cpo_plugin_{Path(file).stem}", file)
    if not spec or not spec.loader:
        raise UserError(f"--plugin {file} is not a Python file. Its name must end in .py.")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def as_flag_value(value: object, default: object) -> object:
    """Python callers may give a path for a name, a NumPy scalar for a number, and one value for a list."""
    if isinstance(default, list):
        items = value if isinstance(value, list | tuple) else [value]
        return [as_flag_value(item, None) for item in items]
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, Path) else value


@dataclass
class Stage[S: Common, R]:
    """One of the four top-level files, ready to be called with flags or with keyword arguments."""

    name: str
    defaults: Callable[[Choice], S]
    main: Callable[[S], R]
    tiny: bool = False  # The default of --tiny.

    def default_settings(self, flags: Json) -> S:
        """Run the plug-ins, then let the flags of a Choice decide the other defaults."""
        for file in flags.get("plugin") or []:
            # A plug-in that imports this stage must get the file that is running, which the user may have edited.
            sys.modules.setdefault(f"cpo.stages.{self.name}", sys.modules[self.main.__module__])
            run_plugin(file)
        chosen = {field.name: flags[field.name] for field in fields(Choice) if flags.get(field.name) is not None}
        return self.defaults(replace(Choice(tiny=self.tiny), **chosen))

    def checked(self, s: S, given: set[str]) -> S:
        s = replace(s, given=frozenset(given))
        s.check_types()
        s.check()
        check_sides(s)
        s = s.resolved()
        idle = sorted(s.given & s.unused())
        if idle and int(os.environ.get("RANK", 0)) == 0:
            print(f"Note: no effect with these settings: {', '.join(map(flag, idle))}", file=sys.stderr)
        return s

    def read_flags(self, argv: list[str] | None = None) -> S:
        argv = sys.argv[1:] if argv is None else argv
        first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        first.add_argument("--plugin", action="append")
        first.add_argument("--tiny", action=argparse.BooleanOptionalAction)
        for name in (field.name for field in fields(Choice) if field.type is str):
            first.add_argument(*{flag(name), f"--{name}"}, nargs="?")
        default = self.default_settings(vars(first.parse_known_args(argv)[0]))
        s = tyro.cli(type(default), default=default, args=argv)
        words = (word.partition("=")[0] for word in argv if word.startswith("--"))
        return self.checked(s, {word[2:].replace("-", "_").removeprefix("no_") for word in words})

    def settings(self, **flags: object) -> S:
        """The settings for keyword arguments, which are the flags' names with underscores."""
        early = {name: as_flag_value(value, [] if name == "plugin" else None) for name, value in flags.items()}
        default = self.default_settings(early)
        known = default.values()
        unknown = sorted(flags.keys() - known.keys())
        require(not unknown, f"This stage has no settings {unknown}. It has: {', '.join(known)}.")
        values: Json = {name: as_flag_value(value, known[name]) for name, value in flags.items()}
        return self.checked(replace(default, **values), set(flags))

    def __call__(self, **flags: object) -> R:
        """Run the stage from Python."""
        require("dry_run" not in flags, "dry_run is for commands. From Python, call STAGE.settings(...).")
        return self.main(self.settings(**flags))

    def command(self, argv: list[str] | None = None) -> None:
        """Run the stage as a command."""
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        if isinstance(sys.stdout, io.TextIOWrapper):  # Not every console has Greek letters.
            sys.stdout.reconfigure(errors="backslashreplace")
        signals.stop_on_signals()
        try:
            s = self.read_flags(argv)
            if s.dry_run:
                print(json.dumps(s.values() | s.pending(), indent=1))
            else:
                self.main(s)
        except Stopped as stop:
            print("Stopped. Run the same command again to continue.", file=sys.stderr)
            sys.exit(128 + stop.args[0])
        except UserError as error:
            sys.exit(f"Error: {error}")
        except torch.OutOfMemoryError:
            sys.exit("Error: out of GPU memory. Free the GPU, or lower --micro-batch-size or --resolution.")
        except OSError as error:
            if error.errno not in DISK_ERRORS:
                raise
            sys.exit(f"Error: {error}. Free some space or fix the permissions, then run the same command to continue.")
