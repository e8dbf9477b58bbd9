"""What text search and recall take and return."""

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
from manifold.schemas.states import State, ref_text
from manifold.schemas.turns import Proposition, Turn

Kinds = str | Iterable[str] | None


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


QueryText = Annotated[
    str, AfterValidator(lambda t: validation.text(t, "A query", limits.QUERY_LENGTH))
]
RefText = Annotated[str, BeforeValidator(ref_text)]
Count = Annotated[
    int, BeforeValidator(lambda k: validation.whole_number(k, "k", 1, limits.TEXT_HITS))
]
RowCount = Annotated[
    int, BeforeValidator(lambda n: validation.whole_number(n, "max_rows", 2, limits.ROWS))
]
Label = Annotated[str, BeforeValidator(lambda text: validation.text(text, "A filter"))]


class _Question(Record):
    model_config = ConfigDict(extra="forbid", defer_build=False)

    kind: (
        Annotated[FailFastList[PropositionKind], BeforeValidator(_listed), Field(min_length=1)]
        | None
    ) = Field(default=None, description="Match only in propositions of these kinds.")
    speaker: Label | None = None
    conversation: Label | None = None
    within: RefText | None = Field(
        default=None, description="Keep to this State and its recorded ancestors."
    )
    semantic: bool = Field(default=False, description="Also match by meaning; needs `embed`.")


class TextQuery(_Question):
    text: QueryText
    k: Count = 10


class RecallQuery(_Question):
    text: QueryText | None = None
    ref: RefText | None = Field(default=None, description="Ask for States near this one.")
    vector: (
        Annotated[list[float], BeforeValidator(lambda v: tensors.as_query(v)[0].tolist())] | None
    ) = None
    model: Annotated[str, BeforeValidator(names.model_string)] | None = Field(
        default=None, description="The caller's. Optional where only one can be meant."
    )
    layer: Annotated[int, BeforeValidator(validation.layer_number)] | None = None
    width: int | None = None
    k: Count = 5
    attend: bool = Field(
        default=False, description="Rank by concept attention; needs `text` and `within`."
    )
    engine_kind: EngineKind = Field(
        default="vllm", description="What will mount the plans. Only `torch` can mount a prefix."
    )
    max_rows: RowCount | None = Field(
        default=None, description="Plan one prefix of matching sentences, of at most so many rows."
    )
    mode: MountMode | None = Field(default=None, description="`add`; for a prefix, `replace`.")
    positions: PlanPositions | None = Field(
        default=None, description="`first`; for a trace on the `torch` engine, `prefix`."
    )
    alpha: float | None = Field(
        default=None, allow_inf_nan=False, description="0.5 to add, and 1 to replace."
    )
    allow_incomplete: bool = Field(
        default=False, description="Plan mounts even where ancestry is not `root` or `recorded`."
    )


class TextHit(Record):
    turn: Turn
    propositions: list[Proposition] = Field(description="Those of the turn that match, best first.")
    states: list[State] = Field(description="The States that the turn is bound to, deepest first.")
    score: float
    coverage: float = Field(description="The share of the query's words that the turn holds.")
    direct: bool = Field(description="False if it matches only through the turns around it.")


class RecallScores(Record):
    """Each is null where the question did not call for it."""

    text: float | None = None
    coverage: float | None = None
    cosine: float | None = None
    percentile: float | None = None
    fused: float | None = None
    attention: float | None = None


class AttentionWeight(Record):
    """What concept attention gives one proposition: relevance x kind x nearness, as a share."""

    weight: float = Field(description="The weights of the whole lineage sum to 1.")
    relevance: float = Field(description="The share of the query's terms in it, by their rarity.")
    kind: float = Field(description="The factor for its kind.")
    nearness: float = Field(description="The factor for its distance.")
    distance: int = Field(description="In recorded edges, from `within` to its State.")
    turn: str = Field(description="The id of the turn that says it.")


class Evidence(Record):
    turn: Turn | None
    propositions: list[Proposition]
    weights: list[AttentionWeight] = Field(
        default=[], description="With `attend`, one a proposition."
    )
    scores: RecallScores


class ExpectedApplications(Record):
    """What the engine's counter must show before the mount counts."""

    per_request: int
    per_sampled_position: int
    rule: str


class MountPlan(Record):
    source: str = Field(description="The id of the State to mount.")
    url: str = Field(description="The tensor as a sigcap file, relative to the store's server.")
    hash: str = Field(description="xxh3-128 of the bytes of that file's `residual`.")
    layer: int
    row: int | None = Field(description="The one row to mount; null for a prefix.")
    rows: list[int] | None = Field(
        default=None, description="Under `max_rows`, a prefix's rows; otherwise it takes all."
    )
    mode: MountMode
    positions: PlanPositions
    alpha: float
    expected_applications: ExpectedApplications
    warnings: list[str]


class Offer(Record):
    state: State
    evidence: Evidence
    ancestry: Ancestry
    mount: MountPlan | None
    reason: str | None = Field(description="Why there is no mount plan.")
