"""The tools. Each is a record of its arguments, whose docstring is what an agent reads."""

from typing import Annotated, ClassVar

from pydantic import ConfigDict, Field

from manifold import limits
from manifold.api.mcp import views
from manifold.api.mcp.views import AnyStore
from manifold.errors import InvalidInput
from manifold.schemas import responses
from manifold.schemas.base import FailFastList, Record
from manifold.schemas.literals import ConversationFilter, EngineKind, Metric, PropositionKind, Site
from manifold.schemas.mounts import Receipt
from manifold.schemas.states import State
from manifold.schemas.views import BoundTurns, Family

_RECEIPTS = 20

RefText = Annotated[
    str,
    Field(description="A name, an id (8 digits or more) or a request id. REF@31 picks a layer."),
]
Count = Annotated[int, Field(ge=1, le=limits.TOOL_ITEMS, strict=True)]


class Tool(Record):
    model_config = ConfigDict(extra="forbid")

    called: ClassVar[str]
    overwrites: ClassVar[bool] = False

    def answer(self, store: AnyStore) -> Record:
        """A tool's return annotation is its output schema."""
        raise NotImplementedError


class Models(Tool):
    """List the models, with how many States each has at each layer. Start here.

    States compare only within one space: one model, layer and site.
    """

    called = "models"

    containing: str = Field(default="", description="Only models whose names hold this.")

    def answer(self, store: AnyStore) -> responses.ModelList:
        part = self.containing.casefold()
        return responses.ModelList(models=[m for m in store.models() if part in m.name.casefold()])


class States(Tool):
    """List States in order of arrival, a page at a time."""

    called = "states"

    model: str | None = None
    layer: int | None = None
    site: Site | None = None
    named_only: bool = False
    after: str | None = Field(default=None, description="The `next` of the page before.")
    limit: Count = 20

    def answer(self, store: AnyStore) -> responses.StatePage:
        return store.page(**dict(self))


class FindNames(Tool):
    """Find States by a part of their name, or by an id. For what was said, use search_text."""

    called = "find_names"

    text: str
    limit: Count = 20

    def answer(self, store: AnyStore) -> responses.StateList:
        return views.called(store, self.text, self.limit)


class _InText(Tool):
    kind: FailFastList[PropositionKind] | None = Field(
        default=None, description="Only sentences of these kinds."
    )
    speaker: str | None = None
    conversation: str | None = None
    within: RefText | None = Field(
        default=None, description="Keep to this State and its recorded ancestors."
    )
    k: Count = 5


class SearchText(_InText):
    """Find the turns of stored conversations that match some words, with their States.

    It matches words, so try other wordings. `score` orders the hits of one query and is no
    probability. `coverage` is the share of your words that the turn holds. A proposition is a
    sentence that somebody said, which may be false; mind `negated`.
    """

    called = "search_text"

    text: str

    def answer(self, store: AnyStore) -> responses.TextHits:
        return responses.TextHits(hits=store.search_text(**dict(self)))


class Recall(_InText):
    """Find States that a model could mount, by `text`, by nearness to `ref`, or by both.

    Each offer has its evidence, and a `mount` plan or the `reason` that it has none. This mounts
    nothing, and a plan is no promise that the model would remember anything. Scores order the
    offers of one query and are no probabilities. A match is not descent: `within` keeps to a
    State's recorded ancestors, and is refused if its ancestry is `unknown` or `broken`.
    """

    called = "recall"

    text: str | None = None
    ref: RefText | None = None
    model: str | None = Field(default=None, description="Needed if the store has several.")
    layer: int | None = None
    engine_kind: EngineKind = Field(default="vllm", description="What would mount the plans.")

    def answer(self, store: AnyStore) -> responses.OfferList:
        if self.text is None and self.ref is None:
            raise InvalidInput("There is nothing to recall by. Give `text`, `ref` or both.")
        return responses.OfferList(offers=store.recall(**dict(self)))


class Neighbors(Tool):
    """Find the States whose vectors are nearest to this one's, in the same space, exactly.

    A `score` says little alone: in some spaces unrelated States have a cosine of 0.99. Its
    `percentile` is the share of that space's pairs in general that score lower, and is null below
    20 States. It is no probability or significance, and the nearest of many States is high by
    chance alone. Nearness shows neither descent nor that two texts agree.
    """

    called = "neighbors"

    ref: RefText
    k: Count = 10
    metric: Metric = Field(
        default="cosine", description="`standardized` keeps a few huge dimensions from deciding."
    )
    named_only: bool = False
    conversation: ConversationFilter | None = Field(
        default=None, description="Keep to the State's own conversation, or to the others."
    )

    def answer(self, store: AnyStore) -> responses.Neighbors:
        return responses.Neighbors.of(store.neighbors(**dict(self)))


class Lineage(Tool):
    """Get a State, which comes first, with its nearest recorded ancestors and descendants.

    Edges are recorded, never inferred from similarity, and a missing edge does not show that two
    States are unrelated. `gaps` are recorded relatives that cannot be followed. If `truncated`,
    there is more: ask again from a State at the rim. A State's `ancestry` is `root` (it has no
    parents), `recorded` (every line leads to a root), `partial` (a line ends in an unknown State),
    `broken` (a line has a gap) or `unknown` (nothing is recorded, which does not make it a root).
    """

    called = "lineage"

    ref: RefText
    limit: Count = 30

    def answer(self, store: AnyStore) -> Family:
        return views.family(store, self.ref, self.limit)


class Shown(Record):
    state: State
    turns: BoundTurns | None
    receipts: list[Receipt] = Field(description=f"The newest {_RECEIPTS}, oldest first.")


class Show(Tool):
    """Get a State's provenance, the prompts and reply that it was captured on, and its receipts.

    A receipt records a mount of the State, or one that it was captured under. `verified` means
    that the engine's counter showed the write, not that it had any effect. `reported` means that
    the store was told so, and did not see the engine.
    """

    called = "show"

    ref: RefText
    with_turns: bool = True

    def answer(self, store: AnyStore) -> Shown:
        state = store.get(self.ref)
        turns = views.turns(store, state) if self.with_turns else None
        return Shown(state=state, turns=turns, receipts=store.receipts(state, limit=_RECEIPTS))


class Name(Tool):
    """Name a State, in place of any name that it has. Another State's name is refused."""

    called = "name"
    overwrites = True

    ref: RefText
    name: str

    def answer(self, store: AnyStore) -> State:
        return store.name(self.ref, self.name)


class Link(Tool):
    """Record that `child` came from `parent`, as a `declared` edge that later answers rely on.

    Declare only what you know to have happened, and never because two States are similar. No tool
    here takes an edge back.
    """

    called = "link"

    parent: RefText
    child: RefText

    def answer(self, store: AnyStore) -> responses.EdgeList:
        return responses.EdgeList(edges=[store.lineage.link(self.parent, self.child)])


READING: tuple[type[Tool], ...] = (
    *(Models, States, FindNames, SearchText),
    *(Recall, Neighbors, Lineage, Show),
)
WRITING: tuple[type[Tool], ...] = (Name, Link)
