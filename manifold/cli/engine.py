"""`manifold engine`."""

import contextlib
import os
from pathlib import Path
from typing import Annotated

import typer

from manifold.cli import terminal
from manifold.cli.serve import Port
from manifold.cli.session import Session, command

app = typer.Typer(help="Run a model that captures and mounts States.", no_args_is_help=True)


@command(app)
def serve(
    session: Session,
    model: Annotated[str, typer.Argument(help="A Hugging Face model id, or a folder.")],
    captures: Annotated[Path, typer.Option(metavar="FOLDER", help="Where deposits are written.")],
    sources: Annotated[
        list[Path] | None,
        typer.Option(metavar="FOLDER", help="Another folder that mounts may read. Repeatable."),
    ] = None,
    host: Annotated[
        str, typer.Option(help="Anything but loopback needs $MANIFOLD_API_KEY.")
    ] = "127.0.0.1",
    port: Port = 9000,
    adapter: Annotated[str | None, typer.Option(help="A PEFT adapter's id or folder.")] = None,
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda:0.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Such as bfloat16 or float32.")] = None,
    served_name: Annotated[
        str | None, typer.Option(help="What requests call the model. Default: MODEL.")
    ] = None,
    layers: Annotated[
        str, typer.Option(help="Layers to capture: last, all, or a list such as 0,15,29.")
    ] = "last",
    tokens: Annotated[
        str, typer.Option(help="Positions to keep: last, first, mean or all.")
    ] = "last",
) -> None:
    """Serve MODEL behind the patched vLLM's HTTP protocol."""
    from manifold.api import server
    from manifold.api.guards import Keys

    keys = Keys(os.environ.get("MANIFOLD_API_KEY"), os.environ.get("MANIFOLD_READ_KEY"))
    # Bound first, so that a port in use is found out before the wait for the model.
    with server.listen(host, port, keys) as listener:
        from manifold.api.engine import create_engine_app
        from manifold.engines.local import TorchEngine

        with terminal.explaining_delay(f"Loading {model}."):
            engine = TorchEngine(model, adapter=adapter, device=device, dtype=dtype)
        served = create_engine_app(
            engine,
            captures,
            keys,
            served_name=served_name,
            layers=layers,
            tokens=tokens,
            sources=sources or (),
        )
        url = server.url_of(listener)
        terminal.show([f"Serving {served_name or model} at {url} (deposits go to {captures})."])
        with contextlib.suppress(KeyboardInterrupt):
            server.server_for(served).run([listener])
