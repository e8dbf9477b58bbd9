"""Pairs of activations, the adapter that is fitted to them, and what an evaluation finds."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import ConfigDict, Field, SkipValidation

from manifold.schemas.base import Label, Layer, ModelString, Record
from manifold.schemas.tensors import Array

AdapterArm = Literal["untouched", "adapter", "offset", "shuffled"]
Interval = tuple[float, float] | None
"""At 95%, by a bootstrap. None below five values."""

_LOADED_FROM = "The model's hub id or absolute folder. Null unless an engine loaded it from there."


class AdapterSite(Record):
    """Where pairs were taken, and so where their adapter acts."""

    model: ModelString
    layer: Layer = Field(description="The block whose output is changed, or that has the module.")
    module: Label | None = Field(description="A projection; null for the residual stream.")
    transposed: bool = Field(default=False, description="Its weight is [in, out], as GPT-2's are.")

    def __str__(self) -> str:
        return f"{self.model} {self.module or f'layer {self.layer}'}"


@dataclass(frozen=True, eq=False, repr=False)
class AdapterWeights:
    """The change for an input x is `up @ down @ x + offset`. All are float32."""

    down: Array
    up: Array
    offset: Array

    def change(self, x: Array) -> Array:
        """For each row of x."""
        return (x @ self.down.T) @ self.up.T + self.offset  # type: ignore[no-any-return]


class ArmMean(Record):
    """One arm's mean, and by how much the adapter's differs from it."""

    arm: AdapterArm
    value: float
    interval: Interval
    adapter_minus_arm: float
    difference_interval: Interval


class HeldOutScores(Record):
    pairs: int
    groups: int
    error: list[ArmMean] = Field(description="Squared, as a share of the untouched model's.")
    beats: list[AdapterArm] = Field(description="At p <= 0.025, by flipping the signs of groups.")


class AdapterCard(Record):
    """All about an adapter but its weights."""

    id: str
    name: str
    made_at: datetime
    site: AdapterSite
    loaded_from: str | None = Field(default=None, description=_LOADED_FROM)
    chat: bool | None = Field(default=None, description="Whether its prompts were chats, if known.")
    rank: int
    strength: float = Field(description="The penalty, over the mean square singular value of X.")
    bound: float = Field(description="The most that `norm` was allowed to be.")
    norm: float = Field(description="The largest singular value of up @ down.")
    offset_norm: float = Field(description="No change is longer than norm * |x| + offset_norm.")
    data: str = Field(description="A hash of the pairs.")
    made_from: str
    pairs: int = Field(description="Those that it was fitted on.")
    groups: int
    held_out: HeldOutScores
    warnings: list[str]

    def __str__(self) -> str:
        return f"{self.name} ({self.id[:8]})"


class Adapter(AdapterCard):
    """A low-rank change to one model. Give it to `store.generate` as a mount."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    weights: SkipValidation[AdapterWeights] = Field(exclude=True, repr=False)
