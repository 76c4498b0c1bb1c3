"""What an objective is given, and what it declares. Ours are in train.py."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, make_dataclass
from typing import Literal, NamedTuple, TypedDict

from torch import Tensor

from cpo.backbones.base import Backbone, Noisy
from cpo.data.examples import Kind
from cpo.errors import require
from cpo.models import Model
from cpo.tasks import Task

type Terms = dict[str, Tensor]  # (B,) values, "loss" among them. The mean of each is logged.


class Models(NamedTuple):
    """What an objective runs its passes on."""

    backbone: Backbone
    policy: Model  # ε_θ
    reference: Model  # ε_ref. For an objective that declares none, this is the policy again.
    task: Task


class RecipeChanges(TypedDict, total=False):
    """Defaults of train.py's flags: one layer of those that cpo.presets merges."""

    controlnet: str
    steps: int
    batch_size: int
    lr: float | Literal["auto"]
    warmup: int
    beta: float | Literal["auto"]
    margin: float | Literal["auto"]
    reg_weight: float
    regulariser: Literal["fresh", "shared"]
    anchor: float | Literal["auto"]
    reward_weight: float
    publish: Literal["last", "best"]
    colour_budget: float | None
    prompt_dropout: float
    ema: bool
    save_every: int
    val_every: int


CPO_FLAGS = ("beta", "margin", "reg_weight", "regulariser", "reversed_hinge", "anchor")
REWARD_FLAGS = ("reward_model", "reward_weight", "reward_max_t")
GUIDED_FLAGS = ("guidance_weight", "anchor")


@dataclass(frozen=True)
class Objective:
    """A training loss, and what it needs. The defaults describe a loss on CPO's data."""

    terms: Callable[..., Terms]  # Of (models, batch, settings).
    data: tuple[Kind, ...] = ("triplets",)  # The kinds that it can train on, the usual one first.
    reads: tuple[str, ...] = CPO_FLAGS  # Of the three groups above. The others are named as having no effect.
    has_reference: bool = True
    recipe: RecipeChanges = field(default_factory=RecipeChanges)  # Where its defaults are not Table 9's,
    measured: RecipeChanges = field(default_factory=RecipeChanges)  # and further changes under --recipe measured.
    alpha_r: float = 1.0  # --beta auto sets α r to this.
    step_size: float = 0.07  # --lr auto makes a step change the prediction by this share of the ControlNet's effect.
    flags: type | None = None  # A dataclass whose fields become flags of train.py.

    def settings[S](self, common: type[S]) -> type[S]:
        """train.py's settings, with this objective's own flags added."""
        if self.flags is None:
            return common
        vars(self.flags)["__dataclass_params__"].frozen = True  # A frozen dataclass may have only frozen bases.
        bases, namespace = (self.flags, common), {"__doc__": common.__doc__}
        return make_dataclass(common.__name__, [], bases=bases, namespace=namespace, frozen=True, kw_only=True)


OBJECTIVES: dict[str, Objective] = {}
# For a function of terms, the part of it that no trained weight enters. Training may run that ahead.
FROZEN_PASSES: dict[Callable[..., Terms], Callable[..., Sequence[Noisy | Tensor]]] = {}


def named(name: str) -> Objective:
    require(name in OBJECTIVES, f"--objective {name} is unknown. Choose from {', '.join(OBJECTIVES)}.")
    return OBJECTIVES[name]
