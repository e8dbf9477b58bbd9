"""`manifold gateway`: the proxy, in front of a server or of the built-in engine."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

import manifold
from manifold.cli import backup, options, terminal
from manifold.cli.serve import Host, Port, listening
from manifold.cli.session import Session, command

if TYPE_CHECKING:
    from manifold.engines.handoff import SharedEngine
    from manifold.engines.protocol import CaptureParams

app = typer.Typer()


@command(app, needs_folder=True)
def gateway(
    session: Session,
    model: Annotated[
        str | None, typer.Option(help="A hub id or folder, to run on the built-in engine.")
    ] = None,
    engine: options.OptionalEngineUrl = None,
    captures: options.OptionalCaptures = None,
    host: Host = "127.0.0.1",
    port: Port = 8751,
    adapter: options.Adapter = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    served_name: Annotated[
        str | None, typer.Option(help="What requests call that model. Default: --model.")
    ] = None,
    layers: options.CaptureLayers = None,
    policy: options.ServedPolicy = None,
    exports: options.Exports = None,
    path_map: options.PathMap = None,
    timeout: options.Timeout = 600,
    push: backup.Push = None,
    endpoint_url: backup.EndpointUrl = None,
) -> None:
    """Serve OpenAI's API, with memory, mounts and recording.

    Give --model to run one here, or --engine for a server. Exits 1 if any exchange was lost.

    Each exchange is synced to the store's spool/ before its reply ends, and a request that is
    running when the gateway is killed leaves no record. If the store refuses an exchange, the log
    says so and a .refused file stays in the spool. The next gateway on the same store, with the
    same --captures, stores whatever else is left.

    The engine gets $MANIFOLD_ENGINE_KEY. A client's own Authorization header is passed on only if
    the gateway has neither that nor a key of its own. The engine must serve under /v1.

    Scopes cover only what is recorded. Anyone who knows the id of a `background` response can read
    it from the engine, and an engine's lists of stored replies are relayed as they are. The
    engine's own copy of a request includes any memory that was put in.
    """
    if (model is None) == (engine is None):
        raise typer.BadParameter(
            "Give either --model, to run a model here, or --engine, for a server that runs one."
        )
    if model and (captures or exports or path_map):
        raise typer.BadParameter("--captures, --exports and --path-map need --engine.")
    if engine and (adapter or device or dtype or served_name):
        raise typer.BadParameter("--adapter, --device, --dtype and --served-name need --model.")
    if captures and (layers or policy):
        raise typer.BadParameter("With --captures, set the layers and the policy on the engine.")
    capture = options.parse_capture(layers, policy)
    loading = {"adapter": adapter, "device": device, "dtype": dtype}

    from manifold.api.gateway.app import create_gateway

    with listening(host, port) as listener, ExitStack() as stack:
        if engine is None:
            built_in = _built_in_engine(str(model), loading, served_name, capture, timeout)
            upstream, shared = stack.enter_context(built_in)
        else:
            client = options.connect_engine(engine, captures, exports, path_map, timeout=timeout)
            upstream, shared = stack.enter_context(client), None
        store = stack.enter_context(session.open_folder(create=True))
        if model:  # So that a model which the store would refuse is refused before any request.
            card = upstream.describe()
            store.declare_model(card.model, card.width or 0, card.blocks, card.architecture)
        service = create_gateway(store, upstream, listener.keys, capture, shared)
        greeting = f"Recording {model or upstream.url} into {store.path}."
        try:
            with backup.background_push(store, push, endpoint_url):
                listener.serve(service, [f"{greeting} Use {listener.url}/v1 as the base URL."])
        finally:
            service.state.outbox.require_nothing_lost()


@contextmanager
def _built_in_engine(
    model: str,
    loading: dict[str, Any],
    served_name: str | None,
    capture: "CaptureParams",
    timeout: float,
) -> Iterator[tuple["manifold.VllmEngine", "SharedEngine"]]:
    """Load a model and serve it under a key that never leaves this process. Yields its client."""
    with terminal.explaining_delay(f"Loading {model}."):
        loaded = manifold.TorchEngine(model, **loading)
    capture.resolve(loaded.describe_for_clients().blocks)

    from manifold.api.engine_server import create_engine_app
    from manifold.api.middleware.guards import ApiKeys
    from manifold.api.middleware.listener import serving_in_background
    from manifold.engines.handoff import SharedEngine

    shared = SharedEngine(loaded.capabilities.checkpoints)
    key = secrets.token_urlsafe()
    service = create_engine_app(
        loaded, None, ApiKeys(key), served_name=served_name or model, shared=shared
    )
    with (
        serving_in_background(service) as url,
        manifold.VllmEngine(url, api_key=key, timeout=timeout) as client,
    ):
        yield client, shared
