"""The state of one completion request, and the recording that is built from it."""

import json
import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from manifold import limits
from manifold.api.gateway.headers import GatewayOptions
from manifold.api.gateway.upstream import foreign_mount_warning
from manifold.codecs import chat, responses_api
from manifold.codecs.replies import ReplyAccumulator
from manifold.engines.protocol import ModelCard
from manifold.errors import ManifoldError
from manifold.runs import resuming
from manifold.schemas.base import validated
from manifold.schemas.exchanges import ASSISTANT, AWAITED, Exchange, Message, Recording, SpoolEntry
from manifold.schemas.mounts import MountReport
from manifold.schemas.turns import History, SamplingSettings
from manifold.storage.history_digests import is_instruction

CHAT_ROUTE = "/v1/chat/completions"
TEXT_ROUTE = "/v1/completions"
RESPONSES_ROUTE = "/v1/responses"
RECORDED_ROUTES = (CHAT_ROUTE, TEXT_ROUTE, RESPONSES_ROUTE)

_log = logging.getLogger("manifold")
_TOKEN_FIELDS = ("token_ids", "prompt_token_ids")
_UNTOLD_MOUNT = (
    "The engine did not say whether it has a mount, so this reply does not count as a root. If it "
    "had none, declare that with `manifold root`."
)
_UNTOLD_ECHO = (
    "The recorded reply begins with the echoed prompt, whose end cannot be told from token ids. "
    "Send the prompt as text, or ask for logprobs."
)


@dataclass
class RequestContext:
    """What the gateway knows of one request, filled in as it is relayed."""

    request: dict[str, Any]
    """The JSON body."""
    route: str
    options: GatewayOptions
    card: ModelCard
    changes: dict[str, Any] = field(default_factory=dict)
    """The fields that the engine gets in place of the request's own."""
    resumes: int | None = None
    """The key of the turn whose history goes before the request's messages."""
    name: str | None = None
    """The name for the new State, once it is known to be free."""
    tainted: bool = False
    """The engine holds a mount that Manifold did not make."""
    hides_token_ids: bool = False
    """The gateway asked for token ids, and the client did not."""
    client_id: str | None = None
    """The reply's id, if the client chose it."""
    earlier_deposits: list[str] | None = None
    """The capture files that had that id before the request was sent."""
    repeats_id: bool = False
    awaits_reply: bool = False
    """The request went to the engine, and no reply has begun."""
    is_held: bool = False
    """The exchange could not be spooled, and is only in memory."""
    is_unrecorded: bool = False
    """The reply is such that the store cannot take it."""
    reply: ReplyAccumulator = field(init=False)
    report: MountReport | None = None
    warnings: list[str] = field(default_factory=list)
    started: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        is_response = self.route == RESPONSES_ROUTE
        self.reply = responses_api.ResponseAccumulator() if is_response else ReplyAccumulator()
        with suppress(ManifoldError):  # The engine may take messages that the store cannot.
            self._warn_of(kind for prompt in self._prompts for m in prompt for kind in m.omitted)

    def can_ask_for_token_ids(self) -> bool:
        """Return whether the client's reply would stay as it is. vLLM gives ids or an echo."""
        drops_echo = self.route == TEXT_ROUTE and self.request.get("echo")
        is_free = "return_token_ids" not in self.request and not drops_echo
        return is_free and self.route != RESPONSES_ROUTE

    def chosen_id(self, header: str | None) -> tuple[str, object]:
        """Return what vLLM puts before an id that the client chose, and that id, if any."""
        if self.route == RESPONSES_ROUTE:
            return "", self.request.get("request_id")
        prefix = "chatcmpl-" if self.route == CHAT_ROUTE else "cmpl-"
        return prefix, header or self.request.get("request_id")

    def on_chunk(self, content: bytes) -> bytes:
        """Accumulate a whole reply or one chunk, and return what the client should get."""
        try:
            document = json.loads(content)
            self.reply.feed(document)
            self.awaits_reply = False
        except (ValueError, RecursionError) as error:
            _log.warning("Part of a reply is passed on unrecorded: %s", error)
            return content
        if not self.hides_token_ids:
            return content
        for part in (document, *(document.get("choices") or ())):
            # Null is what the engine sends in these fields when nobody asks for them.
            part.update(dict.fromkeys(part.keys() & _TOKEN_FIELDS))
        return json.dumps(document, separators=(",", ":")).encode()

    def may_be_root(self) -> bool:
        """Return false only if the request surely has a history. It parses no text."""
        if self.options.reply or self.route == TEXT_ROUTE:
            return True
        if self.resumes or self.previous_request():
            return False
        return ASSISTANT not in map(resuming.role_of, self._items()[:-1])  # Or it is a prefill.

    def has_history(self) -> bool:
        """Return whether the request's own messages hold a reply. It parses no text."""
        return self.previous_request() is None and any(
            resuming.role_of(item) == ASSISTANT or (isinstance(item, dict) and "call_id" in item)
            for item in self._items()
        )

    def previous_request(self) -> str | None:
        """Return the id under which the engine holds the request's history, if it does."""
        return responses_api.previous_id(self.request) if self.route == RESPONSES_ROUTE else None

    def resume(self, history: History, *, unless_repeated: bool = False) -> None:
        """Have the engine get a stored history before the request's own messages.

        With `unless_repeated`, a request that already has that history is left as it is.
        """
        earlier, own = resuming.without_repeat(history.messages, self._prompts[0])
        if unless_repeated and own != self._prompts[0]:
            return
        self.resumes, self._prompts[0] = history.key, own
        if self.route == CHAT_ROUTE:
            self.changes["messages"] = resuming.splice(earlier, self._items(), resuming.role_of)
            return
        if self.request.get("instructions"):
            earlier = [each for each in earlier if not is_instruction(each["role"])]
        items = list(responses_api.to_items(earlier))
        self.changes["input"] = resuming.splice(items, self._items(), resuming.role_of)

    def unanswered_exchange(self) -> Exchange:
        """Return the request as an exchange with an empty reply, to look up where it would go."""
        return validated(Exchange, **self._given(0), request_id="unanswered", reply="")

    def taint(self, foreign_mount: str | None) -> None:
        """Note that the request runs under someone else's mount, if there is one."""
        if foreign_mount and not self.tainted:
            self.tainted = True
            self.warnings.append(foreign_mount_warning(foreign_mount))

    def doubt_mount(self) -> None:
        """Note that the engine did not say whether it holds someone else's mount."""
        if not self.tainted:
            self.tainted = True
            self.warnings.append(_UNTOLD_MOUNT)

    def give_up(self, error: Exception) -> None:
        """Tell the client and the log that the exchange cannot be recorded."""
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        self.is_unrecorded = True
        self.warnings.append(f"This exchange is not recorded. {cause}")
        _log.error("%s is not recorded. Its deposit can be ingested. %s", self.reply.id, cause)

    def last_user_message(self) -> str:
        messages = self._prompts[0]
        return next((m.text for m in reversed(messages) if m.speaker == "user"), "")

    def request_ids(self) -> dict[int, str]:
        """Return the request id of each choice so far, by the choice's index."""
        if not isinstance(self.reply.id, str):
            return {}
        shape = {"prompts": len(self._raw_prompts()), "n": self._choices_per_prompt()}
        return {i: self.reply.request_id(i, **shape) for i in sorted(self.reply.choices)}

    def is_complete(self) -> bool:
        """Return whether every choice that was asked for came to its end."""
        ended = sum(bool(choice.finish_reason) for choice in self.reply.choices.values())
        return ended >= len(self._raw_prompts()) * self._choices_per_prompt()

    def recording(self) -> Recording:
        """Build the spool entry: an exchange for each choice, and the report on any mount."""
        entry = self._spool_entry()
        if not self.repeats_id:
            return entry
        # No State has these ids, so the entry cannot be bound to the States of an earlier use.
        return entry.with_request_ids({each: each + AWAITED for each in entry.all_request_ids()})

    def _spool_entry(self) -> SpoolEntry:
        """Keep the report even without exchanges, or its deposit would pass for unmounted."""
        mounts = [self.report] if self.report else []
        as_model = self.card.model if self.card.is_unnamed_adapter else None
        try:
            return SpoolEntry(
                exchanges=self._exchanges(),
                mounts=mounts,
                as_model=as_model,
                earlier_deposits=self.earlier_deposits,
            )
        except (ManifoldError, ValidationError) as error:
            self.give_up(error)
            return SpoolEntry(mounts=mounts, earlier_deposits=self.earlier_deposits)

    def _exchanges(self) -> list[Exchange]:
        exchanges: list[Exchange] = []
        requests = self.request_ids()
        sampling = self._sampling()
        for index, request_id in requests.items():
            choice = self.reply.choices[index]
            number = index // self._choices_per_prompt()
            content = choice.content()
            self._warn_of(content.omitted)
            said = self._without_echo(
                chat.escape_surrogates(content.text()), number, choice.text_offsets
            )
            reply, reasoning = chat.split_thinking(said, chat.reasoning_text(content))
            exchange = Exchange(
                **self._given(number),
                request_id=request_id,
                reply=reply,
                reasoning=reasoning,
                tokenizer=self.card.tokenizer,
                prompt_token_ids=self.reply.prompt_token_ids or choice.prompt_token_ids,
                token_ids=choice.token_ids,
                sampling=sampling,
                finish_reason=choice.finish_reason
                and str(choice.finish_reason)[: limits.LABEL_LENGTH],
                name=None if exchanges else self.name,
            )
            exchanges.append(exchange)
        return exchanges

    def _given(self, number: int) -> dict[str, Any]:
        """Return the fields of an exchange that are known before its reply, for one prompt."""
        return {
            "time": self.started,
            "model": self.card.model,
            "messages": self._prompts[number],
            "prefilled": self._is_prefilled(),
            "scope": self.options.scope,
            "conversation": self.options.conversation,
            "previous_request": self.previous_request(),
            "resumes": self.resumes,
            "parent": self.options.parent,
            "reply_key": self.options.reply,
            "tainted": self.tainted,
        }

    def _items(self) -> list[Any]:
        """Return the request's chat messages or input items, as the client sent them."""
        if self.route == RESPONSES_ROUTE:
            return responses_api.input_items(self.request)
        messages = self.request.get("messages") if self.route == CHAT_ROUTE else None
        return messages if isinstance(messages, list) else []

    def _warn_of(self, omitted: Iterable[str]) -> None:
        if warning := chat.omitted_warning(omitted):
            self.warnings.append(warning)

    def _is_prefilled(self) -> bool:
        """Return whether the reply goes on with the last message, by vLLM's or Mistral's option."""
        if self.route != CHAT_ROUTE or self._prompts[0][-1].speaker != ASSISTANT:
            return False
        request = self.request
        is_asked = request.get("continue_final_message") or request["messages"][-1].get("prefix")
        return bool(is_asked) or request.get("add_generation_prompt") is False

    def _without_echo(self, text: str, number: int, text_offsets: list[int]) -> str:
        """Take an echo of the prompt with this number from the start of a reply."""
        if not self.request.get("echo") or self.route == RESPONSES_ROUTE:
            return text
        prompt = self._raw_prompts()[number]
        if self.route == CHAT_ROUTE:
            # vLLM echoes the last message only if the reply is in the same role.
            last = prompt[-1]
            is_echoed = (
                last.get("role") == ASSISTANT or self.request.get("add_generation_prompt") is False
            )
            return text.removeprefix(
                chat.gather({"content": last.get("content")}).text() if is_echoed else ""
            )
        if isinstance(prompt, str):
            return text.removeprefix(prompt)
        if text_offsets:
            starts = text_offsets[len(prompt) :]
            return text[starts[0] :] if starts else ""
        if not self.request.get("return_token_ids") and _UNTOLD_ECHO not in self.warnings:
            self.warnings.append(_UNTOLD_ECHO)
        return text

    def _sampling(self) -> SamplingSettings:
        """Collect the request's sampling settings, leaving out only those that are invalid."""
        given = {name: self.request.get(name) for name in SamplingSettings.model_fields}
        for synonym in ("max_completion_tokens", "max_output_tokens"):
            given["max_tokens"] = self.request.get(synonym) or given["max_tokens"]
        if isinstance(given["stop"], str):
            given["stop"] = [given["stop"]]
        kept = {}
        for name, value in given.items():
            with suppress(ValidationError):
                if value is not None:
                    SamplingSettings.model_validate({name: value})
                    kept[name] = value
        return SamplingSettings.model_validate(kept)

    def _choices_per_prompt(self) -> int:
        n = self.request.get("n")
        return n if isinstance(n, int) and n > 0 and self.route != RESPONSES_ROUTE else 1

    def _raw_prompts(self) -> list[Any]:
        if self.route == CHAT_ROUTE:
            return [self.request.get("messages")]
        if self.route == RESPONSES_ROUTE:
            return [responses_api.request_messages(self.request)]
        prompt = self.request.get("prompt")
        is_many = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt or ()) if is_many else [prompt]

    @cached_property
    def _prompts(self) -> list[list[Message]]:
        chats = self._raw_prompts()
        if self.route == TEXT_ROUTE:
            # A prompt of token ids has no text; its tokens are recorded all the same.
            chats = [[{"role": "user", "content": p if isinstance(p, str) else ""}] for p in chats]
        return [chat.parse_messages(messages, split_long=True) for messages in chats]
