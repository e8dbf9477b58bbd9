"""Response documents: lists of records, errors, and the bounded views that the explorer draws.

The routes, the MCP tools and `--json` all give the same ones.
"""

from collections.abc import Callable

from pydantic import Field

from manifold.errors import ManifoldError
from manifold.schemas.base import Record
from manifold.schemas.checkpoints import Checkpoint, ResumeReceipt
from manifold.schemas.lineage import Edge, Gap
from manifold.schemas.literals import Metric
from manifold.schemas.memories import Recalled
from manifold.schemas.mounts import Receipt
from manifold.schemas.recall import Offer, TextHit
from manifold.schemas.runs import Run
from manifold.schemas.search import Hit, Hits, Pair
from manifold.schemas.states import Model, State
from manifold.schemas.turns import Conversation, Proposition, StoredProposition, Turn


class StatePage(Record):
    """One page of a list of States."""

    states: list[State]
    total: int = Field(description="How many States fit the filters, on all pages.")
    next: str | None = Field(description="Pass as `after` for the next page; null on the last.")


class ModelList(Record):
    models: list[Model]


class Neighbors(Record):
    """`Hits`, as JSON carries them."""

    neighbors: list[Hit]
    pool: int = Field(description="How many States the filters left to choose from.")
    metric: Metric
    approximate: bool

    @classmethod
    def of(cls, hits: Hits) -> "Neighbors":
        return cls(neighbors=hits, pool=hits.pool, metric=hits.metric, approximate=hits.approximate)

    def hits(self) -> Hits:
        hits = Hits(self.neighbors, self.pool, self.metric)
        hits.approximate = self.approximate
        return hits


class NeighborsList(Record):
    results: list[Neighbors]


class PairList(Record):
    pairs: list[Pair]


class IdList(Record):
    ids: list[str]


class Count(Record):
    count: int


class Forgotten(Count):
    """How many turns were dropped, and whose."""

    conversation: str
    scope: str | None
    checkpoints: int = Field(default=0, description="How many had read them, and went too.")


class TurnList(Record):
    turns: list[Turn]


class PropositionList(Record):
    propositions: list[StoredProposition]


class TextHits(Record):
    hits: list[TextHit]


class OfferList(Record):
    offers: list[Offer]
    reason: str | None = Field(default=None, description="With `explain`, why there is none.")


class ReceiptList(Record):
    receipts: list[Receipt]


class RunList(Record):
    runs: list[Run]


class EdgeList(Record):
    edges: list[Edge]
    warnings: list[str] = Field(default=[], description="Of each parent that is not in the store.")


class AddedState(State):
    """A State that has just been stored."""

    warnings: list[str] = Field(default=[], description="Of each parent that is not in the store.")

    @classmethod
    def of(cls, state: State, warnings: list[str]) -> "AddedState":
        return cls.model_validate(dict(state, warnings=warnings), context=state._loader())

    def state(self) -> State:
        return State.model_validate(dict(self), context=self._loader())


class Graph(Record):
    """Every State, and every edge between two of them."""

    states: list[State]
    edges: list[Edge]


class ErrorDetail(Record):
    code: str
    message: str
    candidates: list[str] = Field(default=[], description="What the caller may have meant.")


class ErrorResponse(Record):
    """The one shape that every error has."""

    error: ErrorDetail

    @classmethod
    def of(cls, error: ManifoldError) -> "ErrorResponse":
        message = str(error).encode(errors="backslashreplace").decode()
        return cls(error=ErrorDetail(code=error.code, message=message, candidates=error.candidates))


def all_pages(fetch: Callable[[str | None], StatePage]) -> list[State]:
    """Fetch page after page, and return all their States."""
    page = fetch(None)
    states = list(page.states)
    while page.next is not None:
        page = fetch(page.next)
        states += page.states
    return states


class EngineReset(Record):
    """What `manifold engine reset` undid."""

    unmounted: str | None
    """The file that was mounted, if one was."""
    restored: dict[str, str]
    """Capture settings that a killed run had left changed, as they are now."""
    emptied_cache: bool
    warnings: list[str]


class StateList(Record):
    states: list[State]


class Written(Record):
    """A file that a command wrote."""

    path: str


class BoundTurn(Record):
    """A turn that a State was captured on, with its propositions."""

    turn: Turn
    propositions: list[Proposition]
    erased: bool


class BoundTurns(Record):
    """What was said when a State was captured."""

    turns: list[BoundTurn] = Field(description="The prompts and then the reply.")
    omitted: int = Field(default=0, description="Earlier prompts, past the limit.")


class TurnView(Record):
    """A turn, with what was captured on it, what goes on from it, and what it was given."""

    turn: Turn
    erased: bool
    states: list[State] = Field(description="Those that were captured on it, deepest first.")
    branches: list[Conversation] = Field(description="The newest that go on from it.")
    branch_count: int = Field(description="How many go on from it in all.")
    checkpoints: list[Checkpoint] = Field(description="Those that end with it.")
    recalled: Recalled
    receipts: list[Receipt] = Field(description="Of the mounts that it was written under.")
    resumed: ResumeReceipt | None = Field(description="How it was given its history, if resumed.")


class ConversationView(Record):
    """A stretch of a conversation."""

    conversation: Conversation
    origin: TurnView | None = Field(description="The turn that it goes on from, if it is a branch.")
    turns: list[TurnView]


class ScopeCount(Record):
    """A scope, and how many conversations it has."""

    scope: str
    conversations: int


class ScopeList(Record):
    """The scopes that have the most conversations."""

    scopes: list[ScopeCount] = Field(description="The largest come first.")
    total: int = Field(description="How many scopes have a conversation.")
    unscoped: int = Field(description="How many conversations have no scope.")
    conversations: int = Field(description="How many there are in all.")


class Excerpts(Record):
    """A line of text and the labels of each of some States, cut short for a list."""

    excerpts: dict[str, str] = Field(description="By id; a State with no stored text has none.")
    labels: dict[str, dict[str, str]] = Field(default={}, description="By id, and then by key.")


class ShownLabel(Record):
    key: str
    value: str = Field(description="As it is typed in the shell.")
    term: str | None = Field(description="The `where` term that finds it, if one can be written.")


class ShownLabels(Record):
    """What the user gave a State."""

    text: str | None = Field(description="The text that it was added with; a turn's is not here.")
    labels: list[ShownLabel]


class SuggestedTerm(Record):
    term: str
    states: int = Field(description="How many States it would keep.")


class FilterSuggestions(Record):
    """How a filter that is being typed may go on: with a key, or once it has one, as a term."""

    keys: dict[str, str | None] = Field(
        default={}, description="Each with the start of a term on it, unless it holds a sign."
    )
    terms: list[SuggestedTerm] = Field(default=[])
    omitted: int = Field(description="How many more keys or values fit the text.")
    range: tuple[str, str] | None = Field(
        default=None, description="The key's least and greatest number, if the terms have bounds."
    )


class Norms(Record):
    """The length of each row of a State."""

    norms: list[float | None] = Field(description="Null for one that is too large for float64.")
    positions: list[int] | None = Field(description="The engine's token counter, if it gave one.")
    sinks: list[int] = Field(description="The rows that are attention sinks.")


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


class StateRun(Record):
    """The run in which a State was captured."""

    reply: Turn | None = Field(description="Its own exchange's, with how it was sampled.")
    receipts: list[Receipt] = Field(description="Of the mounts that it ran under.")
    resumed: ResumeReceipt | None = Field(description="How it was given its history, if resumed.")
