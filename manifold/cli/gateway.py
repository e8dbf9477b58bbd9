"""`manifold gateway`."""

import typer

from manifold.cli import backup, serve
from manifold.cli import engine_options as options
from manifold.cli.session import Session, command

app = typer.Typer()


@command(app)
def gateway(
    session: Session,
    engine: options.Url,
    captures: options.CapturesFolder,
    host: serve.Host = "127.0.0.1",
    port: serve.Port = 8751,
    exports: options.Exports = None,
    path_map: options.PathMap = None,
    timeout: options.Timeout = 600,
    push: backup.Push = None,
    endpoint_url: backup.EndpointUrl = None,
) -> None:
    """Proxy an engine's OpenAI API, to mount and to record."""
    from manifold.api.gateway.app import create_gateway

    with (
        options.remote(engine, captures, exports, path_map, timeout) as upstream,
        serve.listening(host, port) as listener,
        session.open(create=True) as store,
        backup.pushing(store, push, endpoint_url),
    ):
        listener.serve(
            create_gateway(store, upstream, listener.keys),
            [f"Recording {upstream.url} into {store.path}. Use {listener.url}/v1 as the base URL."],
        )
