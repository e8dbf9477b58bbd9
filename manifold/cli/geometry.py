"""`manifold geometry`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import manifold
from manifold.cli import geometry_tables as tables
from manifold.cli import options
from manifold.cli.options import FigureFile, Overwrite
from manifold.cli.session import Session, command
from manifold.schemas.literals import Policy, Site

if TYPE_CHECKING:
    from manifold.lab.geometry.records import AnalysisResult

app = typer.Typer(help="Measure the shape of a model's States.", no_args_is_help=True)

Selection = Annotated[
    list[str] | None, typer.Argument(help="Refs and patterns. Default: the whole space.")
]
Model = Annotated[str | None, typer.Option(help="Needed if several fit.")]
Layer = Annotated[int | None, typer.Option(help="Needed if several fit.")]
OnlySite = Annotated[Site | None, typer.Option(help="Default: residual, if there is one.")]
OnlyPolicy = Annotated[Policy | None, typer.Option(help="Only these States; `all` is traces.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same result.")]


@command(app, slow="Reading the States...")
def divergence(
    session: Session,
    model: Model = None,
    against: Annotated[str | None, typer.Option(help="The model to divide by.")] = None,
    stem: Annotated[
        list[str] | None,
        typer.Option(metavar="SELECTION", help="Take pairs within this. Repeat it to pool stems."),
    ] = None,
    layers: Annotated[str | None, typer.Option(help="Such as 0,8,16. Default: all.")] = None,
    site: OnlySite = None,
    policy: OnlyPolicy = None,
    seed: Seed = 0,
    output: FigureFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure how far apart prompts lie at each layer.

    That is their mean pairwise cosine distance, and its ratio between two models.
    """
    only = None if layers is None else options.parse_numbers(layers)
    if layers is not None and only is None:
        raise typer.BadParameter("--layers takes numbers such as 0,8,16.")
    options.require_writable(figure=output, overwrite=overwrite)
    result = manifold.geometry.divergence(
        session.open(), model, against, stems=stem, layers=only, site=site, policy=policy, seed=seed
    )
    _show(session, result, tables.divergence(result), output, overwrite)


@command(app, slow="Projecting the traces. UMAP first compiles itself, which takes a while...")
def trajectories(
    session: Session,
    selection: Selection = None,
    model: Model = None,
    layer: Layer = None,
    site: OnlySite = None,
    group: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SELECTION", help="A group that you expect. Give two or more."),
    ] = None,
    method: Annotated[Literal["pca", "umap"], typer.Option(help="For the figure.")] = "pca",
    seed: Seed = 0,
    output: FigureFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw a space's traces as curves, and test for basins."""
    from manifold.lab.geometry.records import parse_groups

    options.require_writable(figure=output, overwrite=overwrite)
    result = manifold.geometry.trajectories(
        session.open(),
        selection,
        model=model,
        layer=layer,
        site=site,
        groups=parse_groups(group or []),
        method=method,
        seed=seed,
    )
    _show(session, result, tables.trajectories(result), output, overwrite)


@command(app, slow="Finding each point's neighbours...")
def dimension(
    session: Session,
    selection: Selection = None,
    model: Model = None,
    layer: Layer = None,
    site: OnlySite = None,
    policy: OnlyPolicy = None,
    k: Annotated[int, typer.Option("-k", help="The neighbours behind each estimate.")] = 20,
    seed: Seed = 0,
    output: FigureFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Estimate each point's local intrinsic dimension."""
    options.require_writable(figure=output, overwrite=overwrite)
    result = manifold.geometry.dimension(
        session.open(),
        selection,
        model=model,
        layer=layer,
        site=site,
        policy=policy,
        k=k,
        seed=seed,
    )
    _show(session, result, tables.dimension(result), output, overwrite)


@command(app, slow="Reading the States...")
def health(
    session: Session,
    selection: Selection = None,
    model: Model = None,
    layer: Layer = None,
    site: OnlySite = None,
    policy: OnlyPolicy = None,
    output: FigureFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Check a space's norms, outliers, cosines and duplicates."""
    options.require_writable(figure=output, overwrite=overwrite)
    result = manifold.geometry.health(
        session.open(), selection, model=model, layer=layer, site=site, policy=policy
    )
    _show(session, result, tables.health(result), output, overwrite)


def _show(
    session: Session,
    result: "AnalysisResult",
    lines: Iterable[str],
    output: Path | None,
    overwrite: bool,
) -> None:
    from manifold.lab import figures

    if output:
        figures.save(manifold.geometry.figure(result), output, overwrite=overwrite)
    session.show(result, [*lines, *([f"Wrote {output}."] if output else [])])
