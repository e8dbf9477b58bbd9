"""The records of an experiment: its design, its frozen plan, its trials and its report."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, FiniteFloat, RootModel, model_validator

from manifold import limits
from manifold.schemas.base import FailFastList, Label, Layer, ModelString, Record
from manifold.schemas.exchanges import Text
from manifold.schemas.findings import Finding
from manifold.schemas.literals import CapturePolicy, MountMode, Placement

Arm = Literal["none", "repeat", "text", "source", "unrelated", "random", "shuffled", "blank"]
Measure = Literal["logprob", "hit", "rating"]
RowChoice = Literal["last", "even", "pool", "rare", "outlying", "cued"]

BASELINES: tuple[Arm, ...] = ("none", "repeat", "text")
"""The arms that mount nothing, and so are run once whatever the sweep."""
CONTROLS: tuple[Arm, ...] = ("unrelated", "random", "shuffled")
"""The arms that mount something in the source's place."""

_NonEmptyText = Annotated[Text, Field(min_length=1)]


class _FileRecord(Record):
    """A record that is read from an experiment's file, where an unknown key is a mistake."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class ExperimentItem(_FileRecord):
    """A prompt, with the State to mount under it and the reply that would show an effect."""

    id: Label
    prompt: _NonEmptyText
    source: _NonEmptyText | None = Field(default=None, description="A text to capture and mount.")
    state: Label | None = Field(default=None, description="Or the ref of a stored State to mount.")
    target: _NonEmptyText | None = Field(default=None, description="What the reply should say.")
    text: _NonEmptyText | None = Field(
        default=None, description="What the `text` arm puts before the prompt, if not `source`."
    )
    unrelated: _NonEmptyText | None = Field(
        default=None, description="A text for the `unrelated` arm, if not another item's source."
    )
    unrelated_state: Label | None = Field(default=None, description="Or a stored State for it.")
    group: Label | None = Field(default=None, description="Items of a group lend unrelated States.")


class Setting(_FileRecord):
    """One point of the sweep: how the States are captured and mounted."""

    layer: Layer = Field(description="Where they are captured and written.")
    positions: Placement | FailFastList[int] = Field(default="first", description="As for a mount.")
    mode: MountMode | None = Field(default=None, description="As for a mount.")
    alpha: FiniteFloat | None = Field(default=None, description="As for a mount.")
    relative: bool = Field(
        default=False, description="Alpha is a share of the norm at the prompt's last token."
    )
    policy: CapturePolicy | None = Field(
        default=None, description="By default `all` for `prefix` and `ordered`, or else `last`."
    )
    skip_sinks: bool = Field(
        default=False, description="Leave out sinks, as `mean` does by default."
    )
    keep: float = Field(default=1, gt=0, le=1, description="The share of a trace's rows to mount.")
    choose: RowChoice | None = Field(default=None, description="How those rows are chosen.")

    @model_validator(mode="before")
    @classmethod
    def _skip_sinks_in_a_mean(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("policy") == "mean":
            return {"skip_sinks": True, **given}
        return given

    @property
    def takes_a_trace(self) -> bool:
        """Whether the mount writes all the rows of a trace."""
        return self.positions in ("ordered", "prefix")

    def __str__(self) -> str:
        parts = [f"layer {self.layer}", self.policy and f"policy {self.policy}"]
        parts.append("no sinks" if self.skip_sinks else None)
        parts.append(self.choose and f"{self.keep:.0%} of rows ({self.choose})")
        parts.append(f"{self.mode} at {self.positions}")
        parts.append(f"alpha {self.alpha:g}{' relative' if self.relative else ''}")
        return ", ".join(filter(None, parts))


class Design(_FileRecord):
    """All that an experiment's file says, with its defaults filled in and its sweep expanded."""

    title: Label
    model: ModelString | None = None
    adapter: Label | None = None
    dtype: Label | None = None
    items: Annotated[FailFastList[ExperimentItem], Field(min_length=1, max_length=limits.ITEMS)]
    settings: Annotated[FailFastList[Setting], Field(min_length=1, max_length=limits.SETTINGS)]
    arms: FailFastList[Arm] = Field(default=[*BASELINES, "source", *CONTROLS, "blank"])
    random_seeds: int = Field(default=3, ge=1, le=1000, description="Random controls per source.")
    seed: int = Field(default=0, ge=0, lt=2**63, description="For the controls and the sampling.")
    chat: bool = Field(default=False, description="Each text is sent as a user's message.")
    max_tokens: int = Field(default=8, ge=1)
    min_tokens: int = Field(default=0, ge=0)
    temperature: Annotated[FiniteFloat, Field(ge=0)] = 0
    measure: Measure | None = Field(default=None, description="What `specific` is judged on.")
    rubric: _NonEmptyText | None = Field(default=None, description="What raters are to judge.")
    level: float = Field(default=0.05, ge=0.001, le=0.5, description="The significance level.")


class ArmSources(Record):
    """The States that one item mounts under one setting."""

    states: dict[Arm, FailFastList[str]] = Field(description="Their ids, one for each seed.")
    alphas: dict[Arm, FiniteFloat] = Field(description="Absolute, even for a relative setting.")
    rows: int = Field(ge=1, lt=2**63, description="How many rows the source has.")


class FrozenPlan(Record):
    """Everything that a result depends on, fixed before the first run."""

    design: Design = Field(description="Without what the engine cannot do.")
    model: str
    versions: dict[str, str] = Field(description="The libraries and settings that it runs with.")
    limits: FailFastList[str] = Field(description="What the engine or the file cannot give.")
    units: FailFastList[str] = Field(description="For each item, the first with the same source.")
    sources: FailFastList[FailFastList[ArmSources]] = Field(description="By item, then by setting.")

    def mounted(self) -> set[str]:
        """Return the ids of all the States that it mounts."""
        arms = (ids for item in self.sources for each in item for ids in each.states.values())
        return {state for ids in arms for state in ids}


class Trial(Record):
    """One run of one arm on one item."""

    item: str = Field(description="The item's id.")
    arm: Arm
    setting: int | None = Field(
        description="Its index in the sweep; null where nothing is mounted."
    )
    draw: int = Field(default=0, description="Which of the random seeds it has.")
    source: str | None = Field(default=None, description="The id of the mounted State.")
    request_id: str | None = None
    receipts: FailFastList[str] = Field(default=[], description="The ids of its mounts' receipts.")
    children: FailFastList[str] = Field(default=[], description="The ids of what it captured.")
    unverified: str | None = Field(default=None, description="Why it is left out, if it is.")
    text: str | None = Field(default=None, description="The reply.")
    hit: bool | None = Field(default=None, description="The reply begins with the target.")
    logprob: float | None = Field(default=None, description="Of the whole target, in nats.")
    kl: float | None = Field(default=None, description="From the `none` arm, in nats.")
    kl_from_blank: float | None = Field(default=None, description="From a prefix's `blank` arm.")
    logits_hash: str | None = Field(default=None, description="Equal for bit-identical logits.")
    warnings: FailFastList[str] = Field(default=[])


class ItemTrials(RootModel[FailFastList[Trial]]):
    """All the trials of one item. The first is the one in which nothing is mounted."""

    model_config = ConfigDict(defer_build=True)


class Experiment(Record):
    """A frozen experiment, and how far it has run."""

    hash: str = Field(description="SHA-256 of the frozen plan, State ids included.")
    design_hash: str = Field(description="Of the same without them; equal for a repeat elsewhere.")
    title: str
    frozen_at: datetime
    items: int = Field(description="How many items it has.")
    items_done: int = Field(description="How many of them have all their trials stored.")


class ExperimentList(Record):
    """A store's experiments, oldest first."""

    experiments: list[Experiment]


class StoredPlan(Record):
    """What a client needs to run an experiment, or to go on with it."""

    experiment: Experiment
    plan: FrozenPlan
    lacks_states: bool = Field(description="States that it mounts have been removed.")


class PlanList(Record):
    plans: list[StoredPlan] = Field(description="The design's plan, or none until it is frozen.")


class Rater(Record):
    """Someone who rated an experiment's replies."""

    name: str
    ratings: int = Field(description="How many replies they rated.")
    changed: int = Field(description="How many of those ratings they changed afterwards.")


class Verdicts(Record):
    """Which of an experiment's three claims are shown.

    False is no refutation: `findings` says whether the claim was tested at all.
    """

    applied: bool = Field(description="The engine's counter proved every mount of the source.")
    changed: bool = Field(description="The source changed the output, beyond what a repeat does.")
    specific: bool = Field(description="It moved the measure further than every control did.")


class ArmSummary(Record):
    """One arm's means over the items. `random` is first averaged over its seeds.

    An output has `changed` if its text differs, if its KL divergence is over 0.01, or if the
    target's log-probability moved by over 0.1. KL is averaged over the positions up to the first
    token at which the two replies differ.
    """

    arm: Arm
    items: int = Field(description="How many items have a verified run; only those count.")
    hit: float | None = Field(description="The share of replies that begin with the target.")
    logprob: float | None = Field(description="The target's log-probability, in nats.")
    rating: float | None = Field(description="The blinded rating.")
    kl: float | None = Field(description="From the `none` arm, in nats.")
    changed: float | None = Field(description="The share whose output differs from the control's.")


class Effect(Record):
    """The source's measure minus another arm's, item by item.

    The p-value is corrected by Westfall and Young's method. The interval is a percentile bootstrap,
    and is not corrected.
    """

    against: Arm
    items: int = Field(description="How many items have a value in both arms.")
    mean: float = Field(description="The mean difference.")
    low: float | None = Field(description="The lower end of its interval; null under five values.")
    high: float | None = Field(description="The upper end.")
    p_value: float = Field(
        description="One-sided, and corrected for every comparison of the sweep."
    )
    wrong_way: float = Field(description="The share of items on which the source did worse.")
    wins: int = Field(description="On how many items the source did better.")
    ties: int = Field(description="On how many the two were level.")


class SettingResult(Record):
    """The verdicts and figures for one setting of the sweep."""

    setting: Setting
    label: str = Field(description="The setting in words.")
    rows: float = Field(description="How many rows the source has, on average.")
    verdicts: Verdicts
    findings: list[Finding] = Field(description="On `applied`, `changed` and `specific`.")
    controls: list[Finding] = Field(
        description="Whether the source beats each; `topic` is the arm."
    )
    why_not_specific: str | None = Field(description="That finding's reason, unless it is shown.")
    arms: list[ArmSummary] = Field(description="The arms that mount something.")
    effects: list[Effect] = Field(description="Against no State, and against each control.")


class ExperimentReport(Record):
    """An experiment's verdicts, with the figures and trials behind them."""

    experiment: Experiment
    model: str
    versions: dict[str, str] = Field(description="The libraries and settings that it ran with.")
    measure: Measure | None = Field(description="What `specific` is judged on.")
    level: float = Field(description="The significance level.")
    verdicts: Verdicts = Field(description="`applied` of all the settings, and the others of any.")
    findings: list[Finding] = Field(description="The same three in words, with their reasons.")
    baselines: list[ArmSummary] = Field(description="The arms that mount nothing.")
    settings: list[SettingResult] = Field(description="In the sweep's order.")
    raters: list[Rater]
    limits: list[str] = Field(description="What the engine or the file could not give.")
    warnings: list[str] = Field(description="What may weaken or bias the result.")
    unverified: list[Trial] = Field(description="The trials that are left out of every figure.")
    results_hash: str = Field(
        description="Of every run's text and logits; equal for a true repeat."
    )
    runs: list[Trial] = Field(description="Every trial, item by item.")


class RatingSheet(Record):
    csv: str = Field(description="Each distinct reply once, with an empty `rating` column.")
