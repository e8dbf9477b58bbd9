"""Prepare mounts and fitted adapters for an engine, and report on them after the run.

Each is first checked against the store, which knows whether two model strings name one model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from manifold import limits, validation
from manifold.engines.protocol import (
    AdapterWrite,
    Completion,
    ModelCard,
    MountCount,
    Write,
    adapted_model_name,
)
from manifold.errors import Incompatible, InvalidInput, NotFound
from manifold.ingest.sources import SourceFile
from manifold.runs import receipts
from manifold.schemas import names, uncertainty
from manifold.schemas.adapters import Adapter, AdapterCard, AdapterWeights
from manifold.schemas.checkpoints import Checkpoint
from manifold.schemas.exchanges import Recorded, Recording
from manifold.schemas.mounts import (
    Mount,
    MountReport,
    MountSettings,
    last_block_warning,
    tokens_needed,
)
from manifold.schemas.responses import StatePage
from manifold.schemas.states import Model, Ref, State


class ExchangeSink(Protocol):
    """The part of a store's backend that a run writes to."""

    def record_exchanges(self, what: Recording, deposits: Sequence[SourceFile]) -> Recorded: ...


class RunStore(Protocol):
    """What a run needs of a store. A local store and a remote one both provide it."""

    def get(self, ref: Ref, *, scope: str | None = None) -> State: ...

    def page(self, model: str | None = None, *, limit: int = ...) -> StatePage: ...

    def models(self) -> list[Model]: ...

    def checkpoints(
        self, *, name: str | None = ..., scope: str | None = ...
    ) -> list[Checkpoint]: ...

    def declare_model(
        self, name: str, width: int, blocks: int | None = None, architecture: str | None = None
    ) -> Model: ...

    @property
    def backend(self) -> ExchangeSink: ...


@dataclass(frozen=True, slots=True)
class PreparedMount:
    """A mount whose source is loaded and whose settings fit the model."""

    card: ModelCard
    source: State
    settings: MountSettings
    write: Write
    defaulted_to_last_row: bool
    """The source is a trace, the mount takes one row, and the caller chose none."""

    def report(
        self,
        requests: Sequence[str],
        sampled: int | None,
        count: MountCount,
        warnings: Sequence[str],
    ) -> MountReport:
        """Build the report on this mount. `sampled` and `count` are totals over the requests."""
        expected = sampled
        if (each := self.settings.expected_writes(self.source, None)) is not None:
            expected = each * len(requests)
        return MountReport(
            **dict(self.settings),
            model=self.card.model,
            engine=self.card.engine,
            request_ids=list(requests),
            expected=expected,
            counted=count.applied,
            doubt=count.doubt and count.doubt[: limits.LABEL_LENGTH],
            warnings=[*self._warnings(), *warnings],
        )

    def require_reached(self, max_tokens: int) -> None:
        """Raise InvalidInput if a reply of `max_tokens` ends before the mount's last position."""
        writes = self.settings.expected_writes(self.source, None) or 1
        if (needed := tokens_needed(self.settings.positions, writes)) > max_tokens:
            raise InvalidInput(
                f"The mount of {self.source} writes up to position {needed - 1:,}, which a reply "
                f"of {validation.counted(max_tokens, 'token')} never reaches. Set max_tokens and "
                f"min_tokens to at least {needed:,}, or mount fewer rows or earlier positions."
            )

    def _warnings(self) -> Iterator[str]:
        if self.settings.layer + 1 == self.card.blocks:
            yield last_block_warning(self.settings.layer)
        if self.source.uncertainty:
            yield f"The source is uncertain. {uncertainty.MEANINGS[self.source.uncertainty]}"
        if self.defaulted_to_last_row:
            yield (
                f"Only the last of the source's {self.source.rows:,} rows is mounted. Choose the "
                "row, or on the torch engine mount them all, at the positions `prefix`."
            )


def prepare(
    store: RunStore, card: ModelCard, mount: Mount, scope: str | None = None
) -> PreparedMount:
    """Load a mount's source, as a caller of this scope sees it, and resolve its settings.

    Every refusal that needs no engine happens here, before anything is sent.
    """
    source = store.get(mount.source, scope=scope or "")
    if stored_model_name(store, card.model) != source.model:
        raise receipts.wrong_model(source, card.model)
    if card.width not in (None, source.width):
        raise Incompatible(
            f"{source} is {source.width} wide, and the engine's {card.model} is {card.width} "
            "wide. Check `manifold model ls` for a wrong alias."
        )
    settings = mount.resolve(source)
    settings.require_consecutive(source)
    if card.blocks is not None and settings.layer >= card.blocks:
        raise InvalidInput(
            f"{card.model} has {card.blocks} blocks, so it has no layer {settings.layer}. Layers "
            "count from 0."
        )
    rows = source.tensor if settings.rows is None else source.tensor[settings.rows]
    positions = settings.positions
    placed = tuple(positions) if isinstance(positions, list) else positions
    write = Write(rows, settings.layer, settings.mode, placed, settings.alpha)
    defaulted_to_last_row = mount.rows is None and settings.rows is not None
    return PreparedMount(card, source, settings, write, defaulted_to_last_row)


def adapter_write(adapter: AdapterCard, weights: AdapterWeights) -> AdapterWrite:
    """Pair an adapter's place with weights, in the form that an engine takes."""
    return AdapterWrite(adapter.name, adapter.id, weights, adapter.site.layer, adapter.site.module)


def prepare_adapters(
    store: RunStore, card: ModelCard, adapters: Sequence[Adapter]
) -> tuple[ModelCard, list[AdapterWrite]]:
    """Check fitted adapters, and return the card of the model that they make, and their writes."""
    for adapter in adapters:
        require_fitted_for(store, card, adapter)
    writes = [adapter_write(adapter, adapter.weights) for adapter in adapters]
    return replace(card, model=adapted_model_name(card.model, writes)), writes


def adapter_reports(
    card: ModelCard, adapters: Sequence[AdapterWrite], writes: Sequence[Write], done: Completion
) -> list[MountReport]:
    """Build a report on each adapter from the engine's counts."""
    # An engine that knows nothing of adapters gives no count, which verifies nothing.
    counts = done.adapter_counts or [MountCount(None)] * len(adapters)
    return [
        MountReport(
            source=adapter.id,
            adapter=adapter.name,
            model=card.model,
            engine=card.engine,
            request_ids=[done.request_id] if done.request_id else [],
            layer=adapter.layer,
            positions="all",
            alpha=1,
            expected=_expected_tokens(adapter, writes, done),
            counted=count.applied,
            doubt=count.doubt and count.doubt[: limits.LABEL_LENGTH],
        )
        for adapter, count in zip(adapters, counts, strict=True)
    ]


def _expected_tokens(
    adapter: AdapterWrite, writes: Sequence[Write], done: Completion
) -> int | None:
    """Count the tokens that the adapter must have changed, if the engine reported enough."""
    if adapter.module is None or done.sampled is None:
        return done.sampled
    if done.prompt_token_ids is None:
        return None
    placeholders = sum(write.added_tokens for write in writes)
    return placeholders + len(done.prompt_token_ids) - 1 + done.sampled


def require_same_model(store: RunStore, card: ModelCard, parent: State) -> None:
    """Raise Incompatible unless `parent` is a State of the model that the engine runs."""
    if stored_model_name(store, card.model) != parent.model:
        raise Incompatible(
            f"The parent {parent} is from {parent.model}, the engine runs {card.model}, and "
            "lineage stays within a model. Name a State of that model."
        )


def require_fitted_for(store: RunStore, card: ModelCard, adapter: AdapterCard) -> None:
    """Raise Incompatible unless the adapter was fitted for the model that the engine runs."""
    if canonical_model_name(store, adapter.site.model) != canonical_model_name(store, card.model):
        raise Incompatible(
            f"The adapter {adapter} was fitted for {adapter.site.model}, and the engine runs "
            f"{card.model}. Run that model. If the two are one, say so with `manifold model alias`."
        )


def stored_model_name(store: RunStore, model: str) -> str | None:
    """Return the store's name for a model string, or None if it has no States of that model."""
    try:
        return next((state.model for state in store.page(model, limit=1).states), None)
    except NotFound:
        return None


def canonical_model_name(store: RunStore, model: str) -> str:
    """Return the store's name for a model string, even if it has no States of that model."""
    if known := stored_model_name(store, model):
        return known
    short = names.short_model_name(model)
    declared = (m.name for m in store.models() if {model, short} & {m.name, *m.aliases})
    return next(declared, short)
