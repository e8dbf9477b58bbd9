"""Options that several commands share, and the functions that parse and act on them."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import manifold
from manifold.schemas.filters import EXPERIMENTS_HELP

if TYPE_CHECKING:
    from manifold.engines.protocol import CaptureParams, Engine


_NUMBERS = re.compile(r"\s*-?\d{1,10}\s*(,\s*-?\d{1,10}\s*)*")

# Conversations
Whose = Annotated[
    str | None, typer.Option(help="Whose conversation the name means; '' for an unscoped one.")
]

# Filters
Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="Only States with this metadata; also 'KEY>=N', >, < and <=. Repeat a key for either.",
    ),
]
Experiments = Annotated[bool, typer.Option("--experiments", help=EXPERIMENTS_HELP)]

# Output files
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a file that exists.")]
HtmlFile = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Also write it as a page.")
]
FigureFile = Annotated[
    Path | None,
    typer.Option("-o", "--output", metavar="FIGURE", help="Also draw it: .svg, .pdf or .png."),
]


# Engines
EngineUrl = Annotated[
    str, typer.Option("--engine", metavar="URL", help="The patched vLLM, or `engine serve`.")
]
CapturesFolder = Annotated[
    Path, typer.Option("--captures", metavar="FOLDER", help="Where its deposits appear.")
]
OptionalEngineUrl = Annotated[
    str | None,
    typer.Option(
        "--engine", metavar="URL", help="`engine serve`, or any OpenAI-compatible server."
    ),
]
OptionalCaptures = Annotated[
    Path | None,
    typer.Option("--captures", metavar="FOLDER", help="Where the patched vLLM's deposits appear."),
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
CaptureLayers = Annotated[
    str | None, typer.Option(help="Layers to capture: last (default), all, or such as 0,15,29.")
]
ServedPolicy = Annotated[
    str | None, typer.Option(help="Positions to keep: last (default), first, mean or all.")
]
Adapter = Annotated[str | None, typer.Option(help="A PEFT adapter for that model.")]
Device = Annotated[str | None, typer.Option(help="Default: CUDA if there is one.")]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.")]


def parse_numbers(text: str) -> list[int] | None:
    """Parse integers with commas between. Returns None for any other text."""
    return [int(number) for number in text.split(",")] if _NUMBERS.fullmatch(text) else None


def parse_rows(text: str) -> list[int] | slice:
    """Parse `--rows`, which is a list such as `0,2` or a slice such as `-10:`."""
    if ends := re.fullmatch(r"(-?\d{1,10})?:(-?\d{1,10})?", text):
        return slice(*(int(end) if end else None for end in ends.groups()))
    if (listed := parse_numbers(text)) is None:
        raise typer.BadParameter("--rows takes numbers such as 0,2, or a range such as -10:.")
    return listed


def parse_layers(text: str | None, usage: str) -> list[int] | None:
    """Parse an optional list of layers. `usage` is the message for one that is malformed."""
    if text is None:
        return None
    if (layers := parse_numbers(text)) is None:
        raise typer.BadParameter(usage)
    return layers


def parse_capture_layers(text: str | None) -> tuple[int, ...] | Literal["all"] | None:
    """Parse `--layers` for a capture. None means the last."""
    if text == "all":
        return "all"
    usage = "--layers takes last, all, or numbers such as 0,15,29."
    listed = parse_layers(None if text == "last" else text, usage)
    return tuple(listed) if listed else None


def parse_capture(layers: str | None, policy: str | None) -> "CaptureParams":
    """Parse a server's `--layers` and `--policy`."""
    from manifold import validation
    from manifold.engines.protocol import CaptureParams
    from manifold.schemas.literals import CapturePolicy

    kept = validation.one_of(policy or "last", CapturePolicy, "capture policy")
    return CaptureParams(parse_capture_layers(layers), kept)


def require_writable(
    *,
    figure: Path | None = None,
    page: Path | None = None,
    file: Path | None = None,
    overwrite: bool,
) -> None:
    """Raise now, and not after slow work, if one of these outputs could not be written."""
    from manifold import extras, files
    from manifold.lab import figures

    if figure:
        figures.image_format(figure)
    if page:
        extras.require("plot", "A page", "jinja2", "matplotlib")
    for path in map(files.local_path, filter(None, (figure, page, file))):
        with files.disk_errors(path):
            files.require_free(path, overwrite=overwrite)
            if not path.absolute().parent.is_dir():
                raise manifold.NotFound(f"There is no folder {path.parent}. Make it first.")


def write_text(path: Path, text: str, *, overwrite: bool) -> None:
    """Write a file that the user named, atomically and in UTF-8."""
    from manifold import files

    with (
        files.disk_errors(path),
        files.write_new_file(files.local_path(path), overwrite=overwrite) as file,
    ):
        file.write(text.encode())


def choose_engine(
    *,
    model: str | None = None,
    adapter: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    url: str | None,
    captures: Path | None,
    exports: Path | None,
    path_map: list[str] | None = None,
    timeout: float | None = None,
    deposit_timeout: float | None = None,
) -> "Engine":
    """Connect to the engine at `url`, or load `model` here. Refuses a mix of their options."""
    timeouts = {"timeout": timeout, "deposit_timeout": deposit_timeout}
    given = {name: seconds for name, seconds in timeouts.items() if seconds is not None}
    if url is not None and not (adapter or device or dtype):
        return connect_engine(url, captures, exports, path_map, model=model, **given)
    if model is not None and not (url or captures or exports or path_map or given):
        return manifold.TorchEngine(model, adapter=adapter, device=device, dtype=dtype)
    if model is None and url is None:
        raise typer.BadParameter("Give --model NAME to run a model here, or --engine URL.")
    raise typer.BadParameter(
        "Give --model (with --adapter, --device, --dtype) to run a model here, or --engine (with "
        "--timeout, and for the patched vLLM --captures, --exports, --path-map, --deposit-timeout)."
    )


def connect_engine(
    url: str,
    captures: Path | None,
    exports: Path | None,
    path_map: list[str] | None = None,
    *,
    model: str | None = None,
    timeout: float = 600,
    deposit_timeout: float = 30,
) -> "manifold.VllmEngine":
    """Return a client of the engine at `url`. Each entry of `path_map` is `HERE=THERE`."""
    pairs = [entry.partition("=") for entry in path_map or []]
    if not all(here and there.startswith("/") for here, _, there in pairs):
        raise typer.BadParameter("--path-map takes HERE=THERE, where THERE is an absolute path.")
    return manifold.VllmEngine(
        url,
        captures,
        model=model,
        exports=exports,
        path_map={here: there for here, _, there in pairs},
        timeout=timeout,
        deposit_timeout=deposit_timeout,
    )
