"""`manifold export`."""

from typing import Annotated

import typer

from manifold.cli import terminal
from manifold.cli.session import Session, command
from manifold.schemas.literals import Dtype, ExportFormat
from manifold.validation import counted

app = typer.Typer()


@command(app)
def export(
    session: Session,
    refs: Annotated[
        list[str], typer.Argument(metavar="REF...", help="Refs, or patterns such as model/*@12.")
    ],
    output: Annotated[
        str,
        typer.Option("--output", "-o", metavar="FILE", help="Or a folder, for sigcap files."),
    ],
    format: Annotated[
        ExportFormat | None, typer.Option(help="Default: what the suffix means.")
    ] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: one that loses no bits.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file that exists.")
    ] = False,
) -> None:
    """Write States for an engine, another tool or another store."""
    done = session.open().export(refs, output, format, dtype=dtype, overwrite=overwrite)
    kind = f"{done.format}, {done.dtype}" if done.dtype else done.format
    session.show(done, [f"Wrote {counted(len(done.states), 'State')} to {done.path} ({kind})."])
    for warning in done.warnings:
        terminal.warn(warning)
