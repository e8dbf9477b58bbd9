"""The state of one completion request: what it asks for, and what has come of it so far."""

import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from manifold import validation
from manifold.api.gateway.headers import GatewayOptions
from manifold.api.gateway.upstream import foreign_mount_warning
from manifold.codecs import chat, responses_api
from manifold.codecs.replies import ReplyAccumulator
from manifold.engines.handoff import Handoff
from manifold.engines.protocol import Capabilities, CaptureParams, Job, ModelCard, MountCount
from manifold.errors import ManifoldError
from manifold.runs import resuming
from manifold.runs.checkpointing import Start
from manifold.runs.delivery import Delivery
from manifold.runs.mounting import PreparedMount
from manifold.schemas.base import validated
from manifold.schemas.checkpoints import Checkpoint, ResumeReceipt
from manifold.schemas.exchanges import ASSISTANT, Exchange, Message
from manifold.schemas.mounts import MountReport, unverified
from manifold.schemas.turns import History, SamplingSettings
from manifold.storage.history_digests import is_instruction

CHAT_ROUTE = "/v1/chat/completions"
TEXT_ROUTE = "/v1/completions"
RESPONSES_ROUTE = "/v1/responses"
RECORDED_ROUTES = (CHAT_ROUTE, TEXT_ROUTE, RESPONSES_ROUTE)

_log = logging.getLogger("manifold")
_ID_PREFIXES = {CHAT_ROUTE: "chatcmpl-", TEXT_ROUTE: "cmpl-", RESPONSES_ROUTE: "resp_"}
_UNTOLD_MOUNT = (
    "The engine did not say whether it has a mount, so this reply does not count as a root. If it "
    "had none, declare that with `manifold root`."
)


@dataclass
class RequestContext:
    """What the gateway knows of one request, filled in as it is relayed."""

    request: dict[str, Any]
    """The JSON body, as the client sent it."""
    route: str
    options: GatewayOptions
    card: ModelCard
    capabilities: Capabilities
    warnings: list[str] = field(default_factory=list)
    started: float = field(default_factory=time.time)

    # What the engine gets, and what the client does not see of that.
    changes: dict[str, Any] = field(default_factory=dict)
    """The fields that the engine gets in place of the request's own."""
    resumed: History | None = None
    """The history that goes before the request's messages."""
    start: Start | None = None
    """Any checkpoint that holds a part of the history."""
    handoff: Handoff | None = None
    delivery: Delivery = field(default_factory=Delivery)
    mounts: dict[str, PreparedMount] = field(default_factory=dict)
    """By the id of each one's receipt."""
    hidden_fields: set[str] = field(default_factory=set)
    own_echo: str | None = None
    """The prompt, if the gateway echoes it in the engine's place."""

    # How the reply is tied to its States.
    name: str | None = None
    """The name for the new State, once it is known to be free."""
    own_id: str | None = None
    """The id by which the store knows the reply, if the reply does not show it."""
    full_ids: dict[int, str] = field(default_factory=dict)
    """The id in each choice's deposits, where those came with the reply."""
    deposits: dict[str, list[bytes]] = field(default_factory=dict)
    awaits_deposits: bool = False
    """They come to the capture folder."""
    sent_ids: dict[str, str] = field(default_factory=dict)
    """For each choice's id, the one that the engine was sent, if that is another."""
    client_id: str | None = None
    """The reply's id, if the client chose it."""
    earlier_deposits: list[str] | None = None
    """The capture files that had that id before the request was sent."""
    repeats_id: bool = False

    # What has come of it.
    was_sent: bool = False
    """A request that is refused before this leaves no receipt."""
    awaits_reply: bool = False
    """The request went to the engine, and no reply has begun."""
    reply: ReplyAccumulator = field(init=False)
    reports: list[MountReport] = field(default_factory=list)
    saved: Checkpoint | None = None
    tainted: bool = False
    """The engine holds a mount that Manifold did not make."""
    is_held: bool = False
    """The exchange could not be spooled, and is only in memory."""
    is_unrecorded: bool = False
    """The reply is such that the store cannot take it."""

    def __post_init__(self) -> None:
        is_response = self.route == RESPONSES_ROUTE
        self.reply = responses_api.ResponseAccumulator() if is_response else ReplyAccumulator()
        if is_response and (warning := responses_api.history_warning(self.request)):
            self.warnings.append(warning)
        with suppress(ManifoldError):  # The engine may take messages that the store cannot.
            self.warn_of(kind for prompt in self.prompts for m in prompt for kind in m.omitted)

    # The request

    @cached_property
    def prompts(self) -> list[list[Message]]:
        """The messages of each of the client's prompts. Raises InvalidInput if they are none."""
        chats = self.raw_prompts()
        if self.route == TEXT_ROUTE:
            # A prompt of token ids has no text; its tokens are recorded all the same.
            suffix = self.request.get("suffix")
            after = [suffix] if suffix and isinstance(suffix, str) else []
            texts = [[p if isinstance(p, str) else "", *after] for p in chats]
            chats = [[{"role": "user", "content": text} for text in own] for own in texts]
        return [chat.parse_messages(messages, split_long=True) for messages in chats]

    def raw_prompts(self) -> list[Any]:
        """Return each prompt as the client sent it: as chat messages, text or token ids."""
        if self.route == CHAT_ROUTE:
            return [self.request.get("messages")]
        if self.route == RESPONSES_ROUTE:
            return [responses_api.request_messages(self.request)]
        prompt = self.request.get("prompt")
        is_many = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt or ()) if is_many else [prompt]

    def text_prompt(self) -> str | None:
        """Return the prompt of a text completion, if it has only one and that is text."""
        prompt, *others = self.raw_prompts()
        return (
            prompt if self.route == TEXT_ROUTE and isinstance(prompt, str) and not others else None
        )

    def messages(self) -> list[Message]:
        """Return the first prompt's messages, with any resumed history."""
        if self.route == TEXT_ROUTE:
            return self.prompts[0][:1]
        earlier = chat.parse_messages(self.resumed.messages) if self.resumed else []
        return resuming.splice(earlier, self.prompts[0], lambda message: message.speaker)

    def messages_field(self) -> str:
        return "input" if self.route == RESPONSES_ROUTE else "messages"

    def shape(self) -> dict[str, int]:
        """Return how many `prompts` there are, and `n`, the number of choices for each."""
        n = self.request.get("n")
        is_given = isinstance(n, int) and n > 0 and self.route != RESPONSES_ROUTE
        return {"prompts": len(self.raw_prompts()), "n": int(n or 1) if is_given else 1}

    def sampling(self) -> SamplingSettings:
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

    def is_prefilled(self, said: str = "") -> bool:
        """Return whether a reply with this text goes on with the last message."""
        return self.route == CHAT_ROUTE and chat.is_prefilled(self.request, said)

    def may_be_root(self) -> bool:
        """Return false only if the request surely has a history. It parses no text."""
        if self.options.reply or self.route == TEXT_ROUTE:
            return True
        if self.resumed or self.previous_request():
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

    def id_prefix(self) -> str:
        return _ID_PREFIXES[self.route]

    def chosen_id(self, header: str | None) -> str | None:
        """Return the id that vLLM gives the reply, if the client has chosen it."""
        is_response = self.route == RESPONSES_ROUTE
        chosen = (None if is_response else header) or self.request.get("request_id")
        if not chosen or not isinstance(chosen, str):
            return None
        return ("" if is_response else self.id_prefix()) + validation.label(chosen, "A request id")

    def given(self, number: int) -> dict[str, Any]:
        """Return the fields of a `ChatRequest` for the prompt with this number."""
        return {
            "model": self.card.model,
            "messages": self.prompts[number],
            "prefilled": self.is_prefilled(),
            "scope": self.options.scope,
            "conversation": self.options.conversation,
            "previous_request": self.previous_request(),
            "resumes": self.resumed and self.resumed.key,
            "parent": self.options.parent,
            "reply_key": self.options.reply,
        }

    def unanswered_exchange(self) -> Exchange:
        """Return the request as an exchange with an empty reply, to look up where it would go."""
        return validated(Exchange, **self.given(0), request_id="unanswered", reply="")

    def _items(self) -> list[Any]:
        """Return the request's chat messages or input items, as the client sent them."""
        if self.route == RESPONSES_ROUTE:
            return responses_api.input_items(self.request)
        messages = self.request.get("messages") if self.route == CHAT_ROUTE else None
        return messages if isinstance(messages, list) else []

    # What the engine gets

    def ask_for_token_ids(self) -> None:
        """Ask for them, if the client's reply can stay as it is. vLLM gives ids or an echo."""
        drops_echo = self.route == TEXT_ROUTE and self.request.get("echo")
        if not ("return_token_ids" in self.request or drops_echo or self.route == RESPONSES_ROUTE):
            self.changes["return_token_ids"] = True
            self.hidden_fields |= {"token_ids", "prompt_token_ids"}

    def resume(self, history: History, *, unless_repeated: bool = False) -> None:
        """Have the engine get a stored history before the request's own messages.

        With `unless_repeated`, a request that already has that history is left as it is.
        """
        earlier, own = resuming.without_repeat(history.messages, self.prompts[0])
        if unless_repeated and own != self.prompts[0]:
            return
        self.resumed, self.prompts[0] = history, own
        if self.route == RESPONSES_ROUTE:
            if self.request.get("instructions"):
                earlier = [each for each in earlier if not is_instruction(each["role"])]
            earlier = list(responses_api.to_items(earlier))
        spliced = resuming.splice(earlier, self._items(), resuming.role_of)
        self.changes[self.messages_field()] = spliced

    def job(self, capture: CaptureParams) -> Job:
        """Return the request's captures and mounts. A chat also leaves a memory trace."""
        writes = [mount.write for mount in self.mounts.values()]
        with suppress(ManifoldError):  # The engine may take messages that the store cannot.
            if self.route != TEXT_ROUTE:
                memory = self.delivery.memory(self.prompts[0], prefilled=self.is_prefilled())
                sent = self.request | self.changes
                is_chat = self.route == CHAT_ROUTE
                prompt = sent["messages"] if is_chat else responses_api.request_messages(sent)
                if len(memory.texts) <= len(prompt):  # Or a long message is several turns.
                    return Job([prompt], capture=capture, writes=writes, memory=memory)
        return Job([], capture=capture, writes=writes)

    # What has come of it

    def ensure_reply_id(self, fallback: str) -> None:
        """Give a reply that has no id of its own this one."""
        if self.reply.choices and not self.reply.id:
            self.reply.id = self.own_id = fallback

    def request_ids(self, reply_id: str | None = None) -> dict[int, str]:
        """Return each choice's request id by its index, or those that another reply id gives."""
        named, shape = ReplyAccumulator(), self.shape()
        named.id = reply_id or self.reply.id
        indexes = sorted(self.reply.choices) if named.id else []
        return {i: self.full_ids.get(i) or named.request_id(i, **shape) for i in indexes}

    def is_complete(self) -> bool:
        """Return whether every choice that was asked for came to its end."""
        ended = sum(bool(choice.finish_reason) for choice in self.reply.choices.values())
        shape = self.shape()
        return ended >= shape["prompts"] * shape["n"]

    def resume_receipt(self) -> ResumeReceipt | None:
        """Say how the model got its history, as far as that is known yet."""
        first = self.handoff and self.handoff.first
        if self.start is None or (self.handoff and not first):
            return None
        use = first[1].cache_use if first else None
        return self.start.receipt(use, is_resumed=self.resumed is not None)

    def report_mounts(
        self, counts: Sequence[MountCount], sampled: int | None, warnings: Sequence[str] = ()
    ) -> None:
        """Set the `reports`, from each mount's count and the positions sampled in all choices."""
        requests = list(self.request_ids().values())
        self.reports = [
            mount.report(requests, sampled, count, warnings).model_copy(update={"id": receipt})
            for (receipt, mount), count in zip(self.mounts.items(), counts, strict=True)
        ]

    def require_verified(self) -> None:
        """Raise Unverified unless the counts prove every mount."""
        if failed := [report for report in self.reports if report.shortfall()]:
            receipts = [report.id for report in failed]
            raise unverified(failed[0].source, str(failed[0].shortfall()), receipts)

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

    def warn_of(self, omitted: Iterable[str]) -> None:
        """Count in a warning the parts of these kinds, which are not text."""
        if warning := chat.omitted_warning(omitted):
            self.warnings.append(warning)

    def give_up(self, error: Exception) -> None:
        """Tell the client and the log that the exchange cannot be recorded."""
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        self.is_unrecorded = True
        self.warnings.append(f"This exchange is not recorded. {cause}")
        hint = " Its deposit can be ingested." if self.awaits_deposits else ""
        _log.error("%s is not recorded.%s %s", self.reply.id, hint, cause)
