"""Training logs: a JSON object a line, mirrored to TensorBoard."""

import json
import math
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary

from cpo.runtime.distributed import World
from cpo.runtime.writing import write
from cpo.settings import Json


class Log:
    """One log file. Opening it drops what was logged after step `last`, since those steps will run again.

    Every rank keeps `rows`, so that all take the same decisions. Only the first writes.
    """

    def __init__(self, path: Path, last: int, world: World) -> None:
        self.path, self.last, self.board = path, last, None
        self.rows: list[Json] = world.on_first(self.rewind)
        if world.rank == 0:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(path.parent / "tensorboard" / path.stem), purge_step=last + 1)

    def rewind(self) -> list[Json]:
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []  # The last may be cut short.
        lines = [line for line in lines if json.loads(line)["step"] <= self.last]
        write(self.path, "".join(line + "\n" for line in lines))
        return [json.loads(line) for line in lines]

    def add(self, step: int, values: dict[str, float], **notes: object) -> None:
        finite = {key: value for key, value in values.items() if math.isfinite(value)}
        self.rows.append({"step": step} | {key: finite.get(key) for key in values} | notes)
        if self.board and self.board.file_writer:
            with self.path.open("a") as file:
                print(json.dumps(self.rows[-1]), file=file)
            scalars = [Summary.Value(tag=key, simple_value=value) for key, value in finite.items()]
            self.board.file_writer.add_summary(Summary(value=scalars), step)  # One event, not one for each.

    def show(self, step: int, picture: Path) -> None:
        if self.board:
            self.board.add_image("samples", np.asarray(Image.open(picture).convert("RGB")), step, dataformats="HWC")

    def close(self) -> None:
        if self.board:
            self.board.close()
