"""Serve the explorer's page and static files.

They hold nothing of the store, which the page reads through `/v1`.
"""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

_PAGE = Path(__file__).with_name("index.html")
_STATIC = Path(__file__).with_name("static")
_PREFIX = "/explorer"

# Python takes its table of types from the system, where a wrong entry would stop the modules.
_CONTENT_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "connect-src 'self'",
    "font-src 'self'",
    "img-src 'self'",
    # Plot writes a <style> into each figure, and a report's frame inherits this policy.
    "style-src 'self' 'unsafe-inline'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser then refuses innerHTML and the like.
    "require-trusted-types-for 'script'",
    "trusted-types report",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # Or an upgrade could mix old modules with new.
}


def static_paths() -> set[str]:
    """Return every path that the explorer answers. A browser asks for them before it has a key."""
    files = (file.relative_to(_STATIC) for file in _STATIC.rglob("*") if file.is_file())
    return {"/", *(f"{_PREFIX}/{file.as_posix()}" for file in files)}


def add_routes(app: FastAPI) -> None:
    """Serve the page at `/`, and its files under `/explorer`."""

    async def page(request: Request) -> Response:
        return FileResponse(_PAGE, headers=_HEADERS, media_type="text/html")

    app.add_route("/", page, include_in_schema=False)
    app.mount(_PREFIX, _ExplorerFiles(directory=_STATIC))


class _ExplorerFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        response.headers["Content-Type"] = _CONTENT_TYPES.get(Path(path).suffix, "text/plain")
        return response
