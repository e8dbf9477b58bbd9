"""The State, before and after it is stored, and the model that it belongs to."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from pydantic import Field

from manifold import validation
from manifold.schemas import hashing, tensors
from manifold.schemas.base import Record
from manifold.schemas.literals import Ancestry, Policy, Site
from manifold.schemas.tensors import Array, Flag


class Space(NamedTuple):
    """Where States can be compared."""

    model: str
    layer: int
    site: str = "residual"

    def __str__(self) -> str:
        site = "" if self.site == "residual" else f" ({self.site})"
        return f"{self.model} layer {self.layer}{site}"


@dataclass(frozen=True, slots=True)
class Payload:
    """The bulky part of a State, which is read on demand."""

    tensor: Array
    origin: str = ""
    source_model: str = ""
    """The model string in the id: the source's own, else the one that the user gave."""
    metadata: dict[str, str] = field(default_factory=dict)
    positions: Array | None = None
    logits: Array | None = None
    logit_positions: Array | None = None
    token_ids: Array | None = None


class State(Record):
    """One immutable tensor from one layer of one model, with its provenance.

    `name`, `ancestry` and `conversation` are as they stood when the State was fetched.
    """

    # The loader is a slot, not a field, so that it stays out of JSON, equality and copies.
    __slots__ = ("_load", "_payload")

    id: str
    name: str | None
    model: str
    architecture: str | None
    layer: int = Field(description="The output of this decoder block, from 0; -1 is the embedding.")
    site: Site
    policy: Policy
    dtype: str
    rows: int
    width: int
    request_id: str | None
    session: str | None
    conversation: str | None
    created_at: datetime = Field(description="When it was captured, if known; else stored.")
    tier: str | None
    truncated: bool = Field(description="The engine dropped this trace's later rows.")
    flag: Flag | None = Field(description="Why the State is left out of search, if it is.")
    hash: str = Field(description="xxh3-128 of the tensor's bytes.")
    source: str | None = Field(description="The name of the file that it was read from.")
    ancestry: Ancestry

    def model_post_init(self, loader: "PayloadLoader | None", /) -> None:
        """Whoever builds a State passes its loader as pydantic's validation context."""
        object.__setattr__(self, "_load", loader)

    def read_payload(self) -> Payload:
        if not hasattr(self, "_payload"):
            load: PayloadLoader | None = getattr(self, "_load", None)
            if load is None:
                raise TypeError("A copy of a State has no store. Use store.get(state.id).")
            object.__setattr__(self, "_payload", load(self))
        payload: Payload = self._payload  # type: ignore[attr-defined]
        return payload

    @property
    def tensor(self) -> Array:
        """[rows, width] in the dtype that came, checked against `hash`. The caller's own copy."""
        return self.read_payload().tensor.copy()

    @property
    def metadata(self) -> dict[str, str]:
        """The deposit's metadata, as the engine wrote it."""
        return dict(self.read_payload().metadata)

    @property
    def positions(self) -> Array | None:
        """The engine's token counter for each row. Speculative drafts repeat a value."""
        return self.read_payload().positions

    @property
    def token_ids(self) -> Array | None:
        """The token that each row stands on, where the source tells."""
        return self.read_payload().token_ids

    @property
    def sinks(self) -> list[int]:
        """The rows whose norm is over ten times the median, as an attention sink's is."""
        norms = tensors.row_norms(self.read_payload().tensor)
        return [row for row, is_sink in enumerate(tensors.are_sinks(norms)) if is_sink]

    @property
    def logits(self) -> Array | None:
        """The deposit's `logit` rows, [n, 3]: entropy, perplexity and top-1 probability."""
        return self.read_payload().logits

    @property
    def space(self) -> Space:
        return Space(self.model, self.layer, self.site)

    def __str__(self) -> str:
        return short_label(self.id, self.name)

    def __repr__(self) -> str:
        return f"<State {self}: {self.space}, {self.policy} [{self.rows}, {self.width}]>"


PayloadLoader = Callable[[State], Payload]

Ref = str | State
"""A State, or what a user types for one: a name, an id or its prefix, or a request id."""
Refs = Ref | Iterable[Ref]


def ref_text(ref: Ref) -> str:
    return ref.id if isinstance(ref, State) else validation.label(ref, "A ref").strip()


def ref_list(refs: Refs) -> list[str]:
    """One ref alone is one ref, not a sequence of letters."""
    return [ref_text(ref) for ref in ([refs] if isinstance(refs, str | State) else refs)]


def row_numbers(state: State, rows: int | slice | Iterable[int]) -> list[int]:
    """Counted from the first row, whichever end the caller counted from."""
    if isinstance(rows, slice):
        return list(range(state.rows)[rows])
    what = f"A row of {state}"
    return [
        validation.whole_number(row, what, -state.rows, state.rows - 1) % state.rows
        for row in (rows if isinstance(rows, Iterable) else [rows])
    ]


def short_label(state_id: str, name: str | None) -> str:
    return f"{name} ({state_id[:8]})" if name else state_id[:8]


@dataclass(slots=True)
class StateDraft:
    """A checked tensor with its provenance, ready to be stored."""

    payload: Payload
    layer: int
    policy: Policy
    created_at: float
    site: Site = "residual"
    request_id: str | None = None
    session: str | None = None
    tier: str | None = None
    truncated: bool = False
    source: str | None = None
    id: str = field(init=False)

    def __post_init__(self) -> None:
        tensors.require_finite(self.payload.tensor)
        self.id = hashing.state_id(
            self.payload.tensor,
            layer=self.layer,
            site=self.site,
            policy=self.policy,
            model=self.payload.source_model,
            origin=self.payload.origin,
        )


class LayerCount(Record):
    layer: int
    site: Site
    states: int


class Model(Record):
    """A model as the store knows it."""

    name: str
    width: int
    blocks: int | None
    architecture: str | None
    aliases: list[str] = Field(description="Paths and other names that mean this model.")
    table: str = Field(description="Its LanceDB table, in the store's `tables` folder.")
    states: int
    layers: list[LayerCount]
