"""Read a stretch of a conversation, with all that is recorded of each turn."""

from collections import defaultdict

from manifold import limits, validation
from manifold.runs import recalling, receipts
from manifold.schemas.responses import ConversationView, TurnView
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import State
from manifold.storage import Storage, browse, checkpoints, conversations
from manifold.storage.catalog.turns import TurnRow


def read(
    storage: Storage, label: str, viewer: Viewer | None, start: int, limit: int
) -> ConversationView:
    """Return up to `limit` turns from the position `start`, which counts from 1."""
    start = validation.whole_number(start, "A turn's position", 1, 2**31)
    limit = validation.whole_number(limit, "The page size", 1, limits.TURNS_SHOWN)
    with storage.read():
        name = conversations.stored_name(storage, label, viewer)
        keys = storage.conversations.turn_keys(name)
        if not (found := storage.conversations.describe(keys[-1:])):
            raise browse.conversation_not_found(label)
        rows = storage.turns.by_keys(keys[start - 1 : start - 1 + limit])
        own = storage.conversations.get(name)
        origin = storage.turns.by_keys([own.origin] if own and own.origin else [])
        views = _views(storage, [*origin, *rows], Viewer(found[0].scope))
    return ConversationView(
        conversation=found[0], origin=views[0] if origin else None, turns=views[len(origin) :]
    )


def _views(storage: Storage, rows: list[TurnRow], owner: Viewer) -> list[TurnView]:
    """Describe turns of one tree. What they recalled is shown only as far as its scope sees."""
    keys = [row.key for row in rows]
    erased = storage.erasures.among(keys)
    captured = storage.turns.captured_on({row.reply for row in rows if row.reply})
    branches = storage.conversations.branches(keys)
    saved, checkpoint_rows = defaultdict(list), storage.checkpoints.of_turns(keys)
    for row, record in zip(
        checkpoint_rows, checkpoints.describe(storage, checkpoint_rows), strict=True
    ):
        saved[row.turn].append(record)

    def view(row: TurnRow) -> TurnView:
        states = storage.states.by_ids(captured[row.key])
        return TurnView(
            turn=row.record(),
            erased=row.key in erased,
            states=sorted(states, key=lambda state: (-state.layer, state.id)),
            branches=storage.conversations.describe(branches[row.key][: limits.BRANCHES_SHOWN]),
            branch_count=len(branches[row.key]),
            checkpoints=saved[row.key],
            recalled=recalling.of_reply(storage, row, owner),
            receipts=receipts.of_requests(storage, _requests(storage, row, states)),
            resumed=storage.checkpoints.receipt(row.key),
        )

    return list(map(view, rows))


def _requests(storage: Storage, turn: TurnRow, states: list[State]) -> list[str]:
    """Return the requests that wrote a turn. A reply's earlier passes are turns of their own."""
    if exchange := storage.exchanges.of_turn(turn.key):
        return [exchange.request]
    return [*storage.turns.requests(turn.key), *(s.request_id for s in states if s.request_id)]
