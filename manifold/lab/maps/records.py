"""The records of a map: its settings, its two sides, and what its held-out test found."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from manifold.lab.splits import SplitUnit
from manifold.schemas.base import Record
from manifold.schemas.literals import MapMethod, MapReduction, Policy, Site
from manifold.schemas.states import Space, State, short_label

Pairing = Literal["text", "order", "list"]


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
    """How well the held-out targets were predicted."""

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
    why_not: str | None = Field(description="The tests that it failed; null if it is accepted.")
    warnings: list[str] = Field(description="What was left out, and why the scores may mislead.")

    def __str__(self) -> str:
        return short_label(self.id, self.name)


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
