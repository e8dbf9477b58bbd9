"""Put tool calls together from the deltas of a stream.

OpenAI gives each call an `index`, and its id and name once. Other servers leave the index out, put
every call at index 0, repeat the id and the name, or send the arguments whole again.
"""

import json
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from manifold.codecs import json_text


@dataclass(slots=True)
class _Call:
    index: int | None
    id: str | None = None
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    def is_complete(self) -> bool:
        # The test on the last piece saves parsing the arguments again for every delta.
        may_end = bool(self.pieces) and self.pieces[-1].rstrip().endswith("}")
        return may_end and _is_object("".join(self.pieces))

    def arguments(self) -> str:
        joined = "".join(self.pieces)
        if len(self.pieces) < 2 or _is_object(joined):
            return joined
        last = self.pieces[-1]
        is_cumulative = all(b.startswith(a) for a, b in pairwise(self.pieces))
        if is_cumulative or joined == 2 * last:
            return last
        return joined.removeprefix("{}")  # Some servers open a call with empty arguments.


class ToolCallAccumulator:
    """The tool calls of one choice, as far as they have arrived."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def feed(self, delta: dict[str, Any]) -> None:
        """Add one entry of a delta's `tool_calls`. Raises TypeError if it has some other shape."""
        function = delta.get("function") or delta.get("custom") or {}
        index, call_id, name = delta.get("index"), delta.get("id") or None, function.get("name")
        if not isinstance(index, int | None) or not isinstance(name, str | None):
            raise TypeError("a tool call's index is not a number, or its name is not text")
        arguments = function.get("arguments", function.get("input"))
        piece = arguments if isinstance(arguments, str | None) else json.dumps(arguments)
        call = self._continued(index, call_id, name or "", piece or "")
        if call is None:
            self._calls.append(call := _Call(index))
        call.id = call.id or call_id
        if name and name != call.name:
            call.name += name
        if piece:
            call.pieces.append(piece)

    def calls(self) -> list[dict[str, Any]]:
        """Return the calls as a whole reply would hold them."""
        return [
            {"id": call.id, "function": {"name": call.name, "arguments": call.arguments()}}
            for call in sorted(self._calls, key=lambda call: call.index or 0)
        ]

    def _continued(self, index: int | None, call_id: object, name: str, piece: str) -> _Call | None:
        """Return the call that a delta goes on with, or None if it opens one."""
        candidates = [call for call in self._calls if index is None or call.index == index]
        if not candidates:
            return None
        same_id = [call for call in candidates if call_id and call.id == call_id]
        call = (same_id or candidates)[-1]
        if call_id and call.id and not same_id:
            return None if name or call.is_complete() else call
        if name and call.name and name != call.name:
            is_rest_of_name = index is not None and not call.pieces
            return call if is_rest_of_name else None
        is_called_again = name and piece.lstrip().startswith("{") and not same_id
        return None if is_called_again and call.is_complete() else call


def _is_object(text: str) -> bool:
    return isinstance(json_text.parse(text), dict)
