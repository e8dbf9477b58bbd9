"""The options that say which engine a command runs on."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import manifold

if TYPE_CHECKING:
    from manifold.engines.protocol import Engine

Url = Annotated[
    str, typer.Option("--engine", metavar="URL", help="The patched vLLM, or `engine serve`.")
]
CapturesFolder = Annotated[
    Path, typer.Option("--captures", metavar="FOLDER", help="Where its deposits appear.")
]
OptionalUrl = Annotated[
    str | None,
    typer.Option(
        "--engine", metavar="URL", help="The patched vLLM or `engine serve`; needs --captures."
    ),
]
OptionalCaptures = Annotated[
    Path | None, typer.Option("--captures", metavar="FOLDER", help="Where its deposits appear.")
]
Exports = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="For the lock and mounted States. Default: in --captures."),
]
PathMap = Annotated[
    list[str] | None,
    typer.Option(metavar="HERE=THERE", help="A folder here, and its path on the engine's machine."),
]
Timeout = Annotated[float, typer.Option(min=0.001, help="Seconds to wait for the engine.")]
RunTimeout = Annotated[
    float | None,
    typer.Option(
        help="With --engine: seconds to wait for the lock, and for a reply. Default: 600."
    ),
]
DepositTimeout = Annotated[
    float | None, typer.Option(help="With --engine: seconds to wait for a deposit. Default: 30.")
]
ModelName = Annotated[
    str | None,
    typer.Option("--model", help="A hub id or folder to run here; with --engine, the served name."),
]
Adapter = Annotated[str | None, typer.Option(help="A PEFT adapter for that model.")]
Device = Annotated[str | None, typer.Option(help="Default: CUDA if there is one.")]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.")]


def remote(
    url: str,
    captures: Path,
    exports: Path | None,
    path_map: list[str] | None,
    timeout: float = 600,
    model: str | None = None,
    deposit_timeout: float = 30,
) -> "manifold.VllmEngine":
    pairs = [entry.partition("=") for entry in path_map or []]
    if not all(here and there.startswith("/") for here, _, there in pairs):
        raise typer.BadParameter("--path-map takes HERE=THERE, where THERE is an absolute path.")
    mapping = {here: there for here, _, there in pairs}
    return manifold.VllmEngine(
        url,
        captures,
        model=model,
        exports=exports,
        path_map=mapping,
        timeout=timeout,
        deposit_timeout=deposit_timeout,
    )


def either(
    model: str | None,
    local: dict[str, str | None],
    url: str | None,
    captures: Path | None,
    exports: Path | None,
    path_map: list[str] | None = None,
    **timeouts: float | None,
) -> "Engine":
    """`local` holds the options that only the in-process engine has."""
    given = {name: seconds for name, seconds in timeouts.items() if seconds is not None}
    if url is not None and captures is not None and not any(local.values()):
        return remote(url, captures, exports, path_map, model=model, **given)
    if model is not None and not (url or captures or exports or path_map or given):
        return manifold.TorchEngine(
            model, adapter=local["adapter"], device=local["device"], dtype=local["dtype"]
        )
    raise typer.BadParameter(
        "Give --model (with --adapter, --device, --dtype) to run a model here, or --engine and "
        "--captures (with --exports, --path-map, --timeout, --deposit-timeout) for the patched "
        "vLLM."
    )
