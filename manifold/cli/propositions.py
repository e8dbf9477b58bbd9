"""`manifold propositions`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import manifold
from manifold.cli.session import Session, command
from manifold.validation import counted

app = typer.Typer(help="Export, import and re-extract propositions.", no_args_is_help=True)


@command(app)
def export(
    session: Session,
    conversation: Annotated[str | None, typer.Option(help="Only this conversation.")] = None,
) -> None:
    """Print the stored propositions as JSON Lines."""
    from manifold.schemas.responses import PropositionList

    found = session.open().propositions(conversation)
    lines = (json.dumps(proposition.model_dump()) for proposition in found)
    session.show(PropositionList(propositions=found), lines)


@command(app, "import")
def import_file(
    session: Session, file: Annotated[Path, typer.Argument(help="JSON Lines, as exported.")]
) -> None:
    """Replace the propositions of the turns that a file names."""
    from manifold.schemas.responses import Count

    try:
        count = session.open().import_propositions(file)
    except manifold.InvalidInput as error:
        raise type(error)(f"{file}: {error}") from None
    session.show(Count(count=count), [f"Imported {counted(count, 'proposition')}."])


@command(app, slow="Extracting; this takes about a minute for 100,000 turns...")
def extract(
    session: Session,
    replace_imported: Annotated[
        bool, typer.Option("--replace-imported", help="Even where they were imported.")
    ] = False,
) -> None:
    """Extract every turn's propositions again."""
    from manifold.schemas.responses import Count

    count = session.open().extract_again(replace_imported=replace_imported)
    session.show(Count(count=count), [f"Indexed {counted(count, 'turn')}."])
