"""The flags that the stages share, in four groups. Fields without a default get one from cpo.presets."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self, get_type_hints

import typeguard
import tyro

from cpo.errors import UserError, require

type Json = dict[str, Any]
Side = Literal["both", "prompted"]  # Not a `type` statement, which would hide the choices in error messages.


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """A stage's flags. They are checked and resolved once, for a command and a Python call alike, and never change."""

    given: tyro.conf.Suppress[frozenset[str]] = frozenset()  # The flags that the user set.

    def values(self) -> Json:
        return {name: value for name, value in asdict(self).items() if name != "given"}

    def check_types(self) -> None:
        every_item = typeguard.CollectionCheckStrategy.ALL_ITEMS
        for name, kind in get_type_hints(type(self)).items():
            try:
                typeguard.check_type(getattr(self, name), kind, collection_check_strategy=every_item)
            except typeguard.TypeCheckError:
                expected = kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")
                raise UserError(f"{name} is {getattr(self, name)!r}. Give a value of the type {expected}.") from None

    def check(self) -> None:
        """Refuse bad values."""

    def resolved(self) -> Self:
        """With short names spelled out, and with the values of a run that is being continued."""
        return self

    def pending(self) -> dict[str, str]:
        """The settings that depend on the data or the models, each with how it will be found."""
        return {}

    def unused(self) -> set[str]:
        """The flags that have no effect with these settings."""
        return set()

    def at_least(self, lowest: float, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            for number in value if isinstance(value, list) else [value]:
                valid = number in (None, "auto") or lowest <= number < math.inf
                require(valid, f"{flag(name)} is {number}. Give a finite value of at least {lowest}.")


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """Where and how a stage runs."""

    tiny: bool = False
    """Take the defaults of the miniature, which runs on a laptop."""
    plugin: tyro.conf.UseAppendAction[list[str]] = field(default_factory=list)
    """A Python file to run first, which may add tasks, detectors, backbones and objectives."""
    out: str
    """An empty folder, or this stage's own: the same command then resumes."""
    device: str = "auto"
    """auto, cuda or cpu."""
    dry_run: bool = False
    """Print the resolved settings and load nothing."""


@dataclass(frozen=True, kw_only=True)
class Resolution(Options):
    """The one flag that models and data both read."""

    resolution: int
    """The side of the square that images and conditions are resized to."""

    def check(self) -> None:
        super().check()
        self.at_least(1, "resolution")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Resolution):
    """The diffusion model, and how it is sampled."""

    backbone: str
    """sd15, sdxl, dinov2 or flux."""
    base_model: str
    """Every model is a hub id (owner/name[/subfolder]) or a local path."""
    seed: int = 0
    precision: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    """auto: the backbone's half precision on CUDA, float32 on the CPU."""
    compile: Literal["auto", "on", "off"] = "auto"
    """auto: on CUDA, for runs long enough to repay it."""
    sampler_steps: int
    negative_prompt: str = ""
    control_scale: float = 1.0
    """Multiplies the ControlNet's output when sampling."""
    control_side: Side = "both"
    """The halves of CFG that get the ControlNet. With `prompted`, CFG also guides towards the condition."""
    adapter: str = "facebook/dinov2-small"
    """With --backbone dinov2: the model that a plain ControlNet's new adapter starts from."""
    adapter_resize: Literal["nearest", "bicubic"]
    """With --backbone dinov2: how conditions are enlarged, unless the checkpoint says."""

    def check(self) -> None:
        super().check()
        self.at_least(1, "sampler_steps")
        self.at_least(0, "seed", "control_scale")


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Resolution):
    """The kind of condition, and how it is detected and read."""

    task: str
    """pose, ade20k, cocostuff, canny, hed, lineart or depth."""
    detector: str
    """R in the paper: finds losers, and conditions where the data has none."""
    judge: str
    """The detector that scores."""
    crop: bool = False
    """Take the central square of each image and its labels, instead of squashing them."""
    condition_column: str = ""
    """A column, or a subfolder of an image folder. `none` detects every condition instead."""
    label_ids: Literal["panoptic", "stuff171", "stuff182"] = "panoptic"
    """How cocostuff label maps number their classes."""
    snap_colours: bool = False
    """Read a label map's off-palette colours as the nearest class."""


@dataclass(frozen=True, kw_only=True)
class DataOptions(TaskOptions):
    """The data, and which of its columns to read."""

    data: str
    """A hub dataset, Parquet, an image folder, a table, and more: see docs/data.md. NAME:SPLIT picks a split."""
    limit: int | None = None
    """Use only the first rows. A hub dataset is then streamed."""
    image_column: str = ""
    prompt_column: str = ""
    image_dir: str = ""
    """The pictures of a table or COCO file, if they are not beside it."""
    caption_file: str = ""
    """COCO's caption JSON, if it is not beside the keypoints."""
    colour_profiles: bool = True
    """Convert photographs to sRGB by their colour profiles. Off on the paper's data, as in the authors' code."""

    def check(self) -> None:
        super().check()
        self.at_least(1, "limit")


# The flags that say how a data set is to be read. They travel with its name.
COLUMN_FLAGS = ("image_column", "prompt_column", "condition_column")
PATH_FLAGS = ("image_dir", "caption_file")
READING_FLAGS = (*COLUMN_FLAGS, *PATH_FLAGS, "label_ids", "snap_colours")


@dataclass(frozen=True, kw_only=True)
class Common(DataOptions, ModelOptions, RunOptions):
    """What every stage has."""


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Common):
    """What training takes, whatever the objective."""

    objective: str
    """cpo, guided, guided-reward, dpo, reward (ControlNet++) or diffusion (plain fine-tuning)."""
    recipe: Literal["paper", "measured"]
    """Whose defaults the flags below take: the paper's on its data and models, and ours on anything else."""
    controlnet: str
    """Where training starts, and the frozen reference. Also: start, plain, released, new."""
    steps: int
    """By default, no more than makes 100 epochs of your own data."""
    batch_size: int
    """Examples a step, over all ranks."""
    micro_batch_size: int | None = None
    """Examples a forward pass, on one rank. By default, what fits. It changes results only by rounding."""
    cache_gib: float = 16.0
    """The most temporary disk for keeping the VAE's and text encoder's outputs between epochs. Up to 1 GiB of main
    memory also keeps decoded pictures. 0 keeps nothing. It changes no result."""
    lr: float | Literal["auto"]
    """The learning rate. auto: the one at which a step changes the prediction by a set share of the control."""
    warmup: int
    decay_steps: int | None = None
    """Lower the learning rate linearly, to zero after this step."""
    ema: bool
    """Publish a moving average of the weights, as the released code does."""
    prompt_dropout: float
    save_every: int
    keep: int = 2
    """How many checkpoints to keep."""
    publish: Literal["last", "best"]
    """What controlnet/ gets. best: of the checkpoints and their blends with the start, the best within budget."""
    fid_model: str
    """With --publish best: the model for validation's FID, as in evaluate.py. With none, patch_fid serves."""
    fid_budget: float = 0.025
    """With --publish best: the share by which validation's FID may exceed the start's."""
    colour_budget: float | None
    """With --publish best: the largest colour shift from the start's images, in Lab units."""
    hold_out: float
    """The share of your data that is kept from training, if it has no validation split. 0 for none."""
    val_data: str
    """Held-out images, or none. auto: your data's validation split, or its held-out share."""
    val_limit: int = 64
    val_every: int
    cfg: float
    """Guidance scale for validation."""

    def check(self) -> None:
        super().check()
        self.at_least(1, "steps", "batch_size", "micro_batch_size", "save_every", "keep", "val_limit", "val_every")
        self.at_least(0, "cache_gib", "lr", "warmup", "cfg", "fid_budget", "colour_budget")
        self.at_least(self.steps, "decay_steps")
        require(0 <= self.prompt_dropout <= 1, "--prompt-dropout is a share. Give a value from 0 to 1.")
        check_hold_out(self.hold_out)

    def unused(self) -> set[str]:
        budgets = {"fid_model", "fid_budget", "colour_budget"}
        if self.val_data == "none":
            return {*VALIDATION_FLAGS, *budgets, "publish"}
        return budgets if self.publish == "last" else set()


SAMPLING_FLAGS = ("sampler_steps", "negative_prompt", "control_scale", "control_side")
GRID_FLAGS = ("cfg", "control_scale", "control_side")  # Evaluation takes several values of each.
VALIDATION_FLAGS = ("val_limit", "val_every", "cfg", "judge", *SAMPLING_FLAGS)


def check_hold_out(share: float) -> None:
    require(share == 0 or 0.001 <= share <= 0.5, f"--hold-out is {share}. Give a share from 0.001 to 0.5, or 0.")


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(Common):
    """What to score, and with what."""

    controlnet: list[str] = field(default_factory=lambda: ["start"])
    """Error reduction is against the first. Also: start, plain, released."""
    generated: list[str] = field(default_factory=list)
    """Folders of another method's images, named as --export says. With no value after --controlnet, only these."""
    export: str = ""
    """Only write the conditions and prompts to this folder, for another method to use."""
    cfg: list[float]
    """Every ControlNet is sampled at each combination of --cfg, --control-scale and --control-side."""
    control_scale: list[float] = field(default_factory=lambda: [1.0])  # type: ignore[assignment]
    """Multiplies the ControlNet's output when sampling."""
    control_side: list[Side] = field(default_factory=lambda: ["both"])  # type: ignore[assignment]
    """The halves of CFG that get the ControlNet. With `prompted`, CFG also guides towards the condition."""
    samples: int
    """Images for each prompt."""
    batch_size: int
    """Images sampled at once, on one process."""
    clip_model: str
    """Or none."""
    fid_model: str
    """inception, a file of its weights, a CLIP or DINOv2 model whose features to use instead, or none."""
    fid_budget: float = 0.05
    """More control counts as a gain only if FID rises by no more than this share of the first row's."""
    colour_budget: float = 6.0
    """Likewise, the images' mean Lab colour may move no further than this from the first row's."""

    def check(self) -> None:
        super().check()
        self.at_least(1, "samples", "batch_size")
        self.at_least(0, "cfg", "fid_budget", "colour_budget")
        require(self.generated or self.controlnet, "Nothing to score. Give --controlnet or --generated.")
        for name in GRID_FLAGS:
            require(getattr(self, name), f"Give {flag(name)} at least one value.")

    def resolved(self) -> Self:
        distinct: Json = {name: list(dict.fromkeys(getattr(self, name))) for name in GRID_FLAGS}
        return replace(self, **distinct)

    def unused(self) -> set[str]:
        sampling = {"cfg", *SAMPLING_FLAGS, "base_model", "precision", "compile"}
        if self.export:
            scoring = {"judge", "clip_model", "fid_model", "fid_budget", "colour_budget"}
            return sampling | scoring | {"out", "controlnet", "generated", "labels", "seed"}
        return set() if self.controlnet else sampling
