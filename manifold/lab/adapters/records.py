"""TODO."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from manifold.schemas.adapters import (
    _LOADED_FROM,
    AdapterArm,
    AdapterCard,
    AdapterSite,
    ArmMean,
    HeldOutScores,
)
from manifold.schemas.base import FailFastList, Label, ModelString, Record
from manifold.schemas.tensors import Array


class PairsProvenance(Record):
    site: AdapterSite
    loaded_from: ModelString | None = Field(default=None, description=_LOADED_FROM)
    made_from: Literal["lineage", "selections", "prompts", "arrays"]
    sources: FailFastList[dict[str, Any]] = Field(
        description="The two States or prompts behind the rows."
    )
    context: str | FailFastList[dict[str, Any]] | None = Field(
        default=None, description="For all prompts."
    )
    left_out: dict[str, int] = Field(default={}, description="How many pairs, for each reason.")
    warnings: FailFastList[Label] = Field(default=[])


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
    provenance: PairsProvenance

    def __len__(self) -> int:
        return len(self.x)

    def __repr__(self) -> str:
        return f"<{len(self):,} Pairs at {self.provenance.site}>"


class AdapterList(Record):
    adapters: list[AdapterCard]


class PairsWritten(Record):
    path: str
    site: AdapterSite
    pairs: int
    groups: int
    left_out: dict[str, int]
    warnings: list[str]


class PromptItem(Record):
    """A prompt to collect pairs from, or to test an adapter on."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    prompt: Annotated[str | FailFastList[dict[str, Any]], Field(min_length=1)]
    target: str | None = Field(default=None, min_length=1, description="The wanted continuation.")
    context: str | FailFastList[dict[str, Any]] | None = Field(
        default=None, description="What only the teacher sees."
    )
    group: Label | None = Field(default=None, description="Items that are not independent.")
    id: Label | None = None


class BehaviorScores(Record):
    items: int
    groups: int
    logprob: list[ArmMean] = Field(description="Of the whole target, in nats.")
    success: list[ArmMean] = Field(
        description="The share whose greedy reply opens with the target."
    )


class UnrelatedScores(Record):
    passages: int
    tokens: int
    perplexity: dict[AdapterArm, float]
    loss: list[ArmMean] = Field(description="The logarithm of the perplexity.")
    kl: list[ArmMean] = Field(description="KL(untouched ‖ arm), in nats a token.")


class AdapterEvaluation(Record):
    adapter: AdapterCard
    held_out: HeldOutScores
    behavior: BehaviorScores | None = None
    unrelated: UnrelatedScores | None = None
    warnings: list[str]
