"""`manifold verify`: check the store for damage, and repair it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from manifold.cli import terminal
from manifold.cli.session import Session, command
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.schemas.health import Fault, Verification

app = typer.Typer()


@command(app)
def verify(
    session: Session,
    repair: Annotated[
        bool, typer.Option("--repair", help="Mend from old table files, the cache or the backup.")
    ] = False,
    accept: Annotated[
        bool,
        typer.Option(
            "--accept",
            help="Repair, then keep each damaged catalog row as it reads, or drop it if malformed. "
            "A State whose row is dropped leaves the store.",
        ),
    ] = False,
    backup: Annotated[
        bool, typer.Option("--backup", help="Also read every byte of the backup's newest snapshot.")
    ] = False,
) -> None:
    """Read everything, and name each damaged State, row or file.

    It exits with 1 if damage remains. Writers go on during a check, and wait during a repair, which
    needs free disk for three copies of the catalog and one of a damaged table.
    """
    with terminal.progress("Verifying") as progress:
        store = session.open()
        report = store.verify(repair=repair, accept=accept, backup=backup, progress=progress)
    session.show(report, _report_lines(report, repair=repair or accept))
    raise typer.Exit(0 if report.is_sound else 1)


def _report_lines(report: "Verification", *, repair: bool) -> Iterator[str]:
    for fault in report.mended:
        source = f" from the {fault.mended_from}" if fault.mended_from else ""
        what = f"row {fault.row}" if fault.row else _subject(fault) or fault.file
        yield f"Mended {what}{source}."
    for fault in report.damaged:
        yield f"DAMAGED {' in '.join(filter(None, (_subject(fault), fault.file)))}: {fault.problem}"
    yield from report.notes
    verdict = "all is sound" if report.is_sound else counted(len(report.damaged), "fault")
    advice = " Try --repair." if report.damaged and not repair else ""
    others = f" and {counted(report.checkpoints, 'checkpoint')}" if report.checkpoints else ""
    yield f"Read {counted(report.states, 'State')}{others}: {verdict}.{advice}"


def _subject(fault: "Fault") -> str | None:
    return f"checkpoint {fault.checkpoint}" if fault.checkpoint else fault.state
