"""An experiment: as its file has it, as it is frozen, and run by run."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, FiniteFloat

from manifold import limits
from manifold.schemas.base import FailFastList, Label, Layer, ModelString, Record
from manifold.schemas.exchanges import Text
from manifold.schemas.literals import CapturePolicy, MountMode, Placement

Arm = Literal["none", "repeat", "text", "source", "unrelated", "random", "shuffled", "blank"]
Measure = Literal["logprob", "hit", "rating"]
RowChoice = Literal["last", "even", "pool", "rare", "outlying", "cued"]

BASELINES: tuple[Arm, ...] = ("none", "repeat", "text")
"""The arms that mount nothing, and so are run once whatever the sweep."""
CONTROLS: tuple[Arm, ...] = ("unrelated", "random", "shuffled")

Words = Annotated[Text, Field(min_length=1)]


class _Strict(Record):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class ExperimentItem(_Strict):
    id: Label
    prompt: Words
    source: Words | None = None
    state: Label | None = None
    target: Words | None = None
    text: Words | None = None
    unrelated: Words | None = None
    unrelated_state: Label | None = None
    group: Label | None = None


class Setting(_Strict):
    """One point of the sweep."""

    layer: Layer
    positions: Placement | FailFastList[int] = "first"
    mode: MountMode | None = None
    alpha: FiniteFloat | None = None
    relative: bool = False
    policy: CapturePolicy | None = None
    skip_sinks: bool = False
    keep: Annotated[float, Field(gt=0, le=1)] = 1
    choose: RowChoice | None = None

    @property
    def takes_a_trace(self) -> bool:
        return self.positions in ("ordered", "prefix")

    def __str__(self) -> str:
        parts = [f"layer {self.layer}", self.policy and f"policy {self.policy}"]
        parts.append("no sinks" if self.skip_sinks else None)
        parts.append(self.choose and f"{self.keep:.0%} of rows ({self.choose})")
        parts.append(f"{self.mode} at {self.positions}")
        parts.append(f"alpha {self.alpha:g}{' relative' if self.relative else ''}")
        return ", ".join(filter(None, parts))


class Design(_Strict):
    """All that the file says, with its defaults filled in and its sweep spelt out."""

    title: Label
    model: ModelString | None = None
    adapter: Label | None = None
    dtype: Label | None = None
    items: Annotated[FailFastList[ExperimentItem], Field(min_length=1, max_length=limits.ITEMS)]
    settings: Annotated[FailFastList[Setting], Field(min_length=1, max_length=limits.SETTINGS)]
    arms: FailFastList[Arm] = Field(default=[*BASELINES, "source", *CONTROLS, "blank"])
    random_seeds: int = Field(default=3, ge=1, le=1000)
    seed: int = Field(default=0, ge=0, lt=2**63)
    chat: bool = False
    max_tokens: int = Field(default=8, ge=1)
    min_tokens: int = Field(default=0, ge=0)
    temperature: Annotated[FiniteFloat, Field(ge=0)] = 0
    measure: Measure | None = None
    rubric: Words | None = None
    level: float = Field(default=0.05, ge=0.001, le=0.5)


class ArmSources(Record):
    """What one item mounts under one setting."""

    states: dict[Arm, list[str]] = Field(description="`random` has one for each seed.")
    alphas: dict[Arm, float]
    rows: int


class FrozenPlan(Record):
    """Everything that a result depends on, fixed before the first run."""

    design: Design = Field(description="Less what the engine cannot do.")
    model: str
    versions: dict[str, str]
    limits: list[str] = Field(description="What the engine or the file cannot give.")
    units: list[str] = Field(description="For each item, the first one that has the same source.")
    sources: list[list[ArmSources]] = Field(description="By item, then by setting.")


class Trial(Record):
    """One run of one arm on one item."""

    item: str
    arm: Arm
    setting: int | None = Field(
        description="Its place in the sweep; null where nothing is mounted."
    )
    draw: int = Field(default=0, description="Which of the random seeds.")
    source: str | None = None
    request_id: str | None = None
    receipts: list[str] = Field(default=[])
    children: list[str] = Field(default=[])
    unverified: str | None = Field(default=None, description="Why it is left out, if it is.")
    text: str | None = None
    hit: bool | None = Field(default=None, description="The reply begins with the target.")
    logprob: float | None = Field(default=None, description="Of the whole target, in nats.")
    kl: float | None = Field(default=None, description="From the control, in nats.")
    kl_from_blank: float | None = Field(default=None, description="Under a prefix.")
    logits_hash: str | None = None
    warnings: list[str] = Field(default=[])


class Experiment(Record):
    hash: str = Field(description="SHA-256 of the frozen plan, State ids included.")
    design_hash: str = Field(description="Of the same without them; equal for a repeat elsewhere.")
    title: str
    frozen_at: datetime
    items: int
    items_done: int


class Rater(Record):
    name: str
    ratings: int
    changed: int = Field(description="How many of them were changed after they had been given.")
