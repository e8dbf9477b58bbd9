"""The options and the results of a search by vector."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pydantic import Field

from manifold import limits, validation
from manifold.schemas.base import Record
from manifold.schemas.display import Listing
from manifold.schemas.filters import FILTERS, Filter, parse_filters
from manifold.schemas.literals import CONTROL_SESSION, CapturePolicy, Metric
from manifold.schemas.states import State
from manifold.schemas.where import Condition, parse


class SearchFilters(NamedTuple):
    """The checked filters of a search."""

    named_only: bool = False
    conditions: tuple[tuple[Filter, str | float], ...] = ()
    """Each filter that was given, with its value."""
    where: tuple[Condition, ...] = ()
    experiments: bool = False
    """Also search the States that experiments made."""

    @classmethod
    def of(cls, named_only: bool, filters: Mapping[str, object]) -> "SearchFilters":
        """Check a caller's filters: `where`, `experiments`, and those in `FILTERS`."""
        given = parse_filters({name: filters[name] for name in FILTERS if name in filters})
        return cls(
            named_only,
            tuple((FILTERS[name], value) for name, value in given.items()),
            () if (where := filters.get("where")) is None else parse(where),
            bool(filters.get("experiments")) or given.get("session") == CONTROL_SESSION,
        )


class SearchQuery(NamedTuple):
    """The checked options of a search."""

    k: int
    metric: Metric
    among: SearchFilters
    approximate: bool
    only: list[int] | None = None
    """If given, the seqs of the only States that may be returned."""

    @classmethod
    def of(
        cls,
        k: int,
        metric: Metric,
        named_only: bool,
        filters: Mapping[str, object],
        approximate: bool = False,
    ) -> "SearchQuery":
        """Check a caller's arguments."""
        return cls(
            validation.whole_number(k, "k", 1, limits.NEIGHBORS),
            validation.one_of(metric, Metric, "metric"),
            SearchFilters.of(named_only, filters),
            bool(approximate),
        )


class Hit(Record):
    """A State that a search found, with its score under the search's metric."""

    state: State
    score: float
    percentile: float | None = Field(
        description="The score's place, 0 to 100, among pairs in the space. Null below 20 States."
    )

    def __repr__(self) -> str:
        return validation.escape(f"<Hit {self.score:.4f} {self.state}>")

    __str__ = __repr__

    @staticmethod
    def _table(hits: Sequence["Hit"]) -> list[dict[str, object]]:
        return [
            {"score": f"{hit.score:.4f}", "percentile": hit.percentile and round(hit.percentile, 1)}
            | row
            for hit, row in zip(hits, State._table([hit.state for hit in hits]), strict=True)
        ]


class Hits(Listing[Hit]):
    """Hits, best first. `pool` counts the States that they were chosen from."""

    approximate = False
    """True if an index nominated them, so that a nearer State may have been missed."""

    def __init__(self, hits: Iterable[Hit] = (), pool: int = 0, metric: Metric = "cosine") -> None:
        super().__init__(hits)
        self.pool = pool
        self.metric = metric

    def _summary(self) -> str:
        how = f"{self.metric}, approximately" if self.approximate else self.metric
        return f"The nearest {len(self):,} of {validation.counted(self.pool, 'State')} by {how}"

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


class CapturedPrompt(Record):
    """What a model read for one State."""

    text: str = Field(description="The last message.")
    system: str | None = Field(description="The system message before it.")
    is_one_message: bool
    tokens: int | None = Field(description="How many the whole prompt had, if that is recorded.")


class CaptureSettings(Record):
    """How the States of a search's pool were captured."""

    model: str
    layer: int
    policies: list[CapturePolicy] = Field(description="As a capture of a prompt would name them.")
    prompts: list[CapturedPrompt] = Field(description="Those of a few of the States.")


class Score(Record):
    """A score, and its percentile among the pairs of the space."""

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
    """One row of a trace that a search of positions found."""

    state: State
    row: int = Field(description="Its row in the State's tensor.")
    score: float
    token_index: int | None = Field(
        default=None,
        description="Its place in the text, where the prompt's first token is 0. Null if the "
        "prompt's length is unknown, as in vLLM's deposits.",
    )
    position: int | None = Field(
        default=None,
        description="The source's own count. An engine's 0 is the prompt's last token.",
    )
    token_id: int | None = None
    token: str | None = Field(default=None, description="If the tokenizer is in the hub cache.")
    before: str | None = Field(default=None, description="The text of the rows before it.")


class PositionHits(Record):
    """The rows that a search of positions found, best first."""

    hits: list[PositionHit]
    pool: int = Field(description="How many rows they were chosen from.")
    sinks: int = Field(default=0, description="How many attention sinks were left out of the pool.")
