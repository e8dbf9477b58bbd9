"""What a search takes and returns."""

from collections.abc import Iterable
from typing import NamedTuple, TypedDict

from pydantic import Field

from manifold import limits, validation
from manifold.schemas.base import Record
from manifold.schemas.literals import Metric, Policy
from manifold.schemas.states import State
from manifold.validation import TimeLike


class Filters(TypedDict, total=False):
    """Keyword arguments that narrow a search before the cut at k."""

    policy: Policy | None
    session: str | None
    since: TimeLike | None
    """Captured at or after this moment."""
    until: TimeLike | None
    """Captured before this moment."""


class SearchFilters(NamedTuple):
    """Filters, checked."""

    named_only: bool = False
    policy: Policy | None = None
    session: str | None = None
    since: float | None = None
    until: float | None = None

    @classmethod
    def of(cls, named_only: bool, filters: Filters) -> "SearchFilters":
        if unknown := filters.keys() - Filters.__annotations__.keys():
            raise TypeError(
                f"Unknown filter {unknown.pop()!r}; use {', '.join(Filters.__annotations__)}."
            )
        policy, session = filters.get("policy"), filters.get("session")
        since, until = filters.get("since"), filters.get("until")
        return cls(
            named_only,
            None if policy is None else validation.one_of(policy, Policy, "policy"),
            None if session is None else validation.text(session, "The session"),
            None if since is None else validation.unix_seconds(since, "since"),
            None if until is None else validation.unix_seconds(until, "until"),
        )


class SearchQuery(NamedTuple):
    """How to search, checked."""

    k: int
    metric: Metric
    among: SearchFilters
    approximate: bool
    only: list[int] | None = None
    """If given, the seqs of the only States that may be returned."""

    @classmethod
    def of(
        cls, k: int, metric: Metric, named_only: bool, filters: Filters, approximate: bool = False
    ) -> "SearchQuery":
        return cls(
            validation.whole_number(k, "k", 1, limits.NEIGHBORS),
            validation.one_of(metric, Metric, "metric"),
            SearchFilters.of(named_only, filters),
            bool(approximate),
        )


class Hit(Record):
    state: State
    score: float
    percentile: float | None = Field(
        description="The score's place, 0 to 100, among pairs in the space. Null below 20 States."
    )


class Hits(list[Hit]):
    """Hits, best first. `pool` counts the States that they were chosen from."""

    approximate = False
    """True if an index nominated them, so that a nearer State may have been missed."""

    def __init__(self, hits: Iterable[Hit] = (), pool: int = 0, metric: Metric = "cosine") -> None:
        super().__init__(hits)
        self.pool = pool
        self.metric = metric

    @classmethod
    def of(
        cls,
        states: Iterable[State],
        scores: Iterable[float],
        percentiles: Iterable[float | None],
        *,
        pool: int,
        metric: Metric,
    ) -> "Hits":
        columns = zip(states, scores, percentiles, strict=True)
        return cls((Hit(state=a, score=b, percentile=c) for a, b, c in columns), pool, metric)


class Score(Record):
    score: float
    percentile: float | None


class Pair(Score):
    """Two States, each among the other's nearest."""

    a: State
    b: State


class Comparison(Record):
    """Two States under every metric."""

    a: State
    b: State
    cosine: Score
    standardized: Score | None = Field(description="Null below 20 States, or where undefined.")
    dot: Score
    norms: tuple[float, float]
    distance: float = Field(description="Euclidean.")
    identical: bool = Field(description="The two tensors are the same, bit for bit.")


class PositionHit(Record):
    state: State
    row: int
    score: float
    position: int | None = Field(default=None, description="The source's own count, if it has one.")
    token_id: int | None = None
    token: str | None = Field(default=None, description="If the tokenizer is in the hub cache.")
    before: str | None = Field(default=None, description="The text of the rows before it.")


class PositionHits(Record):
    hits: list[PositionHit]
    pool: int = Field(description="How many rows they were chosen from.")
