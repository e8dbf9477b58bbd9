"""Pages and figures, which hold users' text, served so that a browser runs nothing in them."""

from typing import Any

from fastapi import Response

HTML = "text/html"
SVG = "image/svg+xml"

_HEADERS = {
    "Content-Security-Policy": (
        "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    ),
    "X-Content-Type-Options": "nosniff",
}


def reply(markup: str, media_type: str) -> Response:
    return Response(markup, headers=_HEADERS, media_type=media_type)


def documented(media_type: str) -> dict[str, Any]:
    """The arguments of a route that answers so."""
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}}}
