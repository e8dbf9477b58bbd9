"""`manifold verify`: check the store for damage, and repair it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from manifold.cli import terminal
from manifold.cli.session import Session, command
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.schemas.health import Verification

app = typer.Typer()


@command(app)
def verify(
    session: Session,
    repair: Annotated[
        bool, typer.Option("--repair", help="Mend from old table files, the cache or the backup.")
    ] = False,
) -> None:
    """Read everything, and name each damaged State or file."""
    with terminal.progress("Verifying") as progress:
        report = session.open().verify(repair=repair, progress=progress)
    session.show(report, _report_lines(report, repair=repair))
    raise typer.Exit(0 if report.is_sound else 1)


def _report_lines(report: "Verification", *, repair: bool) -> Iterator[str]:
    from manifold.storage import layout

    for fault in report.mended:
        source = f" from the {fault.mended_from}" if fault.mended_from else ""
        yield f"Mended {fault.state or fault.file}{source}."
    for fault in report.damaged:
        yield f"DAMAGED {fault.state or fault.file}: {fault.problem}"
    yield from report.notes
    verdict = "all is sound" if report.is_sound else counted(len(report.damaged), "fault")
    may_mend = any(fault.file != layout.CATALOG for fault in report.damaged)
    advice = " Try --repair." if may_mend and not repair else ""
    yield f"Read {counted(report.states, 'State')}: {verdict}.{advice}"
