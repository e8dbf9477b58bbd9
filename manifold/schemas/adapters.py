"""Pairs of activations, the adapter that is fitted to them, and what an evaluation finds."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, SkipValidation

from manifold.schemas.ingest import Label, Layer, ModelString
from manifold.schemas.records import Many, Record
from manifold.schemas.tensors import Array

Arm = Literal["untouched", "adapter", "offset", "shuffled"]
Interval = tuple[float, float] | None
"""At 95%, by a bootstrap. None below five values."""

_LOADED_FROM = "The model's hub id or absolute folder. Null unless an engine loaded it from there."


class Site(Record):
    """Where pairs were taken, and so where their adapter acts."""

    model: ModelString
    layer: Layer = Field(description="The block whose output is changed, or that has the module.")
    module: Label | None = Field(description="A projection; null for the residual stream.")
    transposed: bool = Field(default=False, description="Its weight is [in, out], as GPT-2's are.")

    def __str__(self) -> str:
        return f"{self.model} {self.module or f'layer {self.layer}'}"


class Provenance(Record):
    site: Site
    loaded_from: ModelString | None = Field(default=None, description=_LOADED_FROM)
    made_from: Literal["lineage", "selections", "prompts", "arrays"]
    sources: Many[dict[str, Any]] = Field(description="The two States or prompts behind the rows.")
    context: str | Many[dict[str, Any]] | None = Field(default=None, description="For all prompts.")
    left_out: dict[str, int] = Field(default={}, description="How many pairs, for each reason.")
    warnings: Many[Label] = Field(default=[])


@dataclass(frozen=True, eq=False, repr=False)
class Pairs:
    """A row for each pair. Given `x`, the model gives `untouched` where `y` is wanted."""

    x: Array
    y: Array
    untouched: Array
    """In the residual stream that is `x` itself."""
    group: Array
    """Rows with one number are held out together."""
    key: Array
    """Rows with one number have the same `x`, but for rounding."""
    source: Array
    """The row's place in `provenance.sources`."""
    provenance: Provenance

    def __len__(self) -> int:
        return len(self.x)

    def __repr__(self) -> str:
        return f"<{len(self):,} Pairs at {self.provenance.site}>"


@dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """The change for an input x is `up @ down @ x + offset`. All are float32."""

    down: Array
    up: Array
    offset: Array

    def change(self, x: Array) -> Array:
        """For each row of x."""
        return (x @ self.down.T) @ self.up.T + self.offset  # type: ignore[no-any-return]


class Figure(Record):
    """One arm's mean, and by how much the adapter's differs from it."""

    arm: Arm
    value: float
    interval: Interval
    adapter_minus_arm: float
    difference_interval: Interval


class HeldOut(Record):
    pairs: int
    groups: int
    error: list[Figure] = Field(description="Squared, as a share of the untouched model's.")
    beats: list[Arm] = Field(description="At p <= 0.025, by flipping the signs of groups.")


class AdapterCard(Record):
    """All about an adapter but its weights."""

    id: str
    name: str
    made_at: datetime
    site: Site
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
    held_out: HeldOut
    warnings: list[str]

    def __str__(self) -> str:
        return f"{self.name} ({self.id[:8]})"


class Adapter(AdapterCard):
    """A low-rank change to one model. Give it to `store.generate` as a mount."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    weights: SkipValidation[Weights] = Field(exclude=True, repr=False)


class AdapterList(Record):
    adapters: list[AdapterCard]


class PairsWritten(Record):
    path: str
    site: Site
    pairs: int
    groups: int
    left_out: dict[str, int]
    warnings: list[str]


class Item(Record):
    """A prompt to collect pairs from, or to test an adapter on."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    prompt: Annotated[str | Many[dict[str, Any]], Field(min_length=1)]
    target: str | None = Field(default=None, min_length=1, description="The wanted continuation.")
    context: str | Many[dict[str, Any]] | None = Field(
        default=None, description="What only the teacher sees."
    )
    group: Label | None = Field(default=None, description="Items that are not independent.")
    id: Label | None = None


class Behavior(Record):
    items: int
    groups: int
    logprob: list[Figure] = Field(description="Of the whole target, in nats.")
    success: list[Figure] = Field(description="The share whose greedy reply opens with the target.")


class Unrelated(Record):
    passages: int
    tokens: int
    perplexity: dict[Arm, float]
    loss: list[Figure] = Field(description="The logarithm of the perplexity.")
    kl: list[Figure] = Field(description="KL(untouched ‖ arm), in nats a token.")


class Evaluation(Record):
    adapter: AdapterCard
    held_out: HeldOut
    behavior: Behavior | None = None
    unrelated: Unrelated | None = None
    warnings: list[str]
