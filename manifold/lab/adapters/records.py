"""The records of fitting and evaluating adapters: prompts, pairs and scores.

The adapter itself is in `manifold.schemas.adapters`, since engines and runs mount it.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, computed_field

from manifold.schemas.adapters import (
    MIN_GROUPS,
    AdapterArm,
    AdapterCard,
    AdapterSite,
    ArmMean,
    ControlTests,
    HeldOutScores,
)
from manifold.schemas.base import FailFastList, Label, ModelString, Record
from manifold.schemas.findings import Finding
from manifold.schemas.states import State
from manifold.schemas.tensors import Array

_Prompt = str | FailFastList[dict[str, Any]]


class PromptItem(Record):
    """A prompt to collect pairs from, or to test an adapter on."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    prompt: Annotated[_Prompt, Field(min_length=1, description="Text, or chat messages.")]
    target: str | None = Field(default=None, min_length=1, description="The wanted continuation.")
    context: _Prompt | None = Field(default=None, description="What only the teacher sees.")
    group: Label | None = Field(
        default=None, description="Shared by items that are not independent."
    )
    id: Label | None = Field(default=None, description="Your own label, kept in the provenance.")


class PairsProvenance(Record):
    """Where a data set of pairs came from."""

    site: AdapterSite = Field(description="The place in the model at which they were taken.")
    loaded_from: ModelString | None = Field(
        default=None, description="The hub id or absolute folder that an engine loaded, if one did."
    )
    multimodal: bool | None = Field(
        default=None, description="Whether the model's family has a multimodal class, if known."
    )
    fingerprint: dict[Label, Label] = Field(
        default={}, max_length=8, description="Of that engine's weights: a hash for each dtype."
    )
    made_from: Literal["lineage", "selections", "prompts", "arrays"] = Field(
        description="Which of the `pairs_from` calls made them."
    )
    sources: FailFastList[dict[str, Any]] = Field(
        description="The two States, or the prompt, behind each run of rows."
    )
    context: _Prompt | None = Field(
        default=None, description="The teacher's context, for prompts without their own."
    )
    left_out: dict[str, int] = Field(default={}, description="How many pairs, for each reason.")
    warnings: FailFastList[Label] = Field(
        default=[], description="Why the groups may not be independent."
    )


@dataclass(frozen=True, eq=False, repr=False)
class Pairs:
    """A data set to fit an adapter to. Given `x`, the model gives `untouched` where `y` is wanted.

    Attributes:
        x: [pairs, input width], float32.
        y: [pairs, output width], float32.
        untouched: Shaped as `y`. In the residual stream it is `x` itself.
        group: [pairs]. Rows with the same number are held out together.
        key: [pairs]. Rows with the same number have the same `x`, but for rounding.
        source: [pairs]. Each row's index in `provenance.sources`.
        provenance: Where the rows came from.
    """

    x: Array
    y: Array
    untouched: Array
    group: Array
    key: Array
    source: Array
    provenance: PairsProvenance

    def __len__(self) -> int:
        return len(self.x)

    def __repr__(self) -> str:
        return f"<{len(self):,} Pairs at {self.provenance.site}>"


class ChosenPairs(Record):
    """Stored States that make pairs, before their rows are read."""

    pairs: list[tuple[State, State, str]] = Field(description="X, Y and their group's label.")
    provenance: PairsProvenance


class PairsWritten(Record):
    """A summary of a file of pairs that has been written."""

    path: str
    site: AdapterSite
    pairs: int
    groups: int
    left_out: dict[str, int]
    warnings: list[str]


class BehaviorScores(ControlTests):
    """How likely each arm makes the wanted continuations."""

    items: int = Field(description="The number of prompts that were scored.")
    logprob: list[ArmMean] = Field(description="Of the whole target, in nats.")
    success: list[ArmMean] = Field(description="The share of greedy replies that open with it.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def findings(self) -> list[Finding]:
        """Whether the adapter makes the targets likelier than each control does."""
        too_few = (
            f"It takes {MIN_GROUPS} groups of prompts, and there are {self.groups}. Give more."
        )
        return self._findings(self.items, "prompt", too_few)


class UnrelatedScores(Record):
    """How much each arm disturbs the model on other text."""

    passages: int = Field(description="The number of distinct passages.")
    tokens: int = Field(description="The number of tokens that were scored.")
    perplexity: dict[AdapterArm, float] = Field(description="Over all those tokens.")
    loss: list[ArmMean] = Field(description="The logarithm of the perplexity.")
    kl: list[ArmMean] = Field(description="KL(untouched ‖ arm), in nats a token.")


class AdapterEvaluation(Record):
    """An adapter's scores beside those of its controls."""

    adapter: AdapterCard = Field(description="The adapter that was evaluated.")
    held_out: HeldOutScores = Field(description="On the pairs given, or else the fit's held-out.")
    behavior: BehaviorScores | None = Field(default=None, description="If prompts were given.")
    unrelated: UnrelatedScores | None = Field(default=None, description="If passages were given.")
    warnings: list[str] = Field(description="What was left out, and why the scores may mislead.")

    @property
    def findings(self) -> list[Finding]:
        """The verdicts on the held-out pairs, and then any on the behaviour."""
        return self.held_out.findings + (self.behavior.findings if self.behavior else [])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def caveats(self) -> list[str]:
        """All that a reader of the findings should know: `warnings`, less what those repeat."""
        caveats = [each for each in self.warnings if each not in self.held_out.warnings]
        if self.behavior:
            caveats.append("On prompts, the verdicts are on the target's log-probability.")
        if self.unrelated:
            caveats.append("Unrelated text is only measured: no test shows that it is unharmed.")
        return caveats


class AdapterList(Record):
    adapters: list[AdapterCard]


class StoredAdapter(Record):
    card: AdapterCard
    arrays: str = Field(description="A safetensors file in base64: its weights, and its controls'.")
