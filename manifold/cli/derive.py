"""`manifold derive`: make a State from others."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from manifold.cli import options, terminal
from manifold.cli.session import RefArgument, Session, command
from manifold.schemas.literals import Reduction
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.schemas.recipes import Derived

app = typer.Typer(help="Make a State from others, which become its parents.", no_args_is_help=True)

_SELECTION_HELP = "Refs, or patterns such as conversation/happy*@12."

Name = Annotated[str | None, typer.Option(help="For the new State.")]
SkipSinks = Annotated[
    bool | None,
    typer.Option(
        "--skip-sinks/--keep-sinks",
        help="By default a mean leaves out each trace's attention sinks. Also skip rows that are "
        "outsized among all the inputs, or keep every row.",
    ),
]


@command(app)
def reduce(
    session: Session,
    trace: RefArgument,
    to: Annotated[Reduction, typer.Option(help="Which row.")] = "mean",
    skip_sinks: SkipSinks = None,
    name: Name = None,
) -> None:
    """One row for a trace."""
    _show(session, session.open().derive.reduce(trace, to, skip_sinks=skip_sinks, name=name))


@command(app, "slice")
def slice_(
    session: Session,
    trace: RefArgument,
    rows: Annotated[str, typer.Option(help="Such as 3, 0,2 or -10:.")],
    name: Name = None,
) -> None:
    """Some rows of a trace."""
    _show(session, session.open().derive.slice(trace, options.parse_rows(rows), name=name))


@command(app)
def mean(
    session: Session,
    states: Annotated[list[str] | None, typer.Argument(help=_SELECTION_HELP)] = None,
    where: options.Where = None,
    skip_sinks: SkipSinks = None,
    name: Name = None,
) -> None:
    """The mean of many States."""
    _show(
        session,
        session.open().derive.mean(states or None, where=where, skip_sinks=skip_sinks, name=name),
    )


@command(app)
def difference(
    session: Session,
    plus: Annotated[list[str], typer.Option(help=f"{_SELECTION_HELP} Repeatable.")],
    minus: Annotated[list[str], typer.Option(help="Likewise.")],
    where: options.Where = None,
    skip_sinks: SkipSinks = None,
    name: Name = None,
) -> None:
    """One mean less another, tested on inputs that are held out."""
    derive = session.open().derive
    _show(session, derive.difference(plus, minus, where=where, skip_sinks=skip_sinks, name=name))


@command(app, "sum")
def sum_(
    session: Session,
    terms: Annotated[list[str], typer.Argument(metavar="REF=WEIGHT...", help="Such as Calm=-0.5.")],
    name: Name = None,
) -> None:
    """A weighted sum."""
    try:
        weights = [(ref, float(weight)) for ref, weight in (t.rsplit("=", 1) for t in terms)]
    except ValueError:
        raise typer.BadParameter("Write each term as REF=WEIGHT, such as Calm=-0.5.") from None
    _show(session, session.open().derive.sum(weights, name=name))


@command(app)
def normalize(
    session: Session,
    ref: RefArgument,
    norm: Annotated[float, typer.Option(help="The length of each row.")] = 1.0,
    name: Name = None,
) -> None:
    """A State at another length."""
    _show(session, session.open().derive.normalize(ref, norm, name=name))


@command(app, "project-out")
def project_out(
    session: Session,
    ref: RefArgument,
    directions: Annotated[list[str], typer.Argument(help=_SELECTION_HELP)],
    where: options.Where = None,
    name: Name = None,
) -> None:
    """A State without its part along some directions."""
    _show(session, session.open().derive.project_out(ref, directions, where=where, name=name))


def _show(session: Session, derived: "Derived") -> None:
    from manifold.schemas.findings import unsaid

    session.show(derived, _derived_lines(derived))
    for warning in unsaid(derived.warnings, derived.findings):
        terminal.warn(warning)


def _derived_lines(derived: "Derived") -> Iterator[str]:
    shape = f"[{derived.rows}, {derived.width}]"
    yield f"Derived {derived} in {derived.space}: {shape} {derived.dtype}."
    if derived.rows_left_out:
        yield f"Left out {counted(derived.rows_left_out, 'sink row')}."
    yield from map(str, derived.findings)
