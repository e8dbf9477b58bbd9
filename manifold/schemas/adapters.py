"""A fitted adapter: where it acts, its weights, and how it scored on held-out pairs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from pydantic import ConfigDict, Field, SkipValidation, computed_field

from manifold.schemas.base import Label, Layer, ModelString, Record
from manifold.schemas.findings import Finding, not_shown, shown, units_needed, untestable
from manifold.schemas.tensors import Array
from manifold.validation import counted

AdapterArm = Literal["untouched", "adapter", "offset", "shuffled"]
"""What an evaluation compares: the model as it is, the adapter, and its two fitted controls."""
Interval = tuple[float, float] | None
"""A 95% bootstrap interval. None below five groups."""

SIGNIFICANCE = 0.025
"""One-sided, as each end of a 95% interval is."""
MIN_GROUPS = units_needed(SIGNIFICANCE)
_CONTROL_NAMES: dict[AdapterArm, str] = {
    "untouched": "the untouched model",
    "offset": "a constant offset",
    "shuffled": "a fit to shuffled pairs",
}


class AdapterSite(Record):
    """Where pairs were taken, and so where their adapter acts."""

    model: ModelString = Field(description="The model's name.")
    layer: Layer = Field(description="The block whose output is changed, or that has the module.")
    module: Label | None = Field(description="A projection; null for the residual stream.")
    transposed: bool = Field(default=False, description="Its weight is [in, out], as GPT-2's are.")

    def __str__(self) -> str:
        return f"{self.model} {self.module or f'layer {self.layer}'}"


@dataclass(frozen=True, eq=False, repr=False)
class AdapterWeights:
    """The change for an input x is `up @ down @ x + offset`. All three are float32.

    Attributes:
        down: [rank, input width].
        up: [output width, rank].
        offset: [output width]. Zero for an adapter without one.
        fitted_on: The fingerprint of the model's own weights, if an engine made the pairs.
    """

    down: Array
    up: Array
    offset: Array
    fitted_on: Mapping[str, str] = field(default_factory=dict)

    def arrays(self) -> dict[str, Array]:
        """Return the three arrays by name."""
        return {"down": self.down, "up": self.up, "offset": self.offset}

    def change(self, x: Array) -> Array:
        """Return the change for each row of `x`."""
        return (x @ self.down.T) @ self.up.T + self.offset  # type: ignore[no-any-return]


class ArmMean(Record):
    """One arm's mean, and by how much the adapter's differs from it."""

    arm: AdapterArm = Field(description="The adapter, or one of its controls.")
    value: float = Field(description="This arm's mean.")
    interval: Interval = Field(description="Of `value`, at 95%. Null below five groups.")
    adapter_minus_arm: float = Field(description="The adapter's mean less this arm's.")
    difference_interval: Interval = Field(description="Of that difference, likewise.")


class ControlTests(Record):
    """An adapter's tests against its controls, on some pairs or prompts."""

    groups: int = Field(description="The number of independent groups that they form.")
    beats: list[AdapterArm] = Field(
        description="The arms that the adapter beats at p <= 0.025, by flipping groups' signs."
    )
    wins: dict[AdapterArm, int] = Field(
        default={}, description="On how many it did better than each; empty for an older fit."
    )

    def _findings(self, count: int, noun: str, too_few: str) -> list[Finding]:
        """Give a verdict for each control, on `count` of `noun`."""
        findings, among = [], counted(count, noun)
        for arm, name in _CONTROL_NAMES.items():
            claim = f"the adapter beats {name}"
            share = f"on {self.wins[arm]:,} of {among}" if self.wins else f"over {among}"
            if arm in self.beats:
                findings.append(shown(arm, f"{claim} {share} (p ≤ {SIGNIFICANCE})"))
            elif self.groups < MIN_GROUPS:
                findings.append(untestable(arm, f"{claim} on {noun}s", too_few))
            else:
                ahead = f"It is ahead {share}" if self.wins else f"It was tested {share}"
                reason = f"{ahead} (p > {SIGNIFICANCE}). That is no refutation."
                findings.append(not_shown(arm, claim, reason))
        return findings


class HeldOutScores(ControlTests):
    """How each arm did on pairs that the adapter was not fitted on."""

    pairs: int = Field(description="The number of pairs that were scored.")
    error: list[ArmMean] = Field(description="Squared, as a share of the untouched model's.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def findings(self) -> list[Finding]:
        """Whether the adapter has a smaller error than each control."""
        too_few = (
            f"It takes {MIN_GROUPS} held-out groups to show that it beats a control, and it "
            f"has {self.groups}. Collect more, or hold out more."
        )
        return self._findings(self.pairs, "held-out pair", too_few)

    @property
    def warnings(self) -> list[str]:
        """A warning if there were too few groups for a test, or a control is not beaten."""
        if self.groups < MIN_GROUPS:
            return [self.findings[0].reason]
        rivals = ", ".join(arm for arm in _CONTROL_NAMES if arm not in self.beats)
        return [f"On held-out pairs it does not clearly beat: {rivals}."] if rivals else []


class AdapterCard(Record):
    """Everything about an adapter but its weights."""

    id: str = Field(description="A hash of its name, site and weights.")
    name: str = Field(description="Unique among the store's adapters.")
    made_at: datetime = Field(description="When it was fitted.")
    site: AdapterSite = Field(description="Where it acts.")
    loaded_from: str | None = Field(
        default=None,
        description="The hub id or absolute folder that an engine loaded the model from, if known.",
    )
    multimodal: bool | None = Field(
        default=None, description="Whether the model's family has a multimodal class, if known."
    )
    chat: bool | None = Field(default=None, description="Whether its prompts were chats, if known.")
    rank: int = Field(description="The rank of up @ down.")
    strength: float = Field(description="The penalty, over the mean square singular value of X.")
    bound: float = Field(description="The most that `norm` was allowed to be.")
    norm: float = Field(description="The largest singular value of up @ down.")
    offset_norm: float = Field(description="No change is longer than norm * |x| + offset_norm.")
    data: str = Field(description="A hash of the pairs.")
    made_from: str = Field(description="The pairs' origin: lineage, selections, prompts or arrays.")
    pairs: int = Field(description="The number of pairs that it was fitted on.")
    groups: int = Field(description="The number of independent groups that they form.")
    held_out: HeldOutScores = Field(description="Its scores on the pairs that the fit held out.")
    warnings: list[str] = Field(description="Why the fit or its scores may mislead.")

    def __str__(self) -> str:
        return f"{self.name} ({self.id[:8]})"


class Adapter(AdapterCard):
    """A low-rank change to one model. Give it to `store.generate` as a mount."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    weights: SkipValidation[AdapterWeights] = Field(
        exclude=True, repr=False, description="Read-only, and left out of JSON."
    )
