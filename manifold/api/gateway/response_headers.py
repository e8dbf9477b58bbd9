"""The `X-Manifold-*` response headers. Each is one line of ASCII, of a bounded length."""

import json
from collections.abc import Sequence
from urllib.parse import quote

from manifold.api.gateway.headers import PREFIX
from manifold.api.gateway.request_context import RequestContext
from manifold.schemas.memories import RecalledPassage

Header = tuple[bytes, bytes]

_WARNING_CHARACTERS = 600
_RECALLED_BYTES = 2048  # By default, nginx takes 4 KiB for all of a response's headers.


def of(context: RequestContext, status: int, *, is_held: bool) -> list[Header]:
    """Return the headers that tell what has become of a request so far."""
    headers = []
    if context.mounts and context.was_sent:
        sources = dict.fromkeys(mount.source.id for mount in context.mounts.values())
        headers.append(_header("mounted", ", ".join(sources)))
        headers.append(_header("receipt", ", ".join(context.mounts)))
    if context.options.wants_memory and status < 300:
        headers.append((f"{PREFIX}recalled".encode(), _recalled(context.delivery.passages)))
        headers += [_header("delivered", mode)] if (mode := context.delivery.mode) else []
    headers += [_header("request-id", context.own_id)] if context.own_id else []
    if status < 300 and (receipt := context.resume_receipt()):
        values = {
            "resumed": receipt.method,
            "resumed-from": receipt.checkpoint,
            "tokens-read": receipt.read_tokens,
        }
        headers += [_header(name, str(each)) for name, each in values.items() if each is not None]
    headers += [_header("checkpoint", context.saved.id)] if context.saved else []
    of_start = context.start.warnings if context.start else []
    headers += map(warning, dict.fromkeys([*context.warnings, *of_start]))
    return headers + [_header("held", "true")] * is_held


def warning(text: str) -> Header:
    return _header("warning", _shortened(text, _WARNING_CHARACTERS))


def _header(name: str, value: str) -> Header:
    text = quote(value, safe=" !\"#$&'()*+,/:;<=>?@[]`", errors="replace").strip()
    return f"{PREFIX}{name}".encode(), text.encode()


def _recalled(passages: Sequence[RecalledPassage]) -> bytes:
    """List the passages as JSON. To fit, their texts are cut, and at worst the last left out."""
    count, length = len(passages), _RECALLED_BYTES
    while True:
        listed = [
            {
                "turn": each.turn.id,
                "speaker": _shortened(each.turn.speaker, length),
                "start": each.start,
                "end": each.end,
                "text": _shortened(each.text, length),
            }
            for each in passages[:count]
        ]
        if len(encoded := json.dumps(listed, separators=(",", ":")).encode()) <= _RECALLED_BYTES:
            return encoded
        count, length = (count, length * 3 // 4) if length > 16 else (count - 1, length)


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
