"""The records of a map: its settings, its two sides, and what its held-out test found."""

from datetime import datetime
from typing import Literal

from pydantic import Field, computed_field

from manifold.lab.splits import SplitUnit
from manifold.schemas.base import Record
from manifold.schemas.findings import Finding, format_p, not_shown, shown
from manifold.schemas.literals import MapMethod, MapReduction, Policy, Site
from manifold.schemas.states import Space, State, short_label

Pairing = Literal["text", "order", "list"]

_BASELINE_NAMES = {"mean": "the training mean", "shuffled": "a fit to shuffled pairs"}


class FitSettings(Record):
    """The options of `fit` that pydantic validates."""

    method: MapMethod
    strength: float | None = Field(ge=0, le=1e12)
    reduce: MapReduction
    seed: int = Field(ge=0, lt=2**63)


class MapSide(Record):
    """The space that a map leads from or to, and the kind of rows that it was fitted on."""

    model: str = Field(description="The model's name in this store.")
    layer: int = Field(description="The block whose output it is; -1 for the embedding.")
    site: Site = Field(description="The residual stream, or the output of the final norm.")
    width: int = Field(description="The number of values in a row.")
    policy: Policy = Field(description="Of the rows that were fitted; for traces, their reduction.")
    reduce: MapReduction | None = Field(description="Null unless the States were traces.")

    @property
    def space(self) -> Space:
        return Space(self.model, self.layer, self.site)


class SplitSize(Record):
    """The size of the training part or of the held-out part."""

    pairs: int = Field(description="The number of pairs.")
    groups: int = Field(description="The number of independent groups that they form.")


class MapScore(Record):
    """How well the held-out targets were predicted.

    Dimensions of large variance count most in `r2`. `top1` goes by cosine, after the training
    targets' mean is subtracted. Ties share the credit, so any constant scores 1/n.
    """

    r2: float = Field(description="1 - squared error / that of the training targets' mean.")
    top1: float = Field(description="The share of predictions nearest to their own target.")


class Baseline(MapScore):
    """A baseline's score, and one-sided tests over the held-out groups that the map beats it."""

    r2_p: float = Field(description="The p-value for `r2`.")
    top1_p: float = Field(description="The p-value for `top1`.")


class Map(Record):
    """A stored linear map, with the result of its held-out test."""

    id: str = Field(description="A hash of the weights and the result, but not of the name.")
    name: str | None = Field(description="The name that it was given, if any.")
    fitted_at: datetime = Field(description="When it was first stored.")
    method: MapMethod = Field(description="Ridge regression, or a rotation with one scale.")
    strength: float | None = Field(description="Ridge's penalty over the mean column's energy.")
    source: MapSide = Field(description="What it takes.")
    target: MapSide = Field(description="What it gives.")
    pairing: Pairing = Field(description="How the States were paired.")
    unit: SplitUnit = Field(description="What was kept whole in the split.")
    seed: int = Field(description="Of the split and the shuffles.")
    training: SplitSize = Field(description="The part that it was fitted on.")
    held_out: SplitSize = Field(description="The part that it was tested on.")
    score: MapScore = Field(description="On the held-out pairs, as are the baselines.")
    mean: Baseline = Field(description="Always predicting the training targets' mean.")
    shuffled: Baseline = Field(description="The same fit, on training pairs that were shuffled.")
    level: float = Field(description="The largest p-value that passes.")
    accepted: bool = Field(description="It beat both baselines on both scores, so it can be used.")
    why_not: str | None = Field(description="The tests that it did not pass; null if accepted.")
    warnings: list[str] = Field(description="What was left out, and why the scores may mislead.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def findings(self) -> list[Finding]:
        """Whether it beats each baseline. A fit with too few groups for a test is refused."""
        return [self._against("mean", self.mean), self._against("shuffled", self.shuffled)]

    def _against(self, topic: str, baseline: Baseline) -> Finding:
        claim = f"the map beats {_BASELINE_NAMES[topic]}"
        reason = (
            f"On {self.held_out.pairs:,} held-out pairs, R² is {self.score.r2:.3f} against "
            f"{baseline.r2:.3f} ({format_p(baseline.r2_p, self.level)}), and top-1 is "
            f"{self.score.top1:.3f} against {baseline.top1:.3f} "
            f"({format_p(baseline.top1_p, self.level)})."
        )
        if max(baseline.r2_p, baseline.top1_p) <= self.level:
            return shown(topic, claim, reason)
        return not_shown(topic, claim, f"{reason} Both must pass, and more pairs might show it.")

    def __str__(self) -> str:
        return short_label(self.id, self.name)


def why_not_accepted(mean: Baseline, shuffled: Baseline, level: float) -> str | None:
    """Name the tests that a map did not pass. All four must pass, so they need no correction."""
    unmet = [
        f"{_BASELINE_NAMES[topic]} on {measure} ({format_p(p, level)})"
        for topic, baseline in (("mean", mean), ("shuffled", shuffled))
        for measure, p in (("R²", baseline.r2_p), ("top-1", baseline.top1_p))
        if p > level
    ]
    return f"It is not shown to beat {', nor '.join(unmet)}." if unmet else None


class FittedMap(Map):
    """A map as `fit` returns it, with the pairs that it was tested on."""

    held_out_pairs: list[tuple[str, str]] = Field(description="The ids of sources and targets.")


class MapList(Record):
    maps: list[Map]


class MapCurves(Record):
    """What a map's figure shows. Each list has the map's row, and then its two baselines'."""

    map: Map
    retrieval: list[list[float]] = Field(description="Own targets among the k nearest, by k.")
    errors: list[list[float]] = Field(description="Each held-out pair's squared error.")


class MappedState(State):
    """A State in a map's target space. It is a prediction, and no model computed it."""

    map: str = Field(description="The id of the map that made it.")
    parent: str = Field(description="The id of the State that it was made from.")
    warnings: list[str] = Field(description="Why the map's scores may not hold for that State.")


class MappedStateList(Record):
    states: list[MappedState]
