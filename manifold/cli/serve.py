"""`manifold serve`."""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

from manifold.cli import terminal
from manifold.cli.session import Session, command

app = typer.Typer()

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]


@command(app)
def serve(
    session: Session,
    host: Annotated[
        str, typer.Option(help="Anything but loopback needs $MANIFOLD_API_KEY.")
    ] = "127.0.0.1",
    port: Port = 8750,
) -> None:
    """Serve the store over HTTP."""
    run(session, host, port)


def run(
    session: Session, host: str, port: int, hints: Callable[[str], Iterable[str]] = lambda url: ()
) -> None:
    from manifold.api import server
    from manifold.api.guards import Keys

    keys = Keys(os.environ.get("MANIFOLD_API_KEY"), os.environ.get("MANIFOLD_READ_KEY"))
    with server.listen(host, port, keys) as listener, session.open(create=True) as store:
        url, service = server.url_of(listener), server.server_for(server.create_app(store, keys))
        terminal.show([f"Serving {store.path} at {url} (API docs at {url}/docs).", *hints(url)])
        with contextlib.suppress(KeyboardInterrupt):
            service.run([listener])
