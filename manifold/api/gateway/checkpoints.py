"""Load the checkpoint that a request starts from, and save its reply's. These calls block."""

from contextlib import suppress

from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.request_context import TEXT_ROUTE, RequestContext
from manifold.errors import InvalidInput
from manifold.runs.checkpointing import Start
from manifold.schemas.base import validated
from manifold.schemas.exchanges import ChatRequest
from manifold.store import Store, checkpoint_calls


def load(store: Store, outbox: Outbox, context: RequestContext, compact: str | None) -> None:
    """Set the context's `start`. `compact` is the id of the checkpoint that the client named."""
    own_mounts = [] if context.options.wants_memory else list(context.mounts.values())
    calls = checkpoint_calls(store.backend)
    start = Start(calls, context.capabilities, context.card.model, own_mounts)
    if context.options.checkpoint:
        start.require_engine()
        if context.route == TEXT_ROUTE:
            raise InvalidInput("X-Manifold-Checkpoint needs a chat. Use /v1/chat/completions.")
    may_go_on = context.resumed or context.has_history()
    request = None
    if may_go_on and context.capabilities.checkpoints and store.storage.checkpoints.exist():
        outbox.wait_for_words(context.options.scope)  # Its history is found by the last reply.
        with suppress(InvalidInput):  # The engine may take messages that the store cannot.
            request = validated(ChatRequest, **context.given(0))
    if compact:
        start.load_compact(compact, request)
    elif request:
        with suppress(InvalidInput):
            start.load_exact(request=request)
    context.start = start


def save(store: Store, outbox: Outbox, context: RequestContext) -> None:
    """Save the checkpoint of a reply's first choice, once the store has that reply."""
    start, handoff = context.start, context.handoff
    if not (start and handoff and handoff.first and context.is_complete()):
        return
    is_stored = outbox.wait_for_words(context.options.scope)
    request = next(iter(context.request_ids().values()))
    if is_stored and (rows := store.storage.exchanges.of_requests([request])):
        context.saved = start.save_after(rows[0].own_turn, *handoff.first)
    else:
        context.warnings.append("No checkpoint is saved, as the reply is not in the store yet.")
