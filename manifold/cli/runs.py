"""`manifold capture` and `generate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import manifold
from manifold.cli import engine_options as engines
from manifold.cli import options, terminal
from manifold.cli.receipts import in_full
from manifold.cli.session import Session, command
from manifold.schemas.literals import CapturePolicy, CaptureSpan, MountMode
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.schemas.exchanges import Run

app = typer.Typer()

Layers = Annotated[
    str | None, typer.Option(help="To capture, such as 2, or 0,15,29, or all. Default: the last.")
]


@command(app)
def capture(
    session: Session,
    texts: Annotated[list[str] | None, typer.Argument(help="Prompts to read.")] = None,
    file: Annotated[Path | None, typer.Option(help="Or a text file, a prompt a line.")] = None,
    layers: Layers = None,
    policy: Annotated[CapturePolicy, typer.Option(help="Which of its tokens.")] = "last",
    name: Annotated[list[str] | None, typer.Option(help="One for each prompt.")] = None,
    model: engines.ModelName = None,
    adapter: engines.Adapter = None,
    device: engines.Device = None,
    dtype: engines.Dtype = None,
    engine: engines.OptionalUrl = None,
    captures: engines.OptionalCaptures = None,
    exports: engines.Exports = None,
    timeout: engines.RunTimeout = None,
    deposit_timeout: engines.DepositTimeout = None,
) -> None:
    """Have a model read prompts, and store their States."""
    from manifold.ingest import sources
    from manifold.schemas.responses import RunList

    if bool(texts) == bool(file):
        raise typer.BadParameter("Give either some TEXTS or --file.")
    prompts, chosen = texts or sources.read_prompts(file or ""), _layers(layers)
    local = {"adapter": adapter, "device": device, "dtype": dtype}
    runner = engines.either(
        model,
        local,
        engine,
        captures,
        exports,
        None,
        timeout=timeout,
        deposit_timeout=deposit_timeout,
    )
    with session.open(create=True) as store, terminal.progress("Capturing") as progress:
        runs = store.capture(runner, prompts, chosen, policy, names=name or None, progress=progress)
    lines = [f"{_states(run)}  {_excerpt(text)}" for run, text in zip(runs, prompts, strict=True)]
    total = counted(sum(len(run.states) for run in runs), "State")
    session.show(
        RunList(runs=runs), [*lines, f"Captured {total} from {counted(len(runs), 'prompt')}."]
    )
    _warn_of(runs)


@command(app)
def generate(
    session: Session,
    prompt: Annotated[str, typer.Argument(help="Raw text, unless --chat or --conversation.")],
    mount: Annotated[
        list[str] | None, typer.Option(metavar="REF", help="A State to mount; repeat to stack.")
    ] = None,
    mode: Annotated[
        MountMode | None, typer.Option(help="Default: add; for a prefix, replace.")
    ] = None,
    positions: Annotated[
        str | None,
        typer.Option(
            help="first (the default: the last prompt token), all, ordered, prefix, or 0,1,2."
        ),
    ] = None,
    alpha: Annotated[float | None, typer.Option(help="Default: 0.5 to add, 1 to replace.")] = None,
    mount_layer: Annotated[
        int | None, typer.Option(help="The layer to write. Default: the State's own.")
    ] = None,
    rows: Annotated[str | None, typer.Option(help="Of a trace, such as 3, 0,2 or -10:.")] = None,
    mount_adapter: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="One from `manifold adapter fit`.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send it as a user's message.")] = False,
    conversation: Annotated[str | None, typer.Option(help="Begin or go on with this chat.")] = None,
    parent: Annotated[
        str | None, typer.Option(metavar="REF", help="Record it as a parent.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="For the deepest new State.")] = None,
    layers: Layers = None,
    policy: Annotated[CapturePolicy | None, typer.Option(help="Default: last.")] = None,
    span: Annotated[CaptureSpan, typer.Option(help="What to capture over.")] = "reply",
    max_tokens: int = 64,
    min_tokens: int = 0,
    temperature: float = 0,
    top_p: float = 1,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="Text that ends the reply.")] = None,
    model: engines.ModelName = None,
    adapter: engines.Adapter = None,
    device: engines.Device = None,
    dtype: engines.Dtype = None,
    engine: engines.OptionalUrl = None,
    captures: engines.OptionalCaptures = None,
    exports: engines.Exports = None,
    path_map: engines.PathMap = None,
    timeout: engines.RunTimeout = None,
    deposit_timeout: engines.DepositTimeout = None,
) -> None:
    """Generate a reply, with States mounted or none, and record it."""
    if not mount and (mode, positions, alpha, mount_layer, rows) != (None,) * 5:
        raise typer.BadParameter(
            "--mode, --positions, --alpha, --mount-layer and --rows need a --mount."
        )
    placed: Any = options.parse_numbers(positions or "") or positions or "first"
    settings: dict[str, Any] = {
        "layer": mount_layer,
        "mode": mode,
        "alpha": alpha,
        "rows": None if rows is None else options.parse_rows(rows),
    }
    chosen = _layers(layers)
    # A mistyped ref should not wait for a model to load.
    sources = [session.open().get(ref) for ref in mount or []]
    fitted = [manifold.adapters.get(session.open(), ref) for ref in mount_adapter or []]
    local = {"adapter": adapter, "device": device, "dtype": dtype}
    runner = engines.either(
        model,
        local,
        engine,
        captures,
        exports,
        path_map,
        timeout=timeout,
        deposit_timeout=deposit_timeout,
    )
    with session.open(create=True) as store:
        run = store.generate(
            runner,
            [{"role": "user", "content": prompt}] if chat and not conversation else prompt,
            [*fitted, *(manifold.Mount(each, positions=placed, **settings) for each in sources)],
            conversation=conversation,
            parent=parent,
            name=name,
            layers=chosen,
            policy=policy,
            span=span,
            max_tokens=max_tokens,
            min_tokens=min_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            stop=stop or (),
        )
    session.show(run, run.text.split("\n"))
    if not session.as_json:  # Beside the reply, so that the reply alone can be piped.
        for receipt in run.receipts:
            terminal.warn(f"Mounted {in_full(receipt)}.")
        terminal.warn(f"Captured {_states(run)}.")
    _warn_of([run])


def _states(run: "Run") -> str:
    if not run.states:
        return "no State"
    others = f" and {len(run.states) - 1:,} more" if len(run.states) > 1 else ""
    return f"{run.states[-1]} at layer {run.states[-1].layer}{others}"


def _excerpt(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."


def _warn_of(runs: list["Run"]) -> None:
    for warning in dict.fromkeys(warning for run in runs for warning in run.warnings):
        terminal.warn(warning)


def _layers(text: str | None) -> Any:
    if text in (None, "last", "all"):
        return None if text == "last" else text
    if (numbers := options.parse_numbers(str(text))) is None:
        raise typer.BadParameter("--layers takes numbers such as 0,15,29, or all, or last.")
    return numbers
