"""From a mount that names a State to a write that an engine can make, and to its report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from manifold import limits, validation
from manifold.engines.protocol import (
    AdapterWrite,
    Completion,
    ModelCard,
    MountCount,
    Write,
    adapted_model_name,
)
from manifold.errors import Incompatible, InvalidInput
from manifold.runs import receipts
from manifold.runs.store_protocol import RunStore, name_of_model
from manifold.schemas import names
from manifold.schemas.adapters import Adapter, AdapterCard, AdapterWeights
from manifold.schemas.mounts import (
    Mount,
    MountReport,
    MountSettings,
    last_block_warning,
    tokens_needed,
)
from manifold.schemas.states import State


@dataclass(frozen=True, slots=True)
class PreparedMount:
    card: ModelCard
    source: State
    settings: MountSettings
    write: Write
    is_cut_unasked: bool
    """A trace gives only its last row, and the caller chose none."""

    def report(
        self,
        requests: Sequence[str],
        sampled: int | None,
        count: MountCount,
        warnings: Sequence[str],
    ) -> MountReport:
        """`sampled` and `count` are totals over the requests."""
        expected = sampled
        if (each := self.settings.applications(self.source, None)) is not None:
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
        writes = self.settings.applications(self.source, None) or 1
        if (needed := tokens_needed(self.settings.positions, writes)) > max_tokens:
            raise InvalidInput(
                f"The mount of {self.source} writes up to position {needed - 1:,}, which a reply "
                f"of {validation.counted(max_tokens, 'token')} never reaches. Set max_tokens and "
                f"min_tokens to at least {needed:,}, or mount fewer rows or earlier positions."
            )

    def _warnings(self) -> Iterator[str]:
        if self.settings.layer + 1 == self.card.blocks:
            yield last_block_warning(self.settings.layer)
        if self.is_cut_unasked:
            yield (
                f"Only the last of the source's {self.source.rows:,} rows is mounted. Choose the "
                "row, or on the torch engine mount them all, at the positions `prefix`."
            )


def require_same_model(ledger: RunStore, card: ModelCard, parent: State) -> None:
    if name_of_model(ledger, card.model) != parent.model:
        raise Incompatible(
            f"The parent {parent} is from {parent.model}, the engine runs {card.model}, and "
            "lineage stays within a model. Name a State of that model."
        )


def prepare(ledger: RunStore, card: ModelCard, mount: Mount) -> PreparedMount:
    """Every refusal that needs no engine happens here, before anything is sent."""
    source = ledger.get(mount.source)
    if name_of_model(ledger, card.model) != source.model:
        raise receipts.wrong_model(source, card.model)
    if card.width not in (None, source.width):
        raise Incompatible(
            f"{source} is {source.width} wide, and the engine's {card.model} is {card.width} "
            "wide. Check `manifold model ls` for a wrong alias."
        )
    settings = mount.resolve(source)
    if card.blocks is not None and settings.layer >= card.blocks:
        raise InvalidInput(
            f"{card.model} has {card.blocks} blocks, so it has no layer {settings.layer}. Layers "
            "count from 0."
        )
    rows = source.tensor if settings.rows is None else source.tensor[settings.rows]
    positions = settings.positions
    placed = tuple(positions) if isinstance(positions, list) else positions
    write = Write(rows, settings.layer, settings.mode, placed, settings.alpha)
    is_cut_unasked = mount.rows is None and settings.rows is not None
    return PreparedMount(card, source, settings, write, is_cut_unasked)


# MERGED: From fitted adapters to the model that they make, and to the engine's report on each.


def require_fitted_for(ledger: RunStore, card: ModelCard, adapter: AdapterCard) -> None:
    if canonical_model_name(ledger, adapter.site.model) != canonical_model_name(ledger, card.model):
        raise Incompatible(
            f"The adapter {adapter} was fitted for {adapter.site.model}, and the engine runs "
            f"{card.model}. Run that model. If the two are one, say so with `manifold model alias`."
        )


def canonical_model_name(ledger: RunStore, model: str) -> str:
    """An adapter can be for a model of which the store has no State."""
    if known := name_of_model(ledger, model):
        return known
    short = names.short_model_name(model)
    declared = (m.name for m in ledger.models() if {model, short} & {m.name, *m.aliases})
    return next(declared, short)


def adapter_write(adapter: AdapterCard, weights: AdapterWeights) -> AdapterWrite:
    return AdapterWrite(adapter.name, adapter.id, weights, adapter.site.layer, adapter.site.module)


def prepare_adapters(
    ledger: RunStore, card: ModelCard, adapters: Sequence[Adapter]
) -> tuple[ModelCard, list[AdapterWrite]]:
    """Under an adapter the engine runs another model, whose card this is."""
    for adapter in adapters:
        require_fitted_for(ledger, card, adapter)
    shifts = [adapter_write(adapter, adapter.weights) for adapter in adapters]
    return replace(card, model=adapted_model_name(card.model, shifts)), shifts


def adapter_reports(
    card: ModelCard, shifts: Sequence[AdapterWrite], writes: Sequence[Write], done: Completion
) -> list[MountReport]:
    # An engine that knows nothing of adapters gives no count, which verifies nothing.
    counts = done.adapter_counts or [MountCount(None)] * len(shifts)
    return [
        MountReport(
            source=shift.id,
            adapter=shift.name,
            model=card.model,
            engine=card.engine,
            request_ids=[done.request_id] if done.request_id else [],
            layer=shift.layer,
            positions="all",
            alpha=1,
            expected=_expected(shift, writes, done),
            counted=count.applied,
            doubt=count.doubt and count.doubt[: limits.LABEL_LENGTH],
        )
        for shift, count in zip(shifts, counts, strict=True)
    ]


def _expected(shift: AdapterWrite, writes: Sequence[Write], done: Completion) -> int | None:
    if shift.module is None or done.sampled is None:
        return done.sampled
    if done.prompt_token_ids is None:
        return None
    placeholders = sum(len(write.rows) for write in writes if write.positions == "prefix")
    return placeholders + len(done.prompt_token_ids) - 1 + done.sampled
