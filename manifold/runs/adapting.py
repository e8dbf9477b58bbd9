"""From fitted adapters to the model that they make, and to the engine's report on each."""

from collections.abc import Sequence
from dataclasses import replace

from manifold.engines.protocol import Completion, Count, ModelCard, Shift, Write, model_under
from manifold.runs.ledger import Ledger, name_of_model
from manifold.schemas import limits, names
from manifold.schemas.adapters import Adapter, AdapterCard, Weights
from manifold.schemas.errors import Incompatible
from manifold.schemas.mounts import MountReport


def require_fitted_for(ledger: Ledger, card: ModelCard, adapter: AdapterCard) -> None:
    if known_as(ledger, adapter.site.model) != known_as(ledger, card.model):
        raise Incompatible(
            f"The adapter {adapter} was fitted for {adapter.site.model}, and the engine runs "
            f"{card.model}. Run that model. If the two are one, say so with `manifold model alias`."
        )


def known_as(ledger: Ledger, model: str) -> str:
    """An adapter can be for a model of which the store has no State."""
    if known := name_of_model(ledger, model):
        return known
    short = names.short_model_name(model)
    declared = (m.name for m in ledger.models() if {model, short} & {m.name, *m.aliases})
    return next(declared, short)


def shift_of(adapter: AdapterCard, weights: Weights) -> Shift:
    return Shift(adapter.name, adapter.id, weights, adapter.site.layer, adapter.site.module)


def prepare(
    ledger: Ledger, card: ModelCard, adapters: Sequence[Adapter]
) -> tuple[ModelCard, list[Shift]]:
    """Under an adapter the engine runs another model, whose card this is."""
    for adapter in adapters:
        require_fitted_for(ledger, card, adapter)
    shifts = [shift_of(adapter, adapter.weights) for adapter in adapters]
    return replace(card, model=model_under(card.model, shifts)), shifts


def reports(
    card: ModelCard, shifts: Sequence[Shift], writes: Sequence[Write], done: Completion
) -> list[MountReport]:
    # An engine that knows nothing of adapters gives no count, which verifies nothing.
    counts = done.adapter_counts or [Count(None)] * len(shifts)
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


def _expected(shift: Shift, writes: Sequence[Write], done: Completion) -> int | None:
    if shift.module is None or done.sampled is None:
        return done.sampled
    if done.prompt_token_ids is None:
        return None
    placeholders = sum(len(write.rows) for write in writes if write.positions == "prefix")
    return placeholders + len(done.prompt_token_ids) - 1 + done.sampled
