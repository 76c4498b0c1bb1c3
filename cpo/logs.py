"""Training logs: a JSON object a line, mirrored to TensorBoard."""

import json
import math
from pathlib import Path
from typing import Any

from cpo import runs
from cpo.distributed import World


class Log:
    """Opening drops what was logged after step `last`, since those steps will run again.

    Every process keeps `rows`, so that all take the same decisions. Only the first writes.
    """

    def __init__(self, path: Path, last: int, world: World) -> None:
        self.path, self.last, self.board = path, last, None
        self.rows: list[dict[str, Any]] = world.on_first(self.rewind)
        if world.rank == 0:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(path.parent / "tensorboard" / path.stem), purge_step=last + 1)

    def rewind(self) -> list[dict[str, Any]]:
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []  # The last may be cut short.
        lines = [line for line in lines if json.loads(line)["step"] <= self.last]
        runs.write(self.path, "".join(line + "\n" for line in lines))
        return [json.loads(line) for line in lines]

    def add(self, step: int, values: dict[str, float]) -> None:
        finite = {key: value for key, value in values.items() if math.isfinite(value)}
        self.rows.append({"step": step} | {key: finite.get(key) for key in values})
        if self.board:
            with self.path.open("a") as file:
                print(json.dumps(self.rows[-1]), file=file)
            for key, value in finite.items():
                self.board.add_scalar(key, value, step)

    def close(self) -> None:
        if self.board:
            self.board.close()
