"""Serve a web page and its files from the package, under a policy that allows no other origin."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

# Python takes its table of types from the system, where a wrong entry would stop the modules.
_CONTENT_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".png": "image/png",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
_OWN_ORIGIN_ONLY = (
    "default-src 'none'",
    "script-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)


@dataclass(frozen=True)
class WebPage:
    """A folder's `index.html`, and the files in its `static`. They hold nothing of a store."""

    folder: Path
    path: str
    """Where the page is served."""
    prefix: str
    """Where its files are served."""
    policy: Sequence[str]
    """Its further Content-Security-Policy directives."""

    def paths(self) -> set[str]:
        """Return every path that it answers. A browser asks for them before it has a key."""
        static = self.folder / "static"
        files = (file.relative_to(static) for file in static.rglob("*") if file.is_file())
        return {self.path, *(f"{self.prefix}/{file.as_posix()}" for file in files)}

    def add_routes(self, app: FastAPI) -> None:
        """Serve the page and its files from an application."""
        headers = {
            "Content-Security-Policy": "; ".join([*_OWN_ORIGIN_ONLY, *self.policy]),
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "same-origin",
            "Cache-Control": "no-cache",  # Or an upgrade could mix old modules with new.
        }

        async def page(request: Request) -> Response:
            return FileResponse(self.folder / "index.html", headers=headers, media_type="text/html")

        app.add_route(self.path, page, include_in_schema=False)
        app.mount(self.prefix, _PageFiles(self.folder / "static", headers))


class _PageFiles(StaticFiles):
    def __init__(self, folder: Path, headers: Mapping[str, str]) -> None:
        super().__init__(directory=folder)
        self._headers = headers

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(self._headers)
        response.headers["Content-Type"] = _CONTENT_TYPES.get(Path(path).suffix, "text/plain")
        return response
