"""A linear map from one space to another, and what its held-out test found."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from manifold.lab.splits import SplitUnit
from manifold.schemas.base import Record
from manifold.schemas.literals import MapMethod, MapReduction, Policy, Site
from manifold.schemas.states import Space, State, short_label

Pairing = Literal["text", "order", "list"]


class FitSettings(Record):
    method: MapMethod
    strength: float | None = Field(ge=0, le=1e12)
    reduce: MapReduction
    seed: int = Field(ge=0, lt=2**63)


class MapSide(Record):
    model: str
    layer: int
    site: Site
    width: int
    policy: Policy = Field(description="Of the rows that were fitted; for traces, their reduction.")
    reduce: MapReduction | None = Field(description="Null unless the States were traces.")

    @property
    def space(self) -> Space:
        return Space(self.model, self.layer, self.site)


class SplitSize(Record):
    pairs: int
    groups: int


class MapScore(Record):
    r2: float = Field(description="1 - squared error / that of the training targets' mean.")
    top1: float = Field(description="The share of predictions nearest to their own target.")


class Baseline(MapScore):
    """The p-values are one-sided, that the map does better, over the held-out groups."""

    r2_p: float
    top1_p: float


class Map(Record):
    id: str
    name: str | None
    fitted_at: datetime
    method: MapMethod
    strength: float | None = Field(description="Ridge's penalty over the mean column's energy.")
    source: MapSide
    target: MapSide
    pairing: Pairing
    unit: SplitUnit = Field(description="What was kept whole in the split.")
    seed: int
    training: SplitSize
    held_out: SplitSize
    score: MapScore = Field(description="On the held-out pairs, as are the baselines.")
    mean: Baseline = Field(description="Always predicting the training targets' mean.")
    shuffled: Baseline = Field(description="The same fit, on training pairs that were shuffled.")
    level: float
    accepted: bool = Field(description="It beat both baselines on both scores, so it can be used.")
    why_not: str | None
    warnings: list[str]

    def __str__(self) -> str:
        return short_label(self.id, self.name)


class FittedMap(Map):
    held_out_pairs: list[tuple[str, str]] = Field(description="The ids of sources and targets.")


class MapList(Record):
    maps: list[Map]


class MappedState(State):
    """A State in a map's target space. It is a prediction, and no model computed it."""

    map: str
    parent: str
    warnings: list[str]


class MappedStateList(Record):
    states: list[MappedState]
