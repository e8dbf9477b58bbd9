"""Build the spool entry of a finished request: its exchanges, reports on mounts, and rows."""

from typing import Any

from pydantic import ValidationError

from manifold import limits
from manifold.api.gateway.request_context import CHAT_ROUTE, RESPONSES_ROUTE, RequestContext
from manifold.codecs import chat
from manifold.errors import ManifoldError
from manifold.schemas.exchanges import ASSISTANT, AWAITED, Exchange, SpoolEntry

_BOS_CHARACTERS = 32
_UNTOLD_ECHO = (
    "The recorded reply begins with the echoed prompt, whose end cannot be told from token ids. "
    "Send the prompt as text, or ask for logprobs."
)


def build(context: RequestContext) -> SpoolEntry:
    """Return the entry. It keeps the reports even if it can have no exchanges."""
    entry = SpoolEntry(
        mounts=context.reports,
        earlier_deposits=context.earlier_deposits,
        sent_ids=context.sent_ids,
        awaited=None if context.awaits_deposits else [],
    )
    try:
        stored = {
            "exchanges": _exchanges(context),
            "deposits": context.deposits,
            "as_model": context.card.model if context.card.is_unnamed_adapter else None,
        }
        entry = SpoolEntry.model_validate(dict(entry) | stored)
    except (ManifoldError, ValidationError) as error:
        context.give_up(error)
    if not context.repeats_id:
        return entry
    # No State has these ids, so the entry cannot be bound to the States of an earlier use.
    return entry.with_request_ids({each: each + AWAITED for each in entry.all_request_ids()})


def _exchanges(context: RequestContext) -> list[Exchange]:
    exchanges: list[Exchange] = []
    sampling, n = context.sampling(), context.shape()["n"]
    for index, request_id in context.request_ids().items():
        choice, number = context.reply.choices[index], index // n
        content = choice.content()
        context.warn_of(content.omitted)
        said = chat.escape_surrogates(content.text())
        said = _without_echo(context, said, number, choice.text_offsets)
        prefilled = context.is_prefilled(said)
        prefill = context.prompts[number][-1] if prefilled else None
        reply, reasoning = chat.split_reply(said, chat.reasoning_text(content), prefill)
        given: dict[str, Any] = context.given(number) | {"prefilled": prefilled}
        exchange = Exchange(
            **given,
            time=context.started,
            request_id=request_id,
            tainted=context.tainted,
            reply=reply,
            reasoning=reasoning,
            recalled=context.delivery.spans(),
            resumed=context.resume_receipt(),
            tokenizer=context.card.tokenizer,
            prompt_token_ids=context.reply.prompt_token_ids or choice.prompt_token_ids,
            token_ids=choice.token_ids,
            sampling=sampling,
            finish_reason=choice.finish_reason and choice.finish_reason[: limits.LABEL_LENGTH],
            name=None if exchanges else context.name,
        )
        exchanges.append(exchange)
    return exchanges


def _without_echo(context: RequestContext, text: str, number: int, offsets: list[int]) -> str:
    """Take an echo of the prompt with this number from the start of a reply."""
    request = context.request
    if not request.get("echo") or context.route == RESPONSES_ROUTE:
        return text
    prompt = context.raw_prompts()[number]
    if context.route == CHAT_ROUTE:
        # vLLM echoes the last message only if the reply is in the same role.
        last = prompt[-1]
        if last.get("role") == ASSISTANT or request.get("add_generation_prompt") is False:
            return text.removeprefix(chat.gather({"content": last.get("content")}).text())
        return text
    if isinstance(prompt, str):
        before, found, after = text.partition(prompt) if prompt else ("", "", text)
        opening = before.strip()  # Some engines echo their own first token too, such as <s>.
        is_token = opening[:1] + opening[-1:] in ("", "<>", "[]") and len(before) < _BOS_CHARACTERS
        return after if found and is_token else text
    if offsets:
        starts = offsets[len(prompt) :]
        return text[starts[0] :] if starts else ""
    if not request.get("return_token_ids"):
        context.warnings.append(_UNTOLD_ECHO)
    return text
