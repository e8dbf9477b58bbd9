"""The queries and results of text search and recall."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from manifold import limits, validation
from manifold.schemas import names, tensors
from manifold.schemas.base import FailFastList, Record
from manifold.schemas.literals import (
    Ancestry,
    EngineKind,
    MountMode,
    PlanPositions,
    PropositionKind,
)
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import State, ref_text
from manifold.schemas.turns import Proposition, Turn
from manifold.schemas.where import Where, WithExperiments

Kinds = str | Iterable[str] | None


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_QueryText = Annotated[
    str, AfterValidator(lambda t: validation.text(t, "A query", limits.QUERY_LENGTH))
]
RefText = Annotated[str, BeforeValidator(ref_text)]
_Count = Annotated[
    int, BeforeValidator(lambda k: validation.whole_number(k, "k", 1, limits.TEXT_HITS))
]
_RowCount = Annotated[
    int, BeforeValidator(lambda n: validation.whole_number(n, "max_rows", 2, limits.ROWS))
]
_Label = Annotated[str, BeforeValidator(lambda text: validation.text(text, "A filter"))]


class _TextOptions(Record):
    model_config = ConfigDict(extra="forbid", defer_build=False)

    kind: (
        Annotated[FailFastList[PropositionKind], BeforeValidator(_as_list), Field(min_length=1)]
        | None
    ) = Field(default=None, description="Match only in propositions of these kinds.")
    speaker: _Label | None = Field(default=None, description="Match only this speaker's turns.")
    conversation: _Label | None = Field(default=None, description="Match only its turns.")
    within: RefText | None = Field(
        default=None, description="Keep to this State and its recorded ancestors."
    )
    scope: _Label | None = Field(
        default=None,
        description="See only this scope's turns. Without it, a text search sees every scope, and "
        "recall only what has none.",
    )
    semantic: bool = Field(default=False, description="Also match by meaning; needs `embed`.")
    where: Where = None


class TextQuery(_TextOptions):
    """A search of turns by their text."""

    text: _QueryText
    k: _Count = 10
    experiments: WithExperiments = False


class RecallQuery(_TextOptions):
    """A request for States to mount: by text, by `ref` or `vector`, or by text and one of those."""

    text: _QueryText | None = None
    ref: RefText | None = Field(default=None, description="Ask for States near this one.")
    vector: (
        Annotated[list[float], BeforeValidator(lambda v: tensors.as_query(v)[0].tolist())] | None
    ) = None
    model: Annotated[str, BeforeValidator(names.model_string)] | None = Field(
        default=None, description="The caller's model. Optional where only one can be meant."
    )
    layer: Annotated[int, BeforeValidator(validation.layer_number)] | None = None
    width: int | None = None
    k: _Count = 5
    attend: bool = Field(
        default=False, description="Rank by concept attention; needs `text` and `within`."
    )
    engine_kind: EngineKind = Field(
        default="vllm", description="What will mount the plans. Only `torch` can mount a prefix."
    )
    max_rows: _RowCount | None = Field(
        default=None, description="Plan one prefix of matching sentences, of at most so many rows."
    )
    mode: MountMode | None = Field(
        default=None, description="The plans' mode: by default `add`, or for a prefix `replace`."
    )
    positions: PlanPositions | None = Field(
        default=None,
        description="By default `first`, or `prefix` for a trace on the `torch` engine.",
    )
    alpha: float | None = Field(
        default=None,
        allow_inf_nan=False,
        description="The plans' scale: by default 0.5 to add, and 1 to replace.",
    )
    allow_incomplete: bool = Field(
        default=False, description="Plan mounts even where ancestry is not `root` or `recorded`."
    )
    stateless: bool | None = Field(
        default=None,
        description="Also offer turns that have no State. By default, only those that "
        "`remember` stored, or all if `scope` is given.",
    )
    explain: bool = Field(
        default=False, description="If there is no offer, search further to give the `reason`."
    )

    def wants_stateless(self) -> bool:
        return bool(self.scope) if self.stateless is None else self.stateless

    def viewer(self) -> Viewer:
        """Return what the caller sees: its scope, or without one only what has none."""
        return Viewer.parse(self.scope) or Viewer(None)


class TextHit(Record):
    """A turn that matches a text query.

    Attributes:
        turn: The turn. For a text that States were added with, its speaker is `text`, its
            conversation is empty, and its id is that of the deepest State.
        propositions: Those of its propositions that match, best first.
        states: The States that the turn is bound to, deepest first.
        score: Its relevance. Higher is better, and scores compare only within one query.
        coverage: The share of the query's words that the turn holds, from 0 to 1.
        direct: False if it matches only through the turns around it.
    """

    turn: Turn
    propositions: list[Proposition]
    states: list[State]
    score: float
    coverage: float
    direct: bool

    def __repr__(self) -> str:
        states = validation.counted(len(self.states), "State")
        return validation.escape(f"<TextHit {self.score:.3g} {self.turn.id}: {states}>")


class RecallScores(Record):
    """How well a State matched a recall query. A score that does not apply is None.

    Attributes:
        text: Its best sentence's relevance times its standing, from 0 to 1.
        coverage: The share of the question's required words that this sentence holds.
        cosine: Its cosine with the query's `ref` or `vector`.
        percentile: That cosine's place, from 0 to 100, among pairs of States in the space.
        fused: The reciprocal-rank score of a query by both text and vector.
        attention: With `attend`, the weight of its heaviest proposition.
    """

    text: float | None = None
    coverage: float | None = None
    cosine: float | None = None
    percentile: float | None = None
    fused: float | None = None
    attention: float | None = None


class AttentionWeight(Record):
    """The weight that concept attention gives one proposition, with its four factors.

    Attributes:
        weight: The product of the factors, scaled so that the whole lineage's weights sum to 1.
        relevance: The share of the query's terms that it holds, each counted by its rarity.
        standing: 1 for a plain statement, and less for a mention, a reply or a superseded fact.
        kind: The factor for its kind.
        nearness: The factor for its distance.
        distance: The number of recorded edges from `within` to its State.
        turn: The id of the turn that says it.
    """

    weight: float
    relevance: float
    standing: float
    kind: float
    nearness: float
    distance: int
    turn: str


class Successor(Record):
    """The later statement that replaced an answer.

    Attributes:
        turn: Its turn.
        proposition: The sentence.
    """

    turn: Turn
    proposition: Proposition


class Evidence(Record):
    """Why a State was recalled.

    Attributes:
        turn: The turn that matched, or else the State's reply. It is None if there is neither.
        propositions: The sentences that answer, best first. For a query without text, all those of
            the turn.
        weights: With `attend`, the weight of each of `propositions`.
        scores: How well the State matched.
        superseded_by: The later statement that replaced the first of `propositions`, if one did.
    """

    turn: Turn | None
    propositions: list[Proposition]
    weights: list[AttentionWeight] = Field(default=[])
    scores: RecallScores
    superseded_by: Successor | None = None


class ExpectedApplications(Record):
    """How far the engine's counter must rise before a mount counts.

    Attributes:
        per_request: The rise for each request.
        per_sampled_position: The rise for each sampled position.
        rule: The same in words.
    """

    per_request: int
    per_sampled_position: int
    rule: str


class MountPlan(Record):
    """How to mount a recalled State. `Store.generate` takes one as a mount.

    A plan promises no effect, so read its warnings.

    Attributes:
        source: The id of the State to mount.
        url: Where its tensor is served as a sigcap file, relative to the store's server.
        hash: The xxh3-128 of the bytes of that file's `residual`.
        layer: The layer to write to.
        row: The one row to mount, or None for a prefix.
        rows: The rows of a prefix that was planned under `max_rows`. Any other takes all rows.
        mode: Whether to `add` to the residual stream or to `replace` it.
        positions: Where to write: `first` is the last prompt token, `all` is every sampled
            position, and `prefix` puts the rows before the prompt.
        alpha: The scale of the write.
        expected_applications: What the engine's counter must show before the mount counts.
        warnings: What is known to limit this mount.
    """

    source: str
    url: str
    hash: str
    layer: int
    row: int | None
    rows: list[int] | None = None
    mode: MountMode
    positions: PlanPositions
    alpha: float
    expected_applications: ExpectedApplications
    warnings: list[str]


class Offer(Record):
    """A State that recall found, with its evidence and a plan for mounting it.

    Attributes:
        state: The State. It is None only with `stateless`, for a turn that has none.
        evidence: The turn, sentences and scores that led to it.
        ancestry: How much of its lineage is recorded. Only a `root` or `recorded` State gets a
            plan, unless the query has `allow_incomplete`.
        mount: How to mount it, or None if it gets no plan.
        reason: Why there is no plan, or None if there is one.
    """

    state: State | None
    evidence: Evidence
    ancestry: Ancestry | None
    mount: MountPlan | None
    reason: str | None
