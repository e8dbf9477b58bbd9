"""`manifold engine`: run the engine server, or reset an engine."""

from pathlib import Path
from typing import Annotated

import typer

import manifold
from manifold import files
from manifold.cli import options, terminal
from manifold.cli.serve import Host, Port, listening
from manifold.cli.session import Session, command

app = typer.Typer(help="Run a model that captures and mounts States.", no_args_is_help=True)


@command(app)
def serve(
    session: Session,
    model: Annotated[str, typer.Argument(help="A Hugging Face model id, or a folder.")],
    captures: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Also act as the patched vLLM, with deposits here."),
    ] = None,
    sources: Annotated[
        list[Path] | None,
        typer.Option(metavar="FOLDER", help="Another folder that mounts may read. Repeatable."),
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 9000,
    adapter: options.Adapter = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    served_name: Annotated[
        str | None, typer.Option(help="What requests call the model. Default: MODEL.")
    ] = None,
    layers: options.CaptureLayers = None,
    policy: options.ServedPolicy = None,
) -> None:
    """Serve MODEL behind OpenAI's API, with captures and mounts.

    It serves text and chat completions, one choice at a time, and each request may carry its own
    captures and mounts. By default a completion gets 16 tokens and a chat 256. Fields that it does
    not know are ignored, and /v1/responses is not served.

    Tools go through the model's chat template, or are described in the first message if the
    template ignores them. A call's arguments are not held to the tool's schema, and a malformed
    call stays in the reply's text.
    """
    capture = options.parse_capture(layers, policy)
    if captures is None and (sources or capture != options.parse_capture(None, None)):
        raise typer.BadParameter(
            "--sources, --layers and --policy need --captures. Without it, each request says what "
            "it captures and mounts."
        )
    captures = captures and files.local_path(captures)
    with listening(host, port) as listener:
        with terminal.explaining_delay(f"Loading {model}."):
            engine = manifold.TorchEngine(model, adapter=adapter, device=device, dtype=dtype)

        from manifold.api.engine_server import create_engine_app

        service = create_engine_app(
            engine,
            captures,
            listener.keys,
            served_name=served_name,
            layers=layers or "last",
            tokens=policy or "last",
            sources=sources or (),
        )
        deposits = f"deposits go to {captures}" if captures else "captures come back with replies"
        listener.serve(service, [f"Serving {served_name or model} at {listener.url} ({deposits})."])


@command(app)
def reset(
    session: Session,
    engine: options.EngineUrl,
    captures: options.CapturesFolder,
    exports: options.Exports = None,
) -> None:
    """Clear an engine's mount and its prefix cache.

    It is for the patched vLLM. It removes anyone's mount, and restores the capture settings that a
    killed run left changed.
    """
    with options.connect_engine(engine, captures, exports) as upstream:
        result = upstream.reset()
    lines = [
        f"Unmounted {result.unmounted}." if result.unmounted else "There was no mount to remove."
    ]
    lines += [f"Set the capture's {key} back to {value}." for key, value in result.restored.items()]
    lines += ["Emptied the prefix cache."] if result.emptied_cache else []
    session.show(result, [*lines, f"{upstream.url} has nothing mounted."])
    for warning in result.warnings:
        terminal.warn(warning)
