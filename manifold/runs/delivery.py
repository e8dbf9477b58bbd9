"""Put recalled passages before a model, as States or as text. `generate` and the gateway share it.

Both ways use one frame. As a State, each line of it is a run of placeholders, and the line's rows
from its memory trace are written over that run.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from manifold.codecs import memory_frame, tool_text
from manifold.engines.protocol import (
    Capabilities,
    MemoryParams,
    ModelCard,
    MountCount,
    TracedText,
    Write,
)
from manifold.errors import Damaged, NotFound
from manifold.runs import history_lookup, mounting
from manifold.runs.mounting import PreparedMount, RunStore
from manifold.schemas import names
from manifold.schemas.exchanges import Message, RecalledSpans
from manifold.schemas.literals import DeliveryMode
from manifold.schemas.memories import FoundPassage, Recalled, RecalledPassage
from manifold.schemas.mounts import Mount, MountReport
from manifold.storage.history_digests import is_instruction

STATE_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
"""Where States did about as well as text, in docs/studies/memory.md. Other models get text."""


@dataclass(frozen=True)
class Delivery:
    """How one request gets its passages. The default is that of a request that recalls nothing."""

    passages: Sequence[FoundPassage] = ()
    frame: str = ""
    """What `memory_frame.put_in` is to add to the request's messages."""
    mounts: Sequence[PreparedMount] = ()
    receipts: Sequence[str] = ()
    """The id of each mount's receipt, which a stream must name before there is a count."""
    reason: str | None = None
    """Why the passages do not go as States."""
    warnings: list[str] = field(default_factory=list)

    @property
    def mode(self) -> DeliveryMode | None:
        """How the passages are sent. Only verified receipts make that a delivery of States."""
        return "state" if self.mounts else "text" if self.passages else None

    @property
    def writes(self) -> list[Write]:
        return [mount.write for mount in self.mounts]

    def reports(self, requests: Sequence[str], counts: Sequence[MountCount]) -> list[MountReport]:
        """Build the report on each mount, from its total count over these requests."""
        return [
            mount.report(requests, None, count, ()).model_copy(update={"id": receipt})
            for mount, receipt, count in zip(self.mounts, self.receipts, counts, strict=True)
        ]

    def spans(self) -> RecalledSpans | None:
        """Return the `recalled` of the request's exchanges, which holds none of the words."""
        spans = [(each.key, each.start, each.end) for each in self.passages]
        return RecalledSpans(spans=spans, receipts=list(self.receipts)) if spans else None

    def result(self) -> Recalled:
        """Return what the caller is told, once every report on the mounts is verified."""
        passages = [RecalledPassage(**dict(each)) for each in self.passages]
        return Recalled(passages=passages, delivered=self.mode, reason=self.reason)

    def memory(self, messages: Sequence[Message], *, prefilled: bool) -> MemoryParams:
        """Ask for the trace of a chat's new messages, without the frame or any system prompt."""
        start = history_lookup.history_end(messages[:-1] if prefilled else messages)
        while start < len(messages) and is_instruction(messages[start].speaker):
            start += 1
        framed = _last_user_index(messages)
        return MemoryParams(
            [
                TracedText("", before=message.text)
                if is_instruction(message.speaker)
                else TracedText(message.text, before=self.frame if index == framed else "")
                for index, message in enumerate(messages[start:], start)
            ]
        )


def plan(
    store: RunStore,
    card: ModelCard,
    capabilities: Capabilities,
    messages: Sequence[Message],
    passages: Sequence[FoundPassage],
    asked: DeliveryMode | None = None,
    scope: str | None = None,
) -> Delivery:
    """Choose how a request gets its passages: all as States, or else all as text.

    Args:
        store: Has the passages' traces.
        card: The model that will read them.
        capabilities: Those of its engine.
        messages: The request's own.
        passages: What was found for the request.
        asked: The caller's choice. If `state` cannot be met, a warning says why.
        scope: The caller's.
    """
    if not passages:
        return Delivery(reason="Nothing that was said earlier answers this message.")
    reason = _why_text(card, capabilities, asked) or _why_no_rows(passages)
    if reason is None:
        placeholder = str(capabilities.placeholder)
        try:
            states = _as_states(store, card, passages, placeholder, scope)
        except (Damaged, NotFound) as error:
            reason = f"A memory trace cannot be read. {error}"
        else:
            opening = f"{states.writes[0].follows}{placeholder}"
            if not any(opening in message.text for message in messages):
                return states
            reason = "A message holds the frame's own opening, which the rows might overwrite."
    frame = memory_frame.build(
        (_speaker(each), f" {memory_frame.escape(line)}")
        for each in passages
        for line in _lines(each)
    )
    warnings = [f"The memory goes as text, and not as a State. {reason}"] * (asked == "state")
    return Delivery(passages, frame.text, reason=reason, warnings=warnings)


def would_mount(card: ModelCard, capabilities: Capabilities, asked: DeliveryMode | None) -> bool:
    """Return whether passages that have rows would go as States."""
    return _why_text(card, capabilities, asked) is None


def question(messages: Sequence[Message]) -> str | None:
    """Return the message to recall for, which is the user's last, or None if there is none."""
    index = _last_user_index(messages)
    return None if index is None else messages[index].text


def _why_text(card: ModelCard, engine: Capabilities, asked: DeliveryMode | None) -> str | None:
    if asked == "text":
        return "Text was asked for."
    if engine.placeholder is None or not engine.stacked_mounts:
        return "This engine cannot mount a prefix inside a message. The built-in one can."
    if asked is None and names.short_model_name(card.model) not in STATE_MODELS:
        return (
            f"Text is the default for {card.model}, on which States are not known to do as well. "
            "To try them, set the delivery to `state`."
        )
    return None


def _why_no_rows(passages: Sequence[FoundPassage]) -> str | None:
    for each in passages:
        if each.trace is None:
            return each.reason
        if any(line != memory_frame.escape(line) for line in _lines(each)):
            return f"{each.turn.id} may hold a special token, which only text can escape."
    return None


def _as_states(
    store: RunStore,
    card: ModelCard,
    passages: Sequence[FoundPassage],
    placeholder: str,
    scope: str | None,
) -> Delivery:
    runs = [(each, rows) for each in passages for rows in each.rows]
    frame = memory_frame.build((_speaker(each), placeholder * len(rows)) for each, rows in runs)
    mounts = []
    for (each, rows), opening in zip(runs, frame.openings, strict=True):
        mount = Mount(str(each.trace), positions="prefix", rows=rows)
        prepared = mounting.prepare(store, card, mount, scope)
        mounts.append(replace(prepared, write=replace(prepared.write, follows=opening)))
    return Delivery(passages, frame.text, mounts, [uuid.uuid4().hex for _ in mounts])


def _speaker(passage: FoundPassage) -> str:
    """Return who said a passage: the name that its message had, or else its turn's speaker."""
    return tool_text.read_name(passage.turn.text)[0] or passage.turn.speaker


def _lines(passage: FoundPassage) -> list[str]:
    spans = memory_frame.line_spans(passage.text, 0, len(passage.text))
    return [passage.text[start:end] for start, end in spans]


def _last_user_index(messages: Sequence[Message]) -> int | None:
    indexes = (n for n, message in enumerate(messages) if memory_frame.is_user(message.speaker))
    return max(indexes, default=None)
