"""`manifold serve`, and the listening that every server's command shares."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from manifold.cli import backup, stopping, terminal
from manifold.cli.session import Session, command

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from manifold.api.middleware.guards import ApiKeys

app = typer.Typer()

_OTHER_SECRETS = ("MANIFOLD_ENGINE_KEY", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

Host = Annotated[str, typer.Option(help="Anything but loopback needs $MANIFOLD_API_KEY.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]


@command(app)
def serve(
    session: Session,
    host: Host = "127.0.0.1",
    port: Port = 8750,
    push: backup.Push = None,
    endpoint_url: backup.EndpointUrl = None,
) -> None:
    """Serve the explorer and the HTTP API.

    With --store s3://..., serve a read-only replica of a backup.
    """
    from manifold.schemas.backup import is_bucket_url

    if not is_bucket_url(session.store_path):
        return run(session, host, port, push=push, endpoint_url=endpoint_url)
    if push is not None:
        raise typer.BadParameter("--push cannot go with a replica, which has nothing of its own.")
    return _run_replica(session.store_path, host, port, endpoint_url)


def run(
    session: Session,
    host: str,
    port: int,
    hints: Callable[[str], Iterable[str]] = lambda url: (),
    *,
    push: str | None = None,
    endpoint_url: str | None = None,
) -> None:
    _keep_lean()
    from manifold.api.server.app import create_app

    with (
        listening(host, port) as listener,
        session.open(create=True) as store,
        backup.pushing(store, push, endpoint_url),
    ):
        url = listener.url
        greeting = f"Serving {store.path} at {url} (the explorer; API docs are at /docs)."
        listener.serve(create_app(store, listener.keys), [greeting, *hints(url)])


def _keep_lean() -> None:
    """Before the store is imported, which starts threads."""
    from manifold.api.middleware.malloc import release_freed_memory

    release_freed_memory()


def _run_replica(url: str, host: str, port: int, endpoint_url: str | None) -> None:
    _keep_lean()
    import platformdirs

    from manifold.api.server.app import create_app, refuse_writes
    from manifold.backup.replication import open_replica
    from manifold.store import Store

    home = platformdirs.user_cache_path("manifold", appauthor=False) / "replicas"
    with listening(host, port) as listener, contextlib.ExitStack() as stack:
        with terminal.progress("Pulling") as progress:
            storage = stack.enter_context(open_replica(home, url, endpoint_url, progress))
        store = stack.enter_context(Store(storage))
        refuse_writes(service := create_app(store, listener.keys))
        greeting = f"Serving {url} at {listener.url} (read-only; cached in {store.path})."
        listener.serve(service, [greeting])


@dataclass(frozen=True)
class Listener:
    bound: socket.socket
    url: str
    keys: "ApiKeys"

    def serve(self, service: "ASGIApp", greeting: Iterable[str]) -> None:
        from manifold.api.middleware import logs
        from manifold.api.middleware.listener import uvicorn_server

        server = uvicorn_server(service)
        secrets = [self.keys.write, self.keys.read, *map(_key, _OTHER_SECRETS)]
        every_request = os.environ.get("MANIFOLD_LOG") != "errors"
        # uvicorn takes the signals over while it runs, and raises them again once it is done.
        with (
            stopping.on_signal(lambda: setattr(server, "should_exit", True)),
            logs.to_stderr(secrets, every_request=every_request),
        ):
            terminal.show(greeting)
            server.run([self.bound])


def _key(variable: str) -> str | None:
    """A key that was read from a file often ends in a line break, which no header can carry."""
    return os.environ.get(variable, "").strip() or None


@contextlib.contextmanager
def listening(host: str, port: int) -> Iterator[Listener]:
    """Enter this first, so that a port in use is found out before any slow work."""
    from manifold.api.middleware.guards import ApiKeys
    from manifold.api.middleware.listener import listen, url_of

    keys = ApiKeys(_key("MANIFOLD_API_KEY"), _key("MANIFOLD_READ_KEY"))
    with listen(host, port, keys) as bound:
        yield Listener(bound, url_of(bound), keys)
