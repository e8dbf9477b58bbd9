"""Read an engine's reply for the record, and take out of it what the client did not ask for."""

import json
import logging
from collections.abc import Callable
from typing import Any

from manifold import validation
from manifold.api.gateway.request_context import RequestContext
from manifold.codecs.event_stream import Event, EventReader, json_object

_log = logging.getLogger("manifold")


class ReplyReader:
    """Feeds one successful reply, whole or in events, to its request's context.

    Args:
        context: The request's.
        take_result: Moves the engine's rows and counts out of a document, and says if it had any.
    """

    def __init__(
        self, context: RequestContext, take_result: Callable[[dict[str, Any]], bool]
    ) -> None:
        self._context = context
        self._take_result = take_result
        self._echoed: set[str] = set()
        self._problem: str | None = None
        """Why a part of the reply could not be read, for the first such part."""
        self.expects_stream = bool(context.request.get("stream"))
        self.has_ended = False
        """The stream's closing event has come."""

    def read_whole(self, content: bytes) -> bytes:
        """Read a whole body, and return what the client should get."""
        if (document := json_object(content)) is not None:
            return _encode(document) if self._read(document) else content
        events = EventReader()  # It may be a stream under another content type.
        return b"".join(map(self.read_event, [*events.feed(content), *events.close()]))

    def read_event(self, event: Event) -> bytes:
        """Read an event, and return what the client should get."""
        is_changed = event.document is not None and self._read(event.document)
        self.has_ended |= event.is_done or self._context.reply.has_ended
        if event.data and event.document is None and not event.is_done:
            self._problem = self._problem or "an event's data is not a JSON object"
        return event.with_data(_encode(event.document)) if is_changed else event.raw

    def finish(self) -> None:
        """Tell the client and the log of anything that the record lacks."""
        if not self._context.reply.choices:
            problem = self._problem or "it is not an OpenAI-style reply with a choice"
            warning = f"This exchange is not recorded, as the reply cannot be read: {problem}."
        elif self._problem:
            warning = f"Part of this reply is not recorded: {self._problem}."
        else:
            return
        self._context.warnings.append(warning)
        _log.warning("%s", warning)

    def _read(self, document: dict[str, Any]) -> bool:
        """Accumulate a document, edit it for the client, and return whether it has changed."""
        context = self._context
        is_changed = self._take_result(document)
        if isinstance(response := document.get("response"), dict):
            is_changed |= self._take_result(response)
        listed = document.get("choices")
        choices = [c for c in listed if isinstance(c, dict)] if isinstance(listed, list) else []
        is_changed |= self._echo(choices)
        try:
            context.reply.feed(document)
            context.awaits_reply = False
        except ValueError as error:
            self._problem = self._problem or str(error)
        if error_given := document.get("error"):
            self._problem = self._problem or f"the engine sent {validation.quoted(error_given)}"
        for part in (document, *choices):
            # Null is what the engine sends in these fields when nobody asks for them.
            for name in context.hidden_fields.intersection(part):
                is_changed |= part[name] is not None
                part[name] = None
        return is_changed

    def _echo(self, choices: list[dict[str, Any]]) -> bool:
        """Put the client's own prompt before each choice, where the engine's would show more."""
        if (prompt := self._context.own_echo) is None:
            return False
        new = [each for each in choices if str(each.get("index")) not in self._echoed]
        for choice in new:
            choice["text"] = f"{prompt}{choice.get('text') or ''}"
            self._echoed.add(str(choice.get("index")))
        return bool(new)


def _encode(document: dict[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()
