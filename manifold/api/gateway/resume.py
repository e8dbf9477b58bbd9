"""Decide which earlier messages go before a request's own: a stored history, or the engine's.

These calls block, so the relay runs them in a thread.
"""

from contextlib import suppress

from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.request_context import TEXT_ROUTE, RequestContext
from manifold.errors import InvalidInput, ManifoldError, NoAncestry, NotFound
from manifold.runs import history, history_lookup, resuming
from manifold.schemas.scopes import Viewer
from manifold.schemas.turns import History
from manifold.storage import Storage

_SENT_AS_IT_IS = "This request may continue a resumed chat, but went without the earlier messages."


def resume(storage: Storage, outbox: Outbox, context: RequestContext, ref: str) -> History:
    """Put the history of `X-Manifold-Resume` before the request's messages, and return it."""
    if context.route == TEXT_ROUTE:
        raise InvalidInput("X-Manifold-Resume needs chat messages. Use /v1/chat/completions.")
    viewer = Viewer(context.options.scope)

    def is_readable() -> bool:
        with suppress(NotFound, NoAncestry):
            return bool(history.read(storage, ref, viewer))
        return False

    outbox.wait_for_earlier(is_readable)
    found = history.read(storage, ref, viewer)
    if (previous := context.previous_request()) is None:
        context.resume(found)
    elif not _comes_after(storage, previous, found, viewer):
        raise InvalidInput(
            "The previous response does not come after X-Manifold-Resume. Send only one of them."
        )
    return found


def resume_again(storage: Storage, outbox: Outbox, context: RequestContext) -> None:
    """Go on with a resumed chat whose client has not repeated the header.

    This request asked for nothing, so a failure is only a warning.
    """
    try:
        if not outbox.wait_for_resumed():
            context.warnings.append(f"{_SENT_AS_IT_IS} The store is behind with its recording.")
        elif storage.exchanges.any_resumed() and (found := _resumed(storage, outbox, context)):
            context.resume(found, unless_repeated=True)
    except ManifoldError as error:
        context.warnings.append(f"{_SENT_AS_IT_IS} {error}")


def may_use(
    storage: Storage, outbox: Outbox, reply: str, scope: str | None, *, if_unrecorded: bool
) -> bool:
    """Return whether a caller may have the engine go on from, show or delete an earlier reply.

    `if_unrecorded` is the answer for one that was never recorded, and so is nobody's.
    """
    is_current = outbox.wait_for_scoped()
    with storage.read():
        rows = history_lookup.exchanges_of(storage, reply)
        owners = set(storage.conversations.scopes_of(row.turn for row in rows).values())
        owners = owners or storage.conversations.marks([reply])
    return owners == {scope} or (not owners and if_unrecorded and is_current)


def _resumed(storage: Storage, outbox: Outbox, context: RequestContext) -> History | None:
    try:
        exchange = context.unanswered_exchange()
    except InvalidInput:
        return None  # The engine may take messages that the store cannot.
    if not any(resuming.resumed_turns(storage, exchange)):
        return None
    # A chat that only began in the same way may still be on its way.
    outbox.wait_for_words(context.options.scope)
    with storage.read():
        keys = resuming.resumed_turns(storage, exchange)
        turns = storage.turns.by_keys([key for key in keys if key])
        if len(keys) > 1:
            raise NoAncestry("Several chats have its history. Repeat X-Manifold-Resume.")
        if not turns:
            raise NoAncestry("The conversation that it went on from was forgotten.")
        return history.of_turn(storage, turns[0])


def _comes_after(storage: Storage, previous: str, found: History, viewer: Viewer) -> bool:
    turn = found.turn
    with storage.read():
        rows = history_lookup.exchanges_of(storage, previous, viewer)
        lines = [storage.conversations.line(row.own_turn) for row in rows]
    return any(line.get(turn.conversation, -1) + 1 >= turn.position for line in lines)
