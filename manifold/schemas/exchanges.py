"""Records of what passed between a caller and an engine, and of how it was stored."""

import time
import uuid
from collections.abc import Collection, Mapping
from typing import Annotated, Self

from pydantic import AfterValidator, ConfigDict, Field, ValidationInfo, field_validator

from manifold import limits, validation
from manifold.schemas import names
from manifold.schemas.base import FailFastList, Label, ModelString, Record
from manifold.schemas.checkpoints import ResumeReceipt
from manifold.schemas.metadata import Metadata, checked, present
from manifold.schemas.mounts import MountReport, Receipt
from manifold.schemas.scopes import Scope
from manifold.schemas.states import State
from manifold.schemas.turns import SamplingSettings

Text = Annotated[str, AfterValidator(lambda t: validation.text(t, "A message", limits.TEXT_LENGTH))]
_Index = Annotated[int, Field(ge=0, lt=2**63)]

ASSISTANT = "assistant"
"""The speaker of a reply."""
REASONING = "reasoning"
"""The speaker of the reasoning before a reply."""
AWAITED = "~awaited"
"""The suffix of a request id that a client has repeated, until its deposit gives the full id."""


class Message(Record):
    """One chat message, reduced to its role and its text."""

    speaker: Label
    text: Text
    reasoning: Text | None = Field(
        default=None, description="What led to it. Histories are matched without this."
    )
    format1_text: Text | None = Field(
        default=None, description="Its text in a store of format 1, where that differs."
    )
    omitted: tuple[str, ...] = Field(default=(), exclude=True)
    """The kind of each part that is not text, such as `image`."""

    @property
    def texts(self) -> list[str]:
        """The texts under which a store may hold it: its own, and then format 1's."""
        return [self.text] if self.format1_text is None else [self.text, self.format1_text]


class ChatRequest(Record):
    """A request's messages, and what places them among the stored turns."""

    model_config = ConfigDict(extra="forbid", defer_build=False)

    model: ModelString
    messages: FailFastList[Message] = Field(
        min_length=1, description="All that the model was given, but for a history that it resumes."
    )
    prefilled: bool = Field(
        default=False, description="The reply continues the last message, an assistant's."
    )
    scope: Scope | None = Field(default=None, description="Whose words these are.")
    conversation: Label | None = None
    continues: int = Field(
        default=0, ge=0, description="How many of that conversation's turns were its history."
    )
    previous_request: Label | None = Field(
        default=None,
        description="The request whose history and reply the engine put before `messages`.",
    )
    resumes: int | None = Field(
        default=None, ge=1, lt=2**63, description="The `key` of a history that came before it."
    )
    parent: Label | None = Field(default=None, description="A ref that the caller declares.")
    reply_key: Label | None = Field(default=None, description="Shared by one reply's passes.")

    def as_exchange(self) -> "Exchange":
        """Return an exchange that would be placed where this request will be."""
        shared = {name: getattr(self, name) for name in ChatRequest.model_fields}
        return Exchange(**shared, request_id="unsent", reply="")


class MemoryQuery(ChatRequest):
    """A request that is yet to run, for which to recall."""

    text: Text | None = Field(
        default=None, description="What to recall for. The default is the user's last message."
    )
    spans: FailFastList[tuple[_Index, _Index, _Index]] | None = Field(
        default=None,
        max_length=limits.PROMPTS,
        description="Search nothing, and get these passages, each by `key`, `start` and `end`.",
    )


class CheckpointQuery(Record):
    """Asks for the checkpoint nearest to a history's end: on a compact one, or else exact."""

    model_config = ConfigDict(extra="forbid", defer_build=False)

    model: ModelString
    compact: Label | None = Field(default=None, description="The compact checkpoint's id.")
    turn: _Index | None = Field(default=None, description="The history's `key`.")
    request: ChatRequest | None = Field(default=None, description="Or a request that goes on.")
    variant: Label | None = Field(default=None, description="Find only an exact one like this.")


class RecalledSpans(Record):
    """What was recalled for a reply, without the words."""

    spans: FailFastList[tuple[_Index, _Index, _Index]] = Field(
        max_length=limits.PROMPTS, description="Each passage's `key`, `start` and `end`."
    )
    receipts: FailFastList[Label] = Field(
        default=[], max_length=limits.PROMPTS, description="Its mounts' ids; none if it was text."
    )


class Exchange(ChatRequest):
    """One request and its reply."""

    id: Label = Field(default_factory=lambda: uuid.uuid4().hex, description="Makes a retry safe.")
    time: Annotated[float, AfterValidator(lambda t: validation.unix_seconds(t, "The time"))] = (
        Field(default_factory=time.time)
    )
    request_id: Label
    reply: Text | None = Field(description="Null where the prompt was only read.")
    reasoning: Text | None = None
    recalled: RecalledSpans | None = None
    resumed: ResumeReceipt | None = None
    tokenizer: Label | None = None
    prompt_token_ids: FailFastList[int] | None = Field(
        default=None, description="Left out if anything was recalled, as they would spell it."
    )
    token_ids: FailFastList[int] | None = None
    sampling: SamplingSettings | None = None
    finish_reason: Label | None = None
    name: Annotated[str, AfterValidator(names.valid_name)] | None = None
    metadata: Annotated[Metadata, AfterValidator(lambda given: present(checked(given)))] = Field(
        default={}, description="Labels for the States of its request."
    )
    tainted: bool = Field(default=False, description="The engine held someone else's mount.")
    deliberate: bool = Field(
        default=False, description="Store its prompt even if the same words were erased."
    )

    @field_validator("prompt_token_ids")
    @classmethod
    def _drop_if_recalled(cls, tokens: list[int] | None, info: ValidationInfo) -> list[int] | None:
        return None if info.data.get("recalled") else tokens

    @property
    def prefill(self) -> str | None:
        """The start of the reply, if the caller gave that."""
        is_given = self.prefilled and self.reply is not None
        return (
            self.messages[-1].text if is_given and self.messages[-1].speaker == ASSISTANT else None
        )

    def joined(self) -> Self:
        """Return the exchange with any prefill moved from its messages into its reply."""
        if self.prefill is None:
            return self
        *messages, last = self.messages
        seam = "\n" if last.text else ""  # Without words, it stopped in the middle of a thought.
        reasoning = seam.join(filter(None, (last.reasoning, self.reasoning))) or None
        update = {"messages": messages, "reply": f"{last.text}{self.reply}", "prefilled": False}
        return self.model_copy(update=update | {"reasoning": reasoning})


class Recording(Record):
    """Exchanges, and the mounts that they ran under. It is stored whole or not at all."""

    model_config = ConfigDict(extra="forbid", defer_build=False)

    exchanges: list[Exchange] = Field(default=[], max_length=limits.PROMPTS)
    mounts: list[MountReport] = Field(default=[], max_length=limits.PROMPTS)
    as_model: ModelString | None = Field(default=None, description="Overrides its deposits' model.")

    def all_request_ids(self) -> list[str]:
        """List each request id of the exchanges and the mounts, once."""
        ids = [exchange.request_id for exchange in self.exchanges]
        ids += [request for mount in self.mounts for request in mount.request_ids]
        return list(dict.fromkeys(ids))

    def with_request_ids(self, new: Mapping[str, str]) -> Self:
        """Return a copy in which every request id is replaced by its value in `new`."""
        exchanges = [
            exchange.model_copy(update={"request_id": new[exchange.request_id]})
            for exchange in self.exchanges
        ]
        mounts = [
            mount.model_copy(update={"request_ids": [new[each] for each in mount.request_ids]})
            for mount in self.mounts
        ]
        return self.model_copy(update={"exchanges": exchanges, "mounts": mounts})


class SpoolEntry(Recording):
    """A recording on its way from the gateway to the recorder."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    deposits: dict[str, list[bytes]] = Field(default_factory=dict)
    """The deposits that came with the reply, by request id."""
    earlier_deposits: list[str] | None = None
    """If the client chose the request's id: the files that had it before the request was sent."""
    sent_ids: dict[str, str] = Field(default_factory=dict)
    """If a reply came under another id than was sent, as from a proxy: the one that was sent."""
    awaited: list[str] | None = None
    """The requests whose deposits come to the capture folder. The default is the exchanges'."""

    def awaited_requests(self) -> list[str]:
        """List the requests whose deposits are to be looked for in the capture folder."""
        if self.awaited is not None:
            return self.awaited
        if self.earlier_deposits is not None or self.sent_ids:
            return self.all_request_ids()  # A receipt too needs its deposit's full id.
        return [exchange.request_id for exchange in self.exchanges]

    def without_words(self) -> Self:
        """Return only what it takes to store the deposits, for when the rest is stored."""
        update = {"exchanges": [], "mounts": [], "awaited": self.awaited_requests()}
        return self.model_copy(update=update)

    def without_rows(self, requests: Collection[str]) -> Self:
        """Return the entry without the deposits that it holds of these requests."""
        kept = {request: own for request, own in self.deposits.items() if request not in requests}
        return self.model_copy(update={"deposits": kept})


class Recorded(Record):
    """What the store made of a recording."""

    conversations: list[str] = Field(description="Where each exchange went.")
    turns: list[int] = Field(description="The `key` of the history that each one's reply ends.")
    states: list[list[State]] = Field(description="Each exchange's States so far, by layer.")
    receipts: list[Receipt]
    warnings: list[str]
