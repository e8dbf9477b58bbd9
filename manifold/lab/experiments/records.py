"""What an experiment's runs come to."""

from pydantic import Field

from manifold.schemas.base import Record
from manifold.schemas.experiments import Arm, Experiment, Measure, Rater, Setting, Trial


class Verdicts(Record):
    applied: bool = Field(description="The engine's counter proved every mount of the source.")
    changed: bool = Field(description="The source changed the output, beyond what a repeat does.")
    specific: bool = Field(description="It moved the measure further than every control did.")


class ArmSummary(Record):
    """Means over the items that have a verified run; `random` is first averaged over its seeds."""

    arm: Arm
    items: int
    hit: float | None
    logprob: float | None
    rating: float | None
    kl: float | None
    changed: float | None = Field(description="The share whose output differs from the control's.")


class Effect(Record):
    """The source less another arm, item by item."""

    against: Arm
    items: int
    mean: float
    low: float | None
    high: float | None
    p_value: float = Field(
        description="One-sided, and corrected for every comparison of the sweep."
    )
    wrong_way: float = Field(description="The share of items on which the source did worse.")


class SettingResult(Record):
    setting: Setting
    label: str
    rows: float = Field(description="How many rows the source has, on average.")
    verdicts: Verdicts
    why_not_specific: str | None
    arms: list[ArmSummary]
    effects: list[Effect]


class ExperimentReport(Record):
    experiment: Experiment
    model: str
    versions: dict[str, str]
    measure: Measure | None
    level: float
    verdicts: Verdicts
    baselines: list[ArmSummary]
    settings: list[SettingResult]
    raters: list[Rater]
    limits: list[str]
    warnings: list[str]
    unverified: list[Trial]
    results_hash: str = Field(
        description="Of every run's text and logits; equal for a true repeat."
    )
    runs: list[Trial]


class ExperimentList(Record):
    experiments: list[Experiment]
