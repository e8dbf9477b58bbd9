"""`manifold mcp`."""

import os
from typing import Annotated

import typer

import manifold
from manifold.cli.session import Session, command

app = typer.Typer()


@command(app)
def mcp(
    session: Session,
    url: Annotated[
        str | None, typer.Option(help="Use this server's store, with the key in $MANIFOLD_API_KEY.")
    ] = None,
    allow_writes: Annotated[
        bool, typer.Option("--allow-writes", help="Add the tools `name` and `link`.")
    ] = False,
) -> None:
    """Offer the store to an agent, as MCP tools over stdio."""
    from manifold import extras

    if session.as_json:
        raise typer.BadParameter("--json cannot go with mcp, whose output is the protocol.")
    if url is not None and session.store is not None:
        raise typer.BadParameter("Give --url or --store, not both.")
    extras.require("mcp", "A server for agents", "mcp")
    from manifold.api.mcp.server import create_server, serve

    key = os.environ.get("MANIFOLD_API_KEY", "").strip()
    with session.open() if url is None else manifold.connect(url, key) as store:
        serve(create_server(store, allow_writes=allow_writes))
