"""How a command starts and ends: flags, signals and error messages."""

import argparse
import errno
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from typing import Any, TypeVar

import torch
import tyro

from cpo.errors import Stopped, UserError
from cpo.settings import Common, preset

S = TypeVar("S", bound=Common)
Defaults = Callable[[dict[str, Any]], dict[str, Any]]  # From a preset to a stage's own defaults.
SIGNALS = (signal.SIGINT, signal.SIGTERM)


def parse(kind: type[S], defaults: Defaults, argv: list[str] | None = None, tiny: bool = False) -> S:
    """Read the flags. Four of them choose the others' defaults, so those are read first."""
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--task", default="pose")
    first.add_argument("--backbone", default="sd15")
    first.add_argument("--objective", default="cpo")
    first.add_argument("--tiny", action=argparse.BooleanOptionalAction, default=tiny)
    chosen = preset(**vars(first.parse_known_args(argv)[0]))
    values = chosen | defaults(chosen)
    default = kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})
    settings = tyro.cli(kind, default=default, args=argv)
    settings.check()
    return settings


def command(stage: str) -> str:
    """How to run a stage: as a file in a clone, through `cpo` anywhere else."""
    return f"python {stage}.py" if os.path.isfile(f"{stage}.py") and os.path.isdir("cpo") else f"cpo {stage}"


def on_signal(number: int, _: object) -> None:
    raise Stopped(number)


@contextmanager
def signals_held() -> Iterator[list[int]]:
    """Note signals in a list instead of stopping, so that a loop can save first."""
    received: list[int] = []
    before = [signal.signal(number, lambda number, _: received.append(number)) for number in SIGNALS]
    try:
        yield received
    finally:
        for number, handler in zip(SIGNALS, before, strict=True):
            signal.signal(number, handler)


def run(main: Callable[[S], object], read_flags: Callable[[], S]) -> None:
    """Run a stage as a command."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    for number in SIGNALS:
        signal.signal(number, on_signal)
    try:
        settings = read_flags()
        if settings.dry_run:
            print(json.dumps(asdict(settings), indent=1))
        else:
            main(settings)
    except Stopped as stop:
        print("Stopped. Run the same command again to continue.", file=sys.stderr)
        sys.exit(128 + stop.args[0])
    except UserError as error:
        sys.exit(f"Error: {error}")
    except torch.OutOfMemoryError:
        sys.exit("Error: out of memory. Lower --micro-batch-size (training) or --batch-size (sampling) and run again.")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS):
            raise
        sys.exit(f"Error: {error}. Free some space or fix the permissions, then run the same command to continue.")
