"""Bounded views of a store, which the explorer draws and agents read."""

from pydantic import Field

from manifold.schemas.base import Record
from manifold.schemas.lineage import Edge, Gap
from manifold.schemas.literals import Metric
from manifold.schemas.states import State
from manifold.schemas.turns import Proposition, Turn


class BoundTurn(Record):
    """A turn that a State was captured on, with its propositions."""

    turn: Turn
    propositions: list[Proposition]


class BoundTurns(Record):
    """What was said when a State was captured."""

    turns: list[BoundTurn] = Field(description="The prompts and then the reply.")
    omitted: int = Field(default=0, description="Earlier prompts, past the limit.")


class Excerpts(Record):
    """A line of text for each of some States."""

    excerpts: dict[str, str] = Field(description="By id; a State with no stored text has none.")


class Norms(Record):
    """The length of each row of a State."""

    norms: list[float | None] = Field(description="Null for one that is too large for float64.")
    positions: list[int] | None = Field(description="The engine's token counter, if it gave one.")
    sinks: list[int] = Field(description="The rows whose norm is over ten times the median.")


class Histogram(Record):
    """The scores between a space's States in general, from which a hit gets its `percentile`."""

    metric: Metric
    pairs: int = Field(description="0 where the space is too small for percentiles.")
    edges: list[float] = Field(description="One more than `counts`, unless both are empty.")
    counts: list[int]


class Family(Record):
    """A State, which comes first, with its nearest recorded ancestors and descendants."""

    states: list[State]
    edges: list[Edge]
    gaps: list[Gap]
    truncated: bool = Field(description="There are more relatives, edges or gaps than these.")
