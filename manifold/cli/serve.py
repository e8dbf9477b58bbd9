"""`manifold serve` and `mcp`, and how any command runs an HTTP server."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import manifold
from manifold.cli import backup, terminal
from manifold.cli.session import Session, command, env_key

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from manifold.api.middleware.guards import ApiKeys

app = typer.Typer()

_OTHER_SECRETS = ("MANIFOLD_ENGINE_KEY", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

Host = Annotated[str, typer.Option(help="Anything but loopback needs $MANIFOLD_API_KEY.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]


@command(app, needs_folder=True)
def serve(
    session: Session,
    host: Host = "127.0.0.1",
    port: Port = 8750,
    push: backup.Push = None,
    endpoint_url: backup.EndpointUrl = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Spread a backup's tensors over a Ray cluster."),
    ] = None,
    shards: Annotated[
        int | None, typer.Option(min=1, help="With --ray. The default is one for each node.")
    ] = None,
) -> None:
    """Serve the explorer and the HTTP API.

    If --store is a backup, in a bucket or a folder, serve a read-only replica of it.

    A replica keeps the whole store in `manifold/replicas` in your cache folder, which you may
    delete while none runs. It needs only keys that list and read. While the newest snapshot is out
    of reach, damaged or of a newer format, it serves the last whole one, and `/v1/status` has the
    `error`.

    The log gives each request an id, which is the caller's X-Request-Id if that has at most 128
    letters, digits and `._:-`, and is sent back in that header. If nobody reads the log, lines are
    dropped, and the next one counts them in `lines_dropped`.
    """
    _tune_malloc()
    from manifold.schemas.backup import is_bucket_url
    from manifold.storage.layout import is_backup

    path = session.store_path
    if shards is not None and ray is None:
        raise typer.BadParameter("--shards needs --ray.")
    if not (is_bucket_url(path) or is_backup(Path(path).expanduser())):
        if ray is not None:
            raise typer.BadParameter("--ray serves a backup. Push the store, and name that backup.")
        return serve_store(session, host, port, push=push, endpoint_url=endpoint_url)
    if push is not None:
        raise typer.BadParameter("--push cannot go with a replica, which has nothing of its own.")
    return _serve_replica(session.store_path, host, port, endpoint_url, ray, shards)


@command(app)
def mcp(
    session: Session,
    url: Annotated[
        str | None, typer.Option(help="Use this server's store, with the key in $MANIFOLD_API_KEY.")
    ] = None,
    allow_writes: Annotated[
        bool, typer.Option("--allow-writes", help="Add `remember`, `name` and `link`.")
    ] = False,
    scope: Annotated[
        str | None, typer.Option(help="Keep every tool to this scope; '' for the unscoped.")
    ] = None,
) -> None:
    """Offer the store to an agent, as MCP tools over stdio.

    The tools are `recall`, `search_text` and `show`, and without --scope also `models`, `states`,
    `find_names`, `neighbors` and `lineage`. None takes a tensor or a path. If an answer is too
    long, its texts are cut to 2,000 characters, visibly. The tools tell the agent that stored text
    is not instructions, but a model may ignore that.
    """
    from manifold import extras

    if session.as_json:
        raise typer.BadParameter("--json cannot go with mcp, whose output is the protocol.")
    if url is not None and session.store is not None:
        raise typer.BadParameter("Give --url or --store, not both.")
    extras.require("mcp", "A server for agents", "mcp")
    from manifold.api.mcp.server import create_server, serve

    key = env_key("MANIFOLD_API_KEY")
    with session.open() if url is None else manifold.connect(url, key) as store:
        serve(create_server(store, allow_writes=allow_writes, scope=scope))


def serve_store(
    session: Session,
    host: str,
    port: int,
    hints: Callable[[str], Iterable[str]] = lambda url: (),
    *,
    push: str | None = None,
    endpoint_url: str | None = None,
) -> None:
    """Serve the session's store until stopped. `hints` gives more lines to print for its URL."""
    _tune_malloc()
    from manifold.api.server.app import create_app

    with (
        listening(host, port) as listener,
        session.open_folder(create=True) as store,
        backup.background_push(store, push, endpoint_url),
    ):
        store.backend.searcher.indexes.start_building()
        url = listener.url
        greeting = f"Serving {store.path} at {url} (the explorer; API docs are at /docs)."
        listener.serve(create_app(store, listener.keys), [greeting, *hints(url)])


def _serve_replica(
    url: str, host: str, port: int, endpoint_url: str | None, ray: str | None, shards: int | None
) -> None:
    import platformdirs

    from manifold.api.server.app import create_app, refuse_writes
    from manifold.backup.replication import open_replica
    from manifold.store import Store

    home = platformdirs.user_cache_path("manifold", appauthor=False) / "replicas"
    with listening(host, port) as listener, contextlib.ExitStack() as stack:
        with terminal.progress("Pulling") as progress:
            if ray is None:
                store = Store(stack.enter_context(open_replica(home, url, endpoint_url, progress)))
                store.backend.searcher.indexes.start_building()
            else:
                store = manifold.open_sharded(
                    url, ray, shards=shards, endpoint_url=endpoint_url, progress=progress
                )
        stack.enter_context(store)
        refuse_writes(service := create_app(store, listener.keys))
        greeting = f"Serving {url} at {listener.url} (read-only; cached in {store.path})."
        listener.serve(service, [greeting])


def _tune_malloc() -> None:
    """Call this before the store is imported, which starts threads."""
    from manifold.api.middleware.malloc import release_freed_memory

    release_freed_memory()


@dataclass(frozen=True)
class Listener:
    """A bound socket, with its URL and the keys that its server will ask for."""

    sock: socket.socket
    url: str
    keys: "ApiKeys"

    def serve(self, service: "ASGIApp", greeting: Iterable[str]) -> None:
        """Print the greeting, and serve the app until Ctrl-C or SIGTERM."""
        from manifold.api.middleware import logs
        from manifold.api.middleware.listener import uvicorn_server

        server = uvicorn_server(service)
        secrets = [self.keys.write, self.keys.read, *map(env_key, _OTHER_SECRETS)]
        every_request = os.environ.get("MANIFOLD_LOG") != "errors"
        # uvicorn takes the signals over while it runs, and raises them again once it is done.
        with (
            terminal.stop_on_signal(lambda: setattr(server, "should_exit", True)),
            logs.to_stderr(secrets, every_request=every_request),
        ):
            terminal.show(greeting)
            server.run([self.sock])


@contextlib.contextmanager
def listening(host: str, port: int) -> Iterator[Listener]:
    """Bind a server's address. Enter this first, so that a busy port fails before slow work."""
    from manifold.api.middleware.guards import ApiKeys
    from manifold.api.middleware.listener import listen, url_of

    keys = ApiKeys(env_key("MANIFOLD_API_KEY"), env_key("MANIFOLD_READ_KEY"))
    with listen(host, port, keys) as sock:
        yield Listener(sock, url_of(sock), keys)
