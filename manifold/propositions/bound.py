"""What was said when a State was captured."""

from manifold.propositions import indexing
from manifold.schemas import limits
from manifold.schemas.states import Ref
from manifold.schemas.views import BoundTurn, BoundTurns
from manifold.storage import Storage, refs


def turns(storage: Storage, ref: Ref) -> BoundTurns:
    indexing.catch_up(storage)
    with storage.read():
        keys = sorted(storage.turns.bound_to([refs.resolve(storage, ref).id]))
        rows = storage.turns.by_keys(keys[-limits.TURNS_SHOWN :])
        found = storage.texts.propositions({row.key: row.text for row in rows})
    return BoundTurns(
        turns=[BoundTurn(turn=row.record(), propositions=found[row.key]) for row in rows],
        omitted=len(keys) - len(rows),
    )
