"""The flags that all stages share, and where their defaults come from."""

import math
import shlex
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from cpo import miniature
from cpo.backbones import BACKBONES
from cpo.errors import require
from cpo.tasks import TASKS


@dataclass(kw_only=True)
class Common:
    task: str
    """pose, ade20k, cocostuff, canny, hed, lineart or depth."""
    tiny: bool = False
    """Take the defaults of the miniature, which runs on a laptop."""
    backbone: str
    """sd15, dinov2 or flux."""
    base_model: str
    """Every model is a hub id (owner/name[/subfolder]) or a local path."""
    data: str
    """A hub dataset, Parquet, an Arrow folder, an image folder, a table or COCO keypoints. NAME:SPLIT picks a split."""
    limit: int | None = None
    """Use only the first rows. A hub dataset is then streamed."""
    out: str
    """Running the same command again resumes what is in this folder."""
    seed: int = 0
    resolution: int
    """Images and conditions are squashed to this square."""
    device: str = "auto"
    """auto, cuda or cpu."""
    precision: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    """auto: the backbone's half precision on CUDA, float32 on the CPU."""
    compile: Literal["auto", "on", "off"] = "auto"
    """auto: on CUDA, for runs long enough to repay it."""
    dry_run: bool = False
    """Print the resolved settings and load nothing."""

    sampler_steps: int = 20
    negative_prompt: str = ""
    control_scale: float = 1.0
    """Multiplies the ControlNet's output when sampling."""
    detector: str
    """R in the paper: finds losers, and conditions where the data has none."""
    judge: str
    """The detector that scores."""
    adapter: str = "facebook/dinov2-small"
    """With --backbone dinov2: the model that a plain ControlNet's new adapter starts from."""
    adapter_resize: Literal["nearest", "bicubic"]
    """With --backbone dinov2: how conditions are enlarged, unless the checkpoint says."""

    image_column: str = ""
    prompt_column: str = ""
    condition_column: str = ""
    """A column, or a subfolder of an image folder. `none` detects every condition instead."""
    label_ids: Literal["panoptic", "stuff171", "stuff182"] = "panoptic"
    """How cocostuff label maps number their classes."""
    snap_colours: bool = False
    """Read a label map's off-palette colours as the nearest class."""
    image_dir: str = ""
    """The pictures of a table or COCO file, if they are not beside it."""
    caption_file: str = ""
    """COCO's caption JSON, if it is not beside the keypoints."""

    def check(self) -> None:
        self.at_least(1, "limit", "resolution", "sampler_steps")
        self.at_least(0, "seed", "control_scale")

    def at_least(self, lowest: float, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            for number in value if isinstance(value, list) else [value]:
                valid = number is None or lowest <= number < math.inf
                require(valid, f"--{name.replace('_', '-')} is {number}. Give a finite value of at least {lowest}.")

    def locate_controlnet(self, name: str) -> str:
        """`start`, `plain` and `released` stand for the task's own ControlNets."""
        if name not in ("start", "plain", "released"):
            return name
        found = preset(self.task, self.backbone, self.tiny)[name]
        require(found, f"No '{name}' ControlNet is known for this task and backbone. Name one with --controlnet.")
        return str(found)

    def data_flags(self) -> str:
        """The flags that select this task, for commands that we print."""
        backbone = f" --backbone {self.backbone}" * (self.backbone != "sd15")
        return f"--task {self.task}{backbone}{' --tiny' * self.tiny}"

    def changed_flags(self, *names: str) -> str:
        """Those of the named flags that are not at their defaults, for the next stage's command."""
        usual = preset(self.task, self.backbone, self.tiny)
        usual |= {"controlnet": usual["start"], "device": "auto"}
        changed = (name for name in names if getattr(self, name) != usual[name])
        return "".join(f" --{name.replace('_', '-')} {shlex.quote(str(getattr(self, name)))}" for name in changed)


def preset(task: str, backbone: str = "sd15", tiny: bool = False, objective: str = "cpo") -> dict[str, Any]:
    """The task's row, overlaid by the backbone's and then by the miniature's."""
    require(task in TASKS, f"--task {task} is unknown. Choose from {', '.join(TASKS)}.")
    require(backbone in BACKBONES, f"--backbone {backbone} is unknown. Choose from {', '.join(BACKBONES)}.")
    row = TASKS[task]
    values = asdict(row) | {"task": task, "backbone": backbone, "tiny": tiny, "objective": objective}
    values["adapter_resize"] = "nearest" if row.kind.discrete else "bicubic"
    values["runs"] = f"runs/{task}{f'-{backbone}' * (backbone != 'sd15')}{'-tiny' * tiny}"
    values |= {"overrides": {}, "sampling_batch": 16} | BACKBONES[backbone].preset(values)
    return values | (miniature.preset(task, backbone, objective) if tiny else {})


def common(task: str, tiny: bool = False, backbone: str = "sd15", **changes: Any) -> Common:
    """Settings for use from Python, as in the notebooks."""
    values = preset(task, backbone, tiny)
    values |= {"data": values["evaluation_data"], "out": values["runs"]}
    return Common(**{field.name: values[field.name] for field in fields(Common) if field.name in values} | changes)
