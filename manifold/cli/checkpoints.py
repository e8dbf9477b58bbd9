"""`manifold checkpoint`, `compact` and `checkpoints`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

import manifold
from manifold.cli import options, terminal
from manifold.cli.session import Session, command
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.schemas.checkpoints import Checkpoint, ResumeReceipt

app = typer.Typer()

Turn = Annotated[str, typer.Argument(help="A State, a reply's id, or a turn such as chat#4.")]
Model = Annotated[str, typer.Option(help="A hub id or folder to run here.")]
Scope = Annotated[str | None, typer.Option(help="Only this scope's; '' for none.")]


@command(app)
def checkpoint(
    session: Session,
    ref: Turn,
    model: Model,
    scope: Scope = None,
    adapter: options.Adapter = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Save what a model needs to go on from a reply."""
    with session.open() as store:
        store.history(ref, scope=scope)  # A mistyped ref should not wait for a model to load.
        engine = manifold.TorchEngine(model, adapter=adapter, device=device, dtype=dtype)
        saved = store.checkpoint(engine, ref, scope=scope)
    session.show(saved, [f"Saved {describe(saved)}."])


@command(app)
def compact(
    session: Session,
    ref: Annotated[str, typer.Argument(help="As for `checkpoint`, or a compact one's name.")],
    model: Model,
    ratio: Annotated[float, typer.Option(help="How many times smaller.")] = 8,
    name: Annotated[str | None, typer.Option(help="What to resume it by.")] = None,
    scope: Scope = None,
    adapter: options.Adapter = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Save a smaller checkpoint, which is lossy."""
    with session.open() as store:
        store.history(ref, scope=scope)
        engine = manifold.TorchEngine(model, adapter=adapter, device=device, dtype=dtype)
        saved = store.compact(engine, ref, ratio, name, scope=scope)
    session.show(saved, [f"Saved {describe(saved)}."])


@command(app)
def checkpoints(
    session: Session,
    ref: Annotated[str | None, typer.Argument(help="Only this one, or this reply's.")] = None,
    scope: Scope = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the one of REF.")] = False,
) -> None:
    """List checkpoints with their sizes, or remove one."""
    from manifold.schemas.checkpoints import CheckpointList

    if not remove:
        listed = session.open().checkpoints(ref, scope=scope)
        session.show(CheckpointList(checkpoints=listed), _lines(listed))
    elif ref is None:
        raise typer.BadParameter("--remove needs a REF.")
    else:
        removed = session.open().remove_checkpoint(ref, scope=scope)
        session.show(removed, [f"Removed {describe(removed)}."])


def describe(saved: "Checkpoint") -> str:
    return (
        f"the {saved.kind} checkpoint {saved} of {saved.turn}: {counted(saved.tokens, 'token')}, "
        f"{_size(saved.size)} of its own"
    )


def describe_receipt(receipt: "ResumeReceipt") -> str:
    kind = "exact" if receipt.method == "checkpoint" else receipt.method
    text = (
        f"from the {kind} checkpoint {receipt.checkpoint[:8]}"
        if receipt.checkpoint
        else "by replay"
    )
    if receipt.read_tokens is not None:
        total = receipt.read_tokens + receipt.reused_tokens
        text += f", reading {receipt.read_tokens:,} of {counted(total, 'token')}"
    return f"{text} ({receipt.reason})" if receipt.reason else text


def _lines(listed: list["Checkpoint"]) -> Iterator[str]:
    header = ("id", "name", "kind", "turn", "scope", "model", "tokens", "own size", "with parents")
    rows = [
        (c.id[:8], c.name, c.kind, c.turn, c.scope, c.model, c.tokens, *_sizes(c)) for c in listed
    ]
    if rows:
        yield from terminal.table([header, *rows], right=(6, 7, 8))
    yield f"{counted(len(listed), 'checkpoint')}."


def _sizes(saved: "Checkpoint") -> tuple[str, str]:
    return _size(saved.size), _size(saved.total_size)


def _size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)
