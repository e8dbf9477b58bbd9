"""`manifold serve`, and the listening that every server's command shares."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from manifold.cli import terminal
from manifold.cli.session import Session, command

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from manifold.api.guards import Keys

app = typer.Typer()

Host = Annotated[str, typer.Option(help="Anything but loopback needs $MANIFOLD_API_KEY.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]


@command(app)
def serve(session: Session, host: Host = "127.0.0.1", port: Port = 8750) -> None:
    """Serve the store over HTTP."""
    run(session, host, port)


def run(
    session: Session, host: str, port: int, hints: Callable[[str], Iterable[str]] = lambda url: ()
) -> None:
    from manifold.api.server import create_app

    with listening(host, port) as listener, session.open(create=True) as store:
        url = listener.url
        greeting = f"Serving {store.path} at {url} (API docs at {url}/docs)."
        listener.serve(create_app(store, listener.keys), [greeting, *hints(url)])


@dataclass(frozen=True)
class Listener:
    bound: socket.socket
    url: str
    keys: "Keys"

    def serve(self, service: "ASGIApp", greeting: Iterable[str]) -> None:
        from manifold.api.server import server_for

        server = server_for(service)
        terminal.show(greeting)
        with contextlib.suppress(KeyboardInterrupt):
            server.run([self.bound])


@contextlib.contextmanager
def listening(host: str, port: int) -> Iterator[Listener]:
    """Enter this first, so that a port in use is found out before any slow work."""
    from manifold.api import server
    from manifold.api.guards import Keys

    keys = Keys(os.environ.get("MANIFOLD_API_KEY"), os.environ.get("MANIFOLD_READ_KEY"))
    with server.listen(host, port, keys) as bound:
        yield Listener(bound, server.url_of(bound), keys)
