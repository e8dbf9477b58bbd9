"""Answers and refusals as tool results that fit in an agent's context."""

import json
from typing import Any

from mcp.types import CallToolResult, TextContent

from manifold import limits
from manifold.errors import ManifoldError, TooLarge
from manifold.schemas.base import Record
from manifold.schemas.responses import ErrorResponse

_TEXT_KEPT = 2_000
_CANDIDATES = 20


def answered(record: Record) -> CallToolResult:
    """The route's document. Only one that would not fit has its long texts cut, visibly."""
    document = record.model_dump(mode="json")
    if len(text := _compact(document)) > limits.TOOL_RESULT_LENGTH:
        text = _compact(document := _shortened(document))
    if len(text) > limits.TOOL_RESULT_LENGTH:
        raise TooLarge(
            f"The answer has {len(text):,} characters; the limit is "
            f"{limits.TOOL_RESULT_LENGTH:,}. Lower `k` or `limit`, add a filter, or set "
            "`with_turns` to false."
        )
    return CallToolResult(content=[TextContent(text=text)], structured_content=document)


def refused(error: ManifoldError) -> CallToolResult:
    """As text alone, since some clients hold any structured content to the output schema."""
    failure = ErrorResponse.of(error).model_dump()
    del failure["error"]["candidates"][_CANDIDATES:]
    return CallToolResult(content=[TextContent(text=_compact(failure))], is_error=True)


def _compact(document: object) -> str:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value))
    if isinstance(value, str) and len(value) > _TEXT_KEPT:
        return f"{value[:_TEXT_KEPT]} [Manifold cut {len(value) - _TEXT_KEPT:,} more characters]"
    return value
