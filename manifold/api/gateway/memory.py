"""Recall for a request, and put what is found before its message. This blocks."""

from datetime import datetime

from manifold import operations
from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.request_context import (
    CHAT_ROUTE,
    RESPONSES_ROUTE,
    TEXT_ROUTE,
    RequestContext,
)
from manifold.codecs import chat, memory_frame
from manifold.errors import InvalidInput
from manifold.runs import delivery
from manifold.schemas.base import validated
from manifold.schemas.exchanges import MemoryQuery
from manifold.schemas.literals import DeliveryMode
from manifold.schemas.memories import FoundPassage
from manifold.store import Store

_TIME_STEP = 0.002
"""More than what a turn's time is rounded down by."""
_PROMPT_FIELDS = {"prompt_token_ids", "prompt_text", "input_messages"}
"""The fields of vLLM's replies that spell out the prompt."""


def recall(store: Store, outbox: Outbox, context: RequestContext) -> None:
    """Set the context's `delivery`, with its mounts and the changes to the request's body."""
    _require_recallable(context)
    scope, messages = context.options.scope, context.messages()
    if delivery.question(messages) is None:
        context.warnings.append("Nothing is recalled, as there is no user's message to put it in.")
        return
    if not outbox.wait_for_words(scope):
        context.warnings.append("The latest exchanges are not stored yet, so recall lacks them.")
    asked, query = _choose_mode(context), _query(context)
    passages = store.backend.call(operations.find_passages, query).passages
    lacking = [_said_by(each) for each in passages if each.trace is None]
    # Rows take the recorder longer than words, so they are waited for only if they will be used.
    needs_rows = lacking and delivery.would_mount(context.card, context.capabilities, asked)
    if needs_rows and outbox.wait_for_rows(scope, max(lacking)):
        spans = [(each.key, each.start, each.end) for each in passages]
        again = query.model_copy(update={"messages": query.messages[-1:], "spans": spans})
        passages = store.backend.call(operations.find_passages, again).passages
    planned = delivery.plan(
        store, context.card, context.capabilities, messages, passages, asked, scope
    )
    context.delivery = planned
    context.mounts = dict(zip(planned.receipts, planned.mounts, strict=True))
    context.warnings += planned.warnings
    if planned.frame:
        _put_in(context, planned.frame)


def _query(context: RequestContext) -> MemoryQuery:
    text = context.options.query or context.text_prompt()
    return validated(MemoryQuery, **context.given(0), text=text and chat.escape_surrogates(text))


def _said_by(passage: FoundPassage) -> float:
    """Return the latest time at which a passage's request can have begun, or 0 if it has none."""
    try:
        return datetime.fromisoformat(passage.turn.time or "").timestamp() + _TIME_STEP
    except (ValueError, OverflowError):
        return 0


def _require_recallable(context: RequestContext) -> None:
    """Refuse a request that has no one place for a memory, or whose reply would show it."""
    request = context.request
    if context.route == TEXT_ROUTE and context.text_prompt() is None:
        raise InvalidInput("X-Manifold-Recall needs one prompt, given as text. Send each alone.")
    scores_echo = context.route == TEXT_ROUTE and request.get("logprobs") is not None
    echoes_message = context.route == CHAT_ROUTE and request.get("add_generation_prompt") is False
    shows_prompt = request.get("echo") and (scores_echo or echoes_message)
    if shows_prompt or request.get("prompt_logprobs") is not None:
        raise InvalidInput(
            "The reply would show recalled text as part of the prompt. Leave out `echo` and "
            "`prompt_logprobs`, or X-Manifold-Recall."
        )


def _choose_mode(context: RequestContext) -> DeliveryMode | None:
    """Return the client's choice, unless the route allows only text."""
    if context.route == TEXT_ROUTE:
        cure = "Use /v1/chat/completions."
    elif context.route == RESPONSES_ROUTE and context.request.get("store") is not False:
        cure = "The engine would keep the placeholders without their rows, so set `store` to false."
    else:
        return context.options.deliver
    if context.options.deliver == "state":
        context.warnings.append(f"This request can take a memory only as text. {cure}")
    return "text"


def _put_in(context: RequestContext, frame: str) -> None:
    request = context.request | context.changes
    if (prompt := context.text_prompt()) is not None:
        context.changes["prompt"] = frame + prompt
        if request.get("echo"):
            context.changes["echo"], context.own_echo = False, prompt
    elif isinstance(given := request[context.messages_field()], str):
        context.changes[context.messages_field()] = frame + given
    else:
        context.changes[context.messages_field()] = memory_frame.put_in(given, frame)
    context.hidden_fields |= _PROMPT_FIELDS
    if context.request.get("return_token_ids"):
        context.warnings.append("prompt_token_ids is null, since the prompt holds recalled text.")
