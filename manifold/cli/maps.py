"""`manifold map`: fit linear maps between spaces, and apply them."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import manifold
from manifold.cli import options, terminal
from manifold.cli.options import FigureFile, Overwrite
from manifold.cli.session import Session, command
from manifold.schemas.literals import MapMethod, MapReduction
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.lab.maps.records import Map
    from manifold.store import BaseStore

app = typer.Typer(help="Carry States from one space to another.", no_args_is_help=True)

_PAIRING_WORDS = {"text": "by their text", "order": "in order", "list": "as listed"}
_GLOSSARY = {
    "R²": "1 less the squared error over that of the training mean. 1 is perfect.",
    "top-1": "The share of predictions that lie nearest to their own held-out target.",
    "p": "The chance of so large a lead over this baseline if the map were no better.",
    "training mean": "Always predicting the mean of the training targets.",
    "shuffled pairs": "The same fit, to training pairs that were shuffled.",
}

MapRef = Annotated[str, typer.Argument(help="The map's name, or 8 or more digits of its id.")]


@command(app, slow="Fitting the map and its baselines.")
def fit(
    session: Session,
    source: Annotated[str | None, typer.Argument(help="A pattern, such as model/org/a@6.")] = None,
    target: Annotated[str | None, typer.Argument(help="One for the other space.")] = None,
    pairs: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="In their place: CSV or JSON Lines of source,target,group."
        ),
    ] = None,
    where: options.Where = None,
    in_order: Annotated[
        bool, typer.Option("--in-order", help="Pair the patterns by place, and not by their text.")
    ] = False,
    method: Annotated[MapMethod, typer.Option(help="Procrustes only turns and scales.")] = "ridge",
    strength: Annotated[float | None, typer.Option(help="Default: cross-validated.")] = None,
    reduce: Annotated[
        MapReduction, typer.Option(help="Of a trace; `rest` is its mean after the first row.")
    ] = "mean",
    held_out: Annotated[
        float | None, typer.Option(help="A share of the pairs, or a number. Default: 0.2.")
    ] = None,
    held_out_group: Annotated[
        list[str] | None,
        typer.Option(metavar="GROUP", help="A group, conversation or session; may be repeated."),
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the split and the shuffles.")] = 0,
    name: Annotated[str | None, typer.Option(help="For the map.")] = None,
    output: FigureFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit a linear map on paired States. Test it on held-out conversations.

    A map that does not pass is kept, but cannot be applied, and the command exits 1.
    """
    if held_out_group and held_out is not None:
        raise typer.BadParameter("Give --held-out or --held-out-group, not both.")
    options.require_writable(figure=output, overwrite=overwrite)
    share = 0.2 if held_out is None else int(held_out) if held_out.is_integer() else held_out
    fitted = manifold.maps.fit(
        store := session.open(),
        source,
        target,
        where=where,
        pairs=pairs,
        in_order=in_order,
        method=method,
        strength=strength,
        reduce=reduce,
        held_out=held_out_group or share,
        seed=seed,
        name=name,
    )
    _show(session, store, fitted, output, overwrite)
    raise typer.Exit(0 if fitted.accepted else 1)


@command(app)
def apply(
    session: Session,
    ref: MapRef,
    states: Annotated[list[str], typer.Argument(help="Refs or patterns, of its source space.")],
    where: options.Where = None,
    name: Annotated[str | None, typer.Option(help="For the new State, if it is one.")] = None,
) -> None:
    """Store each State's image in the map's target space."""
    from manifold.lab.maps.records import MappedStateList

    mapped = manifold.maps.apply(session.open(), ref, states, where=where, name=name)
    lines = [f"{each.parent[:8]} -> {each}: {each.space}" for each in mapped]
    for warning, count in Counter(w for each in mapped for w in each.warnings).items():
        lines.append(warning if len(mapped) == 1 else f"For {counted(count, 'State')}: {warning}")
    session.show(MappedStateList(states=mapped), lines)


@command(app)
def report(
    session: Session, ref: MapRef, output: FigureFile = None, overwrite: Overwrite = False
) -> None:
    """Report on a map again."""
    store = session.open()
    _show(session, store, manifold.maps.get(store, ref), output, overwrite)


@command(app)
def ls(session: Session) -> None:
    """List the store's maps."""
    from manifold.lab.maps.records import MapList

    maps = manifold.maps.ls(session.open())
    rows = [
        (m, m.source.space, m.target.space, m.method, *_scores(m), "yes" if m.accepted else "no")
        for m in maps
    ]
    header = ("map", "from", "to", "method", "R²", "top-1", "accepted")
    lines = terminal.table([header, *rows], right=(4, 5)) if rows else ()
    session.show(MapList(maps=maps), [*lines, f"{counted(len(maps), 'map')}."])


@command(app)
def rm(session: Session, ref: MapRef) -> None:
    """Remove a map. The States that it made stay."""
    removed = manifold.maps.remove(session.open(), ref)
    session.show(removed, [f"Removed the map {removed}."])


def _show(
    session: Session, store: "BaseStore", fitted: "Map", output: Path | None, overwrite: bool
) -> None:
    from manifold.lab import figures

    if output:
        figures.save(manifold.maps.figure(store, fitted), output, overwrite=overwrite)
    session.show(fitted, _report_lines(fitted))


def _scores(fitted: "Map") -> tuple[str, str]:
    return f"{fitted.score.r2:.3f}", f"{fitted.score.top1:.3f}"


def _report_lines(fitted: "Map") -> Iterator[str]:
    strength = "" if fitted.strength is None else f", strength {fitted.strength:.2g}"
    yield f"Map {fitted}: {fitted.source.space} -> {fitted.target.space}"
    yield (
        f"{fitted.method.capitalize()}{strength}; paired {_PAIRING_WORDS[fitted.pairing]}, "
        f"and split by {fitted.unit}."
    )
    yield (
        f"Trained on {fitted.training.pairs:,} pairs in {fitted.training.groups:,} groups, and "
        f"scored on {fitted.held_out.pairs:,} in {fitted.held_out.groups:,}."
    )
    use = "It can be applied." if fitted.accepted else "It is kept, and cannot be applied."
    yield from ("", *map(str, fitted.findings), use, *fitted.warnings)
    r2, top1 = _scores(fitted)
    rows = [("", "R²", "p", "top-1", "p"), ("map", r2, "", top1, "")]
    for label, b in (("training mean", fitted.mean), ("shuffled pairs", fitted.shuffled)):
        rows.append((label, f"{b.r2:.3f}", f"{b.r2_p:.4f}", f"{b.top1:.3f}", f"{b.top1_p:.4f}"))
    yield from ("", *(f"  {line}" for line in terminal.table(rows, right=range(1, 5))))
    yield from terminal.glossary(_GLOSSARY)
