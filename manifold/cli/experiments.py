"""`manifold experiment`: run an experiment, report on it and rate its replies."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import manifold
from manifold.cli import options, terminal
from manifold.cli.options import HtmlFile, Overwrite
from manifold.cli.session import Session, command
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.lab.experiments.records import ExperimentReport

app = typer.Typer(help="Run mounts against their controls.", no_args_is_help=True)

_UNVERIFIED_SHOWN = 10

ExperimentRef = Annotated[str, typer.Argument(help="Its title, or the start of its hash.")]


@command(app)
def run(
    session: Session,
    file: Annotated[Path, typer.Argument(help="The experiment, in TOML.")],
    page: HtmlFile = None,
    overwrite: Overwrite = False,
    device: options.Device = None,
    engine: options.OptionalEngineUrl = None,
    captures: options.OptionalCaptures = None,
    exports: options.Exports = None,
    path_map: options.PathMap = None,
) -> None:
    """Freeze an experiment and run it. If it was interrupted, go on.

    `manifold.experiments.run` lists the keys of the file. Exits 1 if any mount is unverified.
    """
    from manifold.lab.experiments import design_file, planning

    design = design_file.read(file)
    options.require_writable(page=page, overwrite=overwrite)
    if engine or captures or exports or path_map:
        runner = options.choose_engine(
            device=device, url=engine, captures=captures, exports=exports, path_map=path_map
        )
    else:
        runner = planning.load_engine(design, device)
    with session.open(create=True) as store, terminal.progress("Running") as progress:
        try:
            result = manifold.experiments.run(
                store, file, runner, notify=terminal.warn, progress=progress
            )
        except KeyboardInterrupt:
            terminal.warn("Stopped. The finished items are kept; run the file again to go on.")
            raise
    _show(session, result, page, overwrite)


@command(app)
def report(
    session: Session, ref: ExperimentRef, page: HtmlFile = None, overwrite: Overwrite = False
) -> None:
    """Report on an experiment again, with any ratings."""
    _show(session, manifold.experiments.report(session.open(), ref), page, overwrite)


@command(app)
def ls(session: Session) -> None:
    """List the store's experiments."""
    from manifold.lab.experiments.records import ExperimentList

    experiments = manifold.experiments.ls(session.open())
    rows = [
        (e.hash[:8], e.title, f"{e.frozen_at:%Y-%m-%d %H:%M}", f"{e.items_done:,} of {e.items:,}")
        for e in experiments
    ]
    lines = terminal.table([("hash", "title", "frozen (UTC)", "items done"), *rows]) if rows else ()
    session.show(
        ExperimentList(experiments=experiments),
        [*lines, f"{counted(len(experiments), 'experiment')}."],
    )


@command(app)
def rm(session: Session, ref: ExperimentRef) -> None:
    """Remove the States that an experiment made. Its plan and report stay."""
    from manifold.schemas.responses import Count

    count = manifold.experiments.remove(session.open(), ref)
    line = f"Removed {counted(count, 'State')}. The plan and the report stay on record."
    session.show(Count(count=count), [line])


@command(app)
def blind(
    session: Session,
    ref: ExperimentRef,
    output: Annotated[Path, typer.Option("-o", "--output", help="The CSV file to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Write the replies to a sheet for rating, without their arms."""
    from manifold.schemas.responses import Written

    # The byte order mark tells a spreadsheet that the file is UTF-8.
    sheet = "\ufeff" + manifold.experiments.blind(session.open(), ref)
    options.write_text(output, sheet, overwrite=overwrite)
    session.show(Written(path=str(output)), [f"Wrote {output}. Fill in its `rating` column."])


@command(app)
def rate(
    session: Session,
    ref: ExperimentRef,
    sheet: Annotated[Path, typer.Argument(help="The sheet, filled in.")],
    rater: Annotated[str, typer.Option(help="Several raters' ratings are averaged.")] = "rater",
) -> None:
    """Read ratings back."""
    from manifold.schemas.responses import Count

    count = manifold.experiments.rate(session.open(), ref, sheet, rater)
    session.show(Count(count=count), [f"Read {counted(count, 'rating')}."])


def _show(session: Session, report: "ExperimentReport", page: Path | None, overwrite: bool) -> None:
    if page:
        options.write_text(page, manifold.experiments.html(report), overwrite=overwrite)
    session.show(report, [*_report_lines(report), *([f"Wrote {page}."] if page else ())])
    raise typer.Exit(1 if report.unverified else 0)


def _report_lines(report: "ExperimentReport") -> Iterator[str]:
    from manifold.lab.experiments import rendering

    def table(rows: list[list[str]]) -> Iterator[str]:
        return (f"  {line}" for line in terminal.table(rows, right=range(1, len(rows[0]))))

    experiment = report.experiment
    items = counted(experiment.items_done, "item")
    yield f"{experiment.title} ({experiment.hash[:8]}): {report.model}, {items}"
    yield from ("", *map(str, report.findings), *rendering.caveats(report))
    for each in report.settings:
        yield from ("", f"{each.label.capitalize()}; mean rows {each.rows:.3g}")
        own = each.findings if len(report.settings) > 1 else []
        yield from (f"  {finding}" for finding in (*own, *each.controls))
        yield ""
        yield from table(
            rendering.arm_rows(report, [*each.arms, report.baselines[0]], each.effects)
        )
    yield from ("", "With nothing mounted")
    yield from table(rendering.arm_rows(report, report.baselines, []))
    yield from terminal.glossary(rendering.glossary(report))
    for trial in report.unverified[:_UNVERIFIED_SHOWN]:
        setting = report.settings[trial.setting or 0].label
        yield f"UNVERIFIED item {trial.item}, {trial.arm}, {setting}: {trial.unverified}"
    if report.unverified:
        yield f"{counted(len(report.unverified), 'unverified run')} left out; --json lists all."
