"""What travels between two stores in a merge. Turns are given by their keys in the source."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import ConfigDict, Field, FiniteFloat

from manifold import limits
from manifold.schemas.base import FailFastList, Label, Layer, Record
from manifold.schemas.checkpoints import ResumeReceipt
from manifold.schemas.literals import Policy, Site
from manifold.schemas.merge import Ancestor, MergeNotice
from manifold.schemas.metadata import Metadata
from manifold.schemas.mounts import Receipt
from manifold.schemas.states import Model
from manifold.schemas.turns import Proposition, SamplingSettings
from manifold.storage.catalog.edges import EdgeRow
from manifold.storage.catalog.portable import BranchRow, PortableExchange
from manifold.storage.catalog.recalls import RecallRow

Batch = Annotated[FailFastList[Label], Field(max_length=limits.MERGED)]


class _Portable(Record):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class PlannedConversation(NamedTuple):
    name: str
    turns: int
    """How many of its turns come."""
    size: int


class MergePlan(Record):
    """What a merge is to bring, in the order in which to store it. Sizes are in bytes."""

    cuts: list[tuple[str, str]] = Field(description="Each cut edge, as its child and its parent.")
    conversations: list[PlannedConversation]
    receipts: list[str]
    states: dict[str, int] = Field(description="Each State's id and size.")
    ancestors: list[Ancestor]
    left_behind: dict[str, int]


class BundleQuery(Record):
    """A part of a plan to read."""

    model_config = ConfigDict(extra="forbid")

    conversations: dict[Label, Annotated[int, Field(ge=1, lt=2**62)]] = Field(
        default={}, max_length=limits.MERGED, description="Each name, with a number of turns."
    )
    turns: FailFastList[Annotated[int, Field(ge=1, lt=2**62)]] = Field(
        default=[], max_length=limits.MERGED, description="Read their tokens and recalls."
    )
    receipts: Batch = Field(default=[])
    states: Batch = Field(default=[])
    with_tensor: Batch = Field(default=[], description="Those of the States whose tensors come.")
    without_text: Batch = Field(default=[], description="Those whose text stays behind.")


class PortableTurn(_Portable):
    """A turn, with all that is recorded of it but its tokens and recalls."""

    key: int
    speaker: str
    text: str
    id: str | None
    time: str | None
    parent: str | None
    tokenizer: str | None
    token_count: int | None
    reply: int | None
    previous: int | None
    sampling: SamplingSettings | None
    finish: str | None
    is_erased: bool
    is_experiment: bool
    requests: list[Label]
    branch: BranchRow | None
    exchange: PortableExchange | None
    resumed: ResumeReceipt | None
    recalls: int = Field(description="How many passages were recalled for it.")
    imported: list[Proposition] | None = Field(description="Its propositions, if imported.")


class PortableConversation(_Portable):
    """A conversation, from its first turn."""

    name: Label
    scope: Label | None
    label: Label | None
    origin: int | None = Field(description="The turn that it goes on from; 0 if that is forgotten.")
    turns: list[PortableTurn] = Field(min_length=1)
    shares_requests_with: list[str | None] = Field(
        description="The scopes of the source's other turns that have one of its request ids."
    )

    def references(self) -> Iterator[int]:
        """Yield the turns that it refers to, some of which are other conversations'."""
        yield self.origin or 0
        for turn in self.turns:
            yield turn.previous or 0
            if turn.exchange:
                yield from turn.exchange.references()


class TurnDetails(_Portable):
    """What follows a turn in a later bundle, because it is large or may refer to any other."""

    key: int
    tokens: bytes | None
    recalls: list[RecallRow]


class OutlinedTurn(_Portable):
    """A turn of a request's history, without its words. The source may have forgotten it."""

    key: int
    reply: int | None
    earlier: list[int] = Field(description="The turns that it follows directly.")
    requests: list[Label]
    scope: Label | None
    digest: str | None = Field(description="The hash of its text.")
    is_common: bool = Field(description="Its text is known to be short, or a system prompt.")


class PortableState(_Portable):
    """A State with its name, labels and lineage. Arrays are as `catalog.states` packs them."""

    id: str
    name: str | None
    model: str
    layer: Layer
    site: Site
    policy: Policy
    created_at: FiniteFloat
    request_id: Label | None
    session: str | None
    tier: str | None
    truncated: bool
    source: str | None
    origin: str
    source_model: str
    text: str | None
    metadata: Metadata
    arrays: dict[Literal["tensor", "positions", "logits", "logit_positions", "token_ids"], bytes]
    experiment: str | None = Field(description="The design of the experiment that made it.")
    edges: list[EdgeRow]
    roots: list[Literal["declared", "turn"]]
    scopes: list[Label | None] = Field(description="Whose words it was made from.")
    follows: list[str] = Field(description="The requests of its turn parents.")
    copies: dict[str, str | None] = Field(
        description="The traces whose rows it may copy, each with its request."
    )


class Bundle(_Portable):
    """Records that a destination stores in one commit."""

    cuts: list[tuple[Label, Label]] = Field(default=[])
    models: list[Model] = Field(default=[])
    conversations: list[PortableConversation] = Field(default=[])
    turns: list[TurnDetails] = Field(default=[])
    receipts: list[Receipt] = Field(default=[])
    states: list[PortableState] = Field(default=[])
    histories: list[OutlinedTurn] = Field(
        default=[], description="What its traces and its branches had read."
    )
    damaged: list[str] = Field(default=[], description="The States whose tensors are damaged.")
    keys: dict[int, Annotated[int, Field(ge=0, lt=2**62)]] = Field(
        default={}, description="The destination's keys for the turns of earlier bundles."
    )
    as_model: dict[str, Label] = Field(
        default={}, description="The destination's name for a model of the source."
    )


class Applied(Record):
    """What a destination made of a bundle."""

    counts: dict[str, int]
    clashes: list[MergeNotice]
    damaged: list[MergeNotice]
    notes: list[MergeNotice]
    keys: dict[int, int] = Field(
        description="Its key for each of the bundle's turns that it knows."
    )
    wanted: list[int] = Field(description="The turns whose tokens or recalls it lacks.")
    held: list[str] = Field(description="The requests of the turns that a clash kept out.")


@dataclass
class Outcome:
    """An `Applied` in the making."""

    counts: Counter[str] = field(default_factory=Counter)
    clashes: list[MergeNotice] = field(default_factory=list)
    damaged: list[MergeNotice] = field(default_factory=list)
    notes: list[MergeNotice] = field(default_factory=list)
    keys: dict[int, int] = field(default_factory=dict)
    wanted: list[int] = field(default_factory=list)
    held: list[str] = field(default_factory=list)

    def clash(self, subject: str, code: str, reason: str) -> None:
        self.clashes.append(MergeNotice(subject=subject, code=code, reason=reason))

    def damage(self, subject: str, reason: str) -> None:
        self.damaged.append(MergeNotice(subject=subject, code="damaged", reason=reason))

    def note(self, subject: str, code: str, reason: str) -> None:
        self.notes.append(MergeNotice(subject=subject, code=code, reason=reason))
