"""From a mount that names a State to a write that an engine can make, and to its report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from manifold.engines.protocol import Count, ModelCard, Write
from manifold.runs import receipts
from manifold.runs.ledger import Ledger, name_of_model
from manifold.schemas import checks, limits
from manifold.schemas.errors import Incompatible, InvalidInput
from manifold.schemas.mounts import Mount, MountReport, Settings, last_block_warning, tokens_needed
from manifold.schemas.states import State


@dataclass(frozen=True, slots=True)
class Prepared:
    card: ModelCard
    source: State
    settings: Settings
    write: Write
    is_cut_unasked: bool
    """A trace gives only its last row, and the caller chose none."""

    def report(
        self, requests: Sequence[str], sampled: int | None, count: Count, warnings: Sequence[str]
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
                f"of {checks.counted(max_tokens, 'token')} never reaches. Set max_tokens and "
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


def require_same_model(ledger: Ledger, card: ModelCard, parent: State) -> None:
    if name_of_model(ledger, card.model) != parent.model:
        raise Incompatible(
            f"The parent {parent} is from {parent.model}, the engine runs {card.model}, and "
            "lineage stays within a model. Name a State of that model."
        )


def prepare(ledger: Ledger, card: ModelCard, mount: Mount) -> Prepared:
    """Every refusal that needs no engine happens here, before anything is sent."""
    source = ledger.get(mount.source)
    if name_of_model(ledger, card.model) != source.model:
        raise receipts.wrong_model(source, card.model)
    if card.width not in (None, source.width):
        raise Incompatible(
            f"{source} is {source.width} wide, and the engine's {card.model} is {card.width} "
            "wide. Check `manifold model ls` for a wrong alias."
        )
    settings = mount.settle(source)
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
    return Prepared(card, source, settings, write, is_cut_unasked)
