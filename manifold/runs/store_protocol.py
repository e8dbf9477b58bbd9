"""What a run needs of a store. A local one and a remote one both have it."""

from collections.abc import Sequence
from typing import Protocol

from manifold.errors import Conflict, NotFound
from manifold.ingest.sources import SourceFile
from manifold.schemas import names
from manifold.schemas.exchanges import Recorded, Recording
from manifold.schemas.responses import StatePage
from manifold.schemas.states import Model, Ref, State
from manifold.schemas.turns import Turn


class ExchangeSink(Protocol):
    def record_exchanges(self, what: Recording, deposits: Sequence[SourceFile]) -> Recorded: ...


class RunStore(Protocol):
    def get(self, ref: Ref) -> State: ...

    def page(self, model: str | None = None, *, limit: int = ...) -> StatePage: ...

    def turns(self, conversation: str) -> list[Turn]: ...

    def models(self) -> list[Model]: ...

    def declare_model(
        self, name: str, width: int, blocks: int | None = None, architecture: str | None = None
    ) -> Model: ...

    @property
    def backend(self) -> ExchangeSink: ...


def name_of_model(ledger: RunStore, model: str) -> str | None:
    """The store's name for a model string, if it has States of that model."""
    try:
        return next((state.model for state in ledger.page(model, limit=1).states), None)
    except NotFound:
        return None


def free_name(ledger: RunStore, name: str) -> str:
    """The name, if a new State could take it."""
    name = names.valid_name(name)
    try:
        holder = ledger.get(name)
    except NotFound:
        return name
    raise Conflict(
        f"The name {name!r} belongs to {holder}. Choose another, or rename that State first.",
        [holder.id],
    )
