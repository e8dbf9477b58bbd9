"""Swagger UI at `/docs`, served from the package.

FastAPI's own page runs scripts from a public CDN, and users type their key on this origin.
"""

from pathlib import Path
from typing import Any

from fastapi import FastAPI

from manifold.api.middleware.guards import ApiKeys
from manifold.api.middleware.pages import WebPage

PAGE = WebPage(
    Path(__file__).parent,
    path="/docs",
    prefix="/swagger",
    policy=("style-src 'self'", "img-src 'self' data:"),  # Its stylesheet holds its icons.
)


def add_docs(app: FastAPI, keys: ApiKeys) -> None:
    """Serve `/docs` from an application that was made with `docs_url=None`.

    If the server has keys, its OpenAPI document says so, which gives the page its Authorize button.
    """
    PAGE.add_routes(app)
    if not keys:
        return
    describe = app.openapi

    def describe_with_key() -> dict[str, Any]:
        document = describe()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{"key": []}]}

    app.openapi = describe_with_key  # type: ignore[method-assign]
