"""The State, before and after it is stored, refs to it, and the model that it belongs to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from manifold import validation
from manifold.errors import InvalidInput, ManifoldError
from manifold.schemas import display, hashing, tensors
from manifold.schemas.base import Record
from manifold.schemas.literals import Ancestry, Policy, Site, Uncertainty
from manifold.schemas.metadata import Labels, Metadata, is_reserved
from manifold.schemas.tensors import Array, Flag


class Space(NamedTuple):
    """A model, a layer and a site. States compare only within one space."""

    model: str
    layer: int
    site: str = "residual"

    def __str__(self) -> str:
        site = "" if self.site == "residual" else f" ({self.site})"
        return f"{self.model} layer {self.layer}{site}"


def describe_spaces(spaces: Iterable[Space]) -> str:
    """List spaces for a message, such as `m layers 0 to 4, 12; m layer 29 (final_norm)`."""
    layers = defaultdict(list)
    for space in spaces:
        layers[space.model, space.site].append(space.layer)
    return "; ".join(
        f"{model} {'layers' if len(own) > 1 else 'layer'} {validation.format_ranges(own)}"
        + ("" if site == "residual" else f" ({site})")
        for (model, site), own in layers.items()
    )


@dataclass(frozen=True, slots=True)
class Payload:
    """The bulky part of a State, which is read on demand."""

    tensor: Array
    origin: str = ""
    """What tells equal tensors apart in the id: a request id, a file's hash, or the user's."""
    source_model: str = ""
    """The model string in the id: the source's own, else the one that the user gave."""
    metadata: Metadata = field(default_factory=dict)
    positions: Array | None = None
    logits: Array | None = None
    logit_positions: Array | None = None
    token_ids: Array | None = None
    text: str | None = None
    """The text that it was added with. That of a captured State is in its turns."""


class State(Record):
    """One immutable tensor from one layer of one model, with its provenance.

    The tensor and what came with it are properties, read from the store on first use. `name`,
    `ancestry` and `conversation` are as they stood when the State was fetched, while `text` and
    `metadata` are read afresh.

    A notebook shows a State's text and labels, unless it has a scope. Its `repr` holds neither, and
    so is safe in a log.

    Attributes:
        id: 32 hex digits, hashed from the tensor and where it came from. It never changes.
        name: The name that the user gave it, if any.
        model: The name of its model in the store.
        architecture: The model's architecture, if it is known.
        layer: The decoder block whose output this is, counted from 0. The embedding is -1.
        site: `residual`, or `final_norm` for the stream after the model's last norm.
        policy: Which token positions the tensor stands for. `all` is a trace, with a row for each
            position; any other has one row.
        dtype: The tensor's dtype: `bfloat16`, `float16`, `float32` or `float64`.
        rows: The number of rows in the tensor.
        width: The number of values in a row, which is the model's hidden size.
        request_id: The engine request that it was captured in, if any.
        session: The session label that it came with, if any.
        conversation: The recorded conversation that it belongs to, if any.
        created_at: When it was captured, if that is known, or else when it was stored.
        tier: The capture tier that its deposit names, if any.
        truncated: Whether the engine dropped this trace's later rows.
        flag: Why it is left out of search, if it is: its vector is `zero`, or would `overflow`
            float32.
        hash: The xxh3-128 of the tensor's bytes.
        source: The name of the file that it was read from, if any.
        ancestry: How much of its lineage is recorded. A `root` starts a line, and with `recorded`
            every path leads back to a root. With `unknown` nothing is recorded, with `partial` some
            path ends at an unknown origin, and with `broken` an ancestor never arrived or was
            removed.
        uncertainty: Why its rows may not be those of the tokens that they stand for, if the patched
            vLLM captured them: it skipped tokens (`thinned`), kept speculative `drafts`, saw
            `extra_rows` beyond the reply's tokens, or the deposit is `unchecked` against its reply.
    """

    # The loader is a slot, not a field, so that it stays out of JSON, equality and copies.
    __slots__ = ("_load", "_payload")

    id: str
    name: str | None
    model: str
    architecture: str | None
    layer: int
    site: Site
    policy: Policy
    dtype: str
    rows: int
    width: int
    request_id: str | None
    session: str | None
    conversation: str | None
    created_at: datetime
    tier: str | None
    truncated: bool
    flag: Flag | None
    hash: str
    source: str | None
    ancestry: Ancestry
    uncertainty: Uncertainty | None = None

    def model_post_init(self, loader: "Loader | None", /) -> None:
        """Keep the loader, which arrives as pydantic's validation context."""
        object.__setattr__(self, "_load", loader)
        # A set of its own would be two thirds of a State's memory, and a frozen one never changes.
        object.__setattr__(self, "__pydantic_fields_set__", _STATE_FIELDS)

    def read_payload(self) -> Payload:
        """Load the tensor and what came with it, or return them if they are already loaded.

        The arrays are this State's own and must not be changed. `tensor` gives a copy.

        Raises:
            TypeError: This is a copy of a State, which has no store to read from.
        """
        if not hasattr(self, "_payload"):
            object.__setattr__(self, "_payload", self._loader().payload(self))
        payload: Payload = self._payload  # type: ignore[attr-defined]
        return payload

    def _loader(self) -> "Loader":
        loader: Loader | None = getattr(self, "_load", None)
        if loader is None:
            raise TypeError("A copy of a State has no store. Use store.get(state.id).")
        return loader

    @property
    def tensor(self) -> Array:
        """A copy of the [rows, width] tensor in its original dtype, checked against `hash`.

        BF16 comes as `ml_dtypes.bfloat16`, which torch takes as
        `torch.from_numpy(tensor.view("int16")).view(torch.bfloat16)`.
        """
        return self.read_payload().tensor.copy()

    @property
    def text(self) -> str | None:
        """The text that it was added with, or the prompt or reply that it was captured on."""
        return self._loader().labels([self.id])[0].text

    @property
    def metadata(self) -> Metadata:
        """A copy of its labels, with what its engine and Manifold wrote about it."""
        return self._loader().labels([self.id])[0].metadata

    @property
    def positions(self) -> Array | None:
        """The source's token counter for each row, if known.

        In a deposit, 0 is the prompt's last token. The patched vLLM only counts its rows, among
        them speculative drafts and the ends of a long prompt's chunks.
        """
        return self.read_payload().positions

    @property
    def token_ids(self) -> Array | None:
        """The id of the token at each row, if the source recorded it."""
        return self.read_payload().token_ids

    @property
    def sinks(self) -> list[int]:
        """The rows that are attention sinks, which the State's search vector leaves out.

        Their norm is over ten times the median, or over three times if the first row's is too.
        So none is found in a State of one row, or where most of the rows are sinks.
        """
        norms = tensors.row_norms(self.read_payload().tensor)
        return [row for row, is_sink in enumerate(tensors.are_sinks(norms)) if is_sink]

    @property
    def logits(self) -> Array | None:
        """The deposit's `logit` rows, [n, 3]: entropy, perplexity and top-1 probability."""
        return self.read_payload().logits

    @property
    def space(self) -> Space:
        """The model, layer and site within which this State can be compared."""
        return Space(self.model, self.layer, self.site)

    def __str__(self) -> str:
        return short_label(self.id, self.name)

    def __repr__(self) -> str:
        shape = f"[{self.rows}, {self.width}]"
        return validation.escape(f"<State {self}: {self.space}, {self.policy} {shape}>")

    def _repr_html_(self) -> str:
        return display.html_table(self._table([self]), "State")

    @staticmethod
    def _table(states: Sequence["State"]) -> list[dict[str, object]]:
        """Return a row of cells for each State.

        A notebook is saved and shared with its output, so it gets no words that have a scope.
        """
        labels = [Labels()] * len(states)
        if loader := getattr(states[0], "_load", None):
            with suppress(ManifoldError):  # The rest is worth showing without the store.
                labels = loader.unscoped_labels([state.id for state in states])
        rows = []
        for state, own in zip(states, labels, strict=True):
            row: dict[str, object] = {
                "State": state,
                "space": state.space,
                "policy": state.policy,
                "tensor": f"[{state.rows}, {state.width}] {state.dtype}",
                "text": own.text,
            }
            keys = [key for key in own.metadata if not is_reserved(key)][: display.SHOWN]
            taken = (*row, "score", "percentile")
            rows.append(row | {f"metadata.{k}" if k in taken else k: own.metadata[k] for k in keys})
        return rows


_STATE_FIELDS = set(State.model_fields)


class Loader(NamedTuple):
    """The reads by which a State gets the rest of itself from its store."""

    payload: Callable[[State], Payload]
    labels: Callable[[list[str]], list[Labels]]
    unscoped_labels: Callable[[list[str]], list[Labels]]


Ref = str | State
"""A State, or what a user types for one: a name, an id or its prefix, or a request id."""
Refs = Ref | Iterable[Ref]


def ref_text(ref: Ref) -> str:
    """Return a ref as checked text. A State gives its id."""
    return ref.id if isinstance(ref, State) else validation.label(ref, "A ref").strip()


def ref_list(refs: Refs) -> list[str]:
    """Return one ref or several as a list of text. A string is one ref, not its letters."""
    if isinstance(refs, Mapping):
        raise InvalidInput(
            f"{validation.quoted(refs)} is a filter, and not a selection. Pass it as `where`, or "
            "write a pattern such as metadata/label=pos."
        )
    return [ref_text(ref) for ref in ([refs] if isinstance(refs, str | State) else refs)]


def row_numbers(state: State, rows: int | slice | Iterable[int]) -> list[int]:
    """Check row indices against a State, and turn negative ones and slices into row numbers."""
    if isinstance(rows, slice):
        return list(range(state.rows)[rows])
    what = f"A row of {state}"
    return [
        validation.whole_number(row, what, -state.rows, state.rows - 1) % state.rows
        for row in (rows if isinstance(rows, Iterable) else [rows])
    ]


def short_label(state_id: str, name: str | None) -> str:
    """Name a State in a message, such as `Ghost (6e8c9fc6)`."""
    return f"{name} ({state_id[:8]})" if name else state_id[:8]


@dataclass(slots=True)
class StateDraft:
    """A State that is not stored yet. Creating one checks its values and computes its id."""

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
    """How many States a model has at one layer and site."""

    layer: int
    site: Site
    states: int


class Model(Record):
    """A model as the store knows it.

    Attributes:
        name: Its name in the store, such as `org/name`.
        width: Its hidden size, which every one of its States must have.
        blocks: How many decoder blocks it has, if that is known.
        architecture: Its architecture, if that is known.
        aliases: Paths and other names that mean this model.
        table: Its LanceDB table, in the store's `tables` folder.
        states: How many States it has.
        layers: How many of those are at each layer and site.
    """

    name: str
    width: int
    blocks: int | None
    architecture: str | None
    aliases: list[str]
    table: str
    states: int
    layers: list[LayerCount]
