"""`manifold merge`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from manifold.cli import options, terminal
from manifold.cli.backup import EndpointUrl
from manifold.cli.ingest import open_target
from manifold.cli.session import Session, command
from manifold.errors import InvalidInput
from manifold.validation import counted, quoted

if TYPE_CHECKING:
    from manifold.schemas.merge import MergeNotice, MergeReport

app = typer.Typer()

_LINES_SHOWN = 20


@command(app)
def merge(
    session: Session,
    source: Annotated[str, typer.Argument(help="A store's folder, a server's URL, or a backup.")],
    selection: Annotated[
        list[str] | None, typer.Argument(help="Refs and patterns in the source. Default: all.")
    ] = None,
    where: options.Where = None,
    ancestor_text: Annotated[
        bool,
        typer.Option(
            "--ancestor-text", help="Also bring the text of what the selection was made from."
        ),
    ] = False,
    as_model: Annotated[
        list[str] | None,
        typer.Option(metavar="THEIRS=OURS", help="The name here of a model of the source."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would come, and store nothing.")
    ] = False,
    source_key: Annotated[
        str | None,
        typer.Option(envvar="MANIFOLD_SOURCE_KEY", help="The key or read key of a source server."),
    ] = None,
    endpoint_url: EndpointUrl = None,
) -> None:
    """Bring in another store's States, with their text and lineage.

    It only adds, and is safe to repeat. Whatever clashes stays as it is here, the rest comes, and
    the command exits with 1.
    """
    models = dict(map(_model_pair, as_model or []))
    writes = not dry_run and ("://" in source or Path(source).expanduser().exists())
    with open_target(session, create=writes) as store, terminal.progress("Merging") as progress:
        report = store.merge(
            source,
            selection or None,
            where=where,
            ancestor_text=ancestor_text,
            as_model=models,
            dry_run=dry_run,
            api_key=source_key,
            endpoint_url=endpoint_url,
            progress=progress,
        )
    session.show(report, _lines(report))
    raise typer.Exit(0 if report.ok else 1)


def _model_pair(text: str) -> tuple[str, str]:
    theirs, _, ours = text.partition("=")
    if not (theirs and ours):
        raise InvalidInput(f"--as-model takes THEIRS=OURS, as in gpt2=my-gpt2, not {quoted(text)}.")
    return theirs, ours


def _lines(report: "MergeReport") -> Iterator[str]:
    from manifold.schemas.states import short_label

    what = counted(report.states, "State")
    if all(note.code != "unchecked" for note in report.notes):  # Else those were not counted.
        what += f", {counted(report.turns, 'turn')} and {counted(report.receipts, 'receipt')}"
    yield f"{'Would merge' if report.dry_run else 'Merged'} {what}."
    if report.present:
        gained = f", of which {report.updated:,} gained a name, text, labels or an edge"
        yield f"Here already: {counted(report.present, 'State')}{gained if report.updated else ''}."
    if report.removed:
        yield f"Left out, as removed or erased here: {counted(report.removed, 'State')}."
    if ancestors := report.ancestors:
        how = (
            "with their text"
            if ancestors[0].has_text
            else "whose text comes only with --ancestor-text"
        )
        yield f"Ancestors outside the selection's own line, {how}:"
        yield from _first(
            [
                f"  {short_label(each.id, each.name)}, by a {each.via} edge"
                + ", a memory trace, which stays behind" * (not each.comes)
                for each in ancestors
            ]
        )
    yield from _notices("CLASH", report.clashes)
    yield from _notices("DAMAGED", report.damaged)
    yield from _notices("note", report.notes)
    if report.left_behind:
        kinds = ", ".join(f"{kind} ({count:,})" for kind, count in report.left_behind.items())
        yield f"The source also has these, which a merge does not bring: {kinds}."


def _notices(heading: str, notices: "list[MergeNotice]") -> list[str]:
    return _first([f"{heading} {each.subject}: {each.reason}" for each in notices])


def _first(lines: list[str]) -> list[str]:
    if (more := len(lines) - _LINES_SHOWN) > 0:
        return [*lines[:_LINES_SHOWN], f"  and {more:,} more, which --json lists"]
    return lines
