"""The `manifold geometry` commands that analyse stored States. `studies` has the others."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import manifold
from manifold.cli import options, terminal
from manifold.cli.options import FigureFile, Overwrite
from manifold.cli.session import Session, command
from manifold.schemas.literals import Policy, Site
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.lab.geometry import records

app = typer.Typer(help="Measure the shape of a model's States.", no_args_is_help=True)

_OUTLIERS_SHOWN = 10

Selection = Annotated[
    list[str] | None, typer.Argument(help="Refs and patterns. Default: the whole space.")
]
Model = Annotated[str | None, typer.Option(help="Needed if several fit.")]
Layer = Annotated[int | None, typer.Option(help="Needed if several fit.")]
SiteFilter = Annotated[Site | None, typer.Option(help="Default: residual, if there is one.")]
PolicyFilter = Annotated[Policy | None, typer.Option(help="Only these States; `all` is traces.")]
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
    site: SiteFilter = None,
    policy: PolicyFilter = None,
    where: options.Where = None,
    seed: Seed = 0,
    output: FigureFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure how far apart prompts lie at each layer.

    That is their mean pairwise cosine distance, and its ratio between two models.
    """
    from manifold.lab.geometry import operations

    only = options.parse_layers(layers, "--layers takes numbers such as 0,8,16.")
    options.require_writable(figure=output, overwrite=overwrite)
    result = session.open().backend.call(
        operations.divergence, model, against, stem, only, site, policy, seed, where
    )
    _show(session, result, _divergence_lines(result), output, overwrite)


@command(app, slow="Projecting the traces. UMAP first compiles itself, which takes a while...")
def trajectories(
    session: Session,
    selection: Selection = None,
    model: Model = None,
    layer: Layer = None,
    site: SiteFilter = None,
    where: options.Where = None,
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
    from manifold.lab.geometry import operations

    options.require_writable(figure=output, overwrite=overwrite)
    result = session.open().backend.call(
        operations.trajectories, selection, model, layer, site, group, method, seed, where
    )
    _show(session, result, _trajectories_lines(result), output, overwrite)


@command(app, slow="Finding each point's neighbours...")
def dimension(
    session: Session,
    selection: Selection = None,
    model: Model = None,
    layer: Layer = None,
    site: SiteFilter = None,
    policy: PolicyFilter = None,
    where: options.Where = None,
    k: Annotated[int, typer.Option("-k", help="The neighbours behind each estimate.")] = 20,
    seed: Seed = 0,
    output: FigureFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Estimate each point's local intrinsic dimension."""
    from manifold.lab.geometry import operations

    options.require_writable(figure=output, overwrite=overwrite)
    result = session.open().backend.call(
        operations.dimension, selection, model, layer, site, policy, k, seed, where
    )
    _show(session, result, _dimension_lines(result), output, overwrite)


@command(app, slow="Reading the States...")
def health(
    session: Session,
    selection: Selection = None,
    model: Model = None,
    layer: Layer = None,
    site: SiteFilter = None,
    policy: PolicyFilter = None,
    where: options.Where = None,
    output: FigureFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Check a space's norms, outliers, cosines and duplicates."""
    from manifold.lab.geometry import operations

    options.require_writable(figure=output, overwrite=overwrite)
    result = session.open().backend.call(
        operations.health, selection, model, layer, site, policy, where
    )
    _show(session, result, _health_lines(result), output, overwrite)


def _show(
    session: Session,
    result: "records.AnalysisResult",
    lines: Iterable[str],
    output: Path | None,
    overwrite: bool,
) -> None:
    """Print a result: the first of `lines`, its findings, the rest, and what its terms mean."""
    from manifold.lab import figures

    if output:
        figures.save(manifold.geometry.figure(result), output, overwrite=overwrite)
    title, *tables = lines
    said = [*map(str, result.findings), *result.caveats]
    report = [title, *said, "", *tables, *terminal.glossary(result.glossary)]
    session.show(result, [*report, *([f"Wrote {output}."] if output else [])])


def _divergence_lines(result: "records.Divergence") -> Iterator[str]:
    against = f" against {result.against}" if result.against else ""
    stems = counted(result.stems, "stem")
    yield f"{result.model}{against}: {result.site}, {result.policy}, {stems}"
    rows: list[Sequence[object]] = [
        [
            *(each.layer, each.states, _number(each.distance), _format_interval(each.interval)),
            *(
                _number(each.against_distance),
                _number(each.ratio),
                _format_interval(each.ratio_interval),
                _format_interval(each.simultaneous_interval),
            ),
        ]
        for each in result.layers
    ]
    header = ["layer", "States", "distance", "interval"]
    header += ["against", "ratio", "ratio interval", "joint interval"] if result.against else []
    yield from _table([row[: len(header)] for row in (header, *rows)], 0)


def _trajectories_lines(result: "records.Trajectories") -> Iterator[str]:
    from manifold.lab.geometry import rendering

    yield f"{rendering.describe_space(result)}: {counted(len(result.curves), 'trace')}"
    labels = map(
        rendering.shorten, rendering.strip_common_words([curve.label for curve in result.curves])
    )
    rows = [
        (c.state[:8], len(c.rows), None if c.basin is None else c.basin + 1, c.group, label)
        for c, label in zip(result.curves, labels, strict=True)
    ]
    lines = terminal.table([("id", "points", "basin", "group", "label"), *rows], right=(1, 2))
    yield from (f"  {line}" for line in lines)


def _dimension_lines(result: "records.Dimension") -> Iterator[str]:
    from manifold.lab.geometry import rendering

    points = counted(len(result.points) - result.duplicates, "distinct point")
    duplicates = counted(result.duplicates, "duplicate")
    yield f"{rendering.describe_space(result)}: {points} and {duplicates}, k = {result.k}"
    yield from _distribution_lines({"dimension": result.distribution})
    yield "--json has each point's."


def _health_lines(result: "records.SpaceHealth") -> Iterator[str]:
    from manifold.lab.geometry import rendering

    space = rendering.describe_space(result)
    yield f"{space}: {counted(result.states, 'State')}, {result.width:,} wide"
    yield from _distribution_lines(
        {"norm": result.norms, "cosine": result.background, "centred": result.centered_background}
    )
    rows = [
        [o.dimension, *map(_number, (o.mean, o.deviation, o.times_median)), f"{o.share:.1%}"]
        for o in result.outlier_dimensions[:_OUTLIERS_SHOWN]
    ]
    if rows:
        yield from _table([["dimension", "mean", "deviation", "times median", "share"], *rows], 0)
    duplicates = [" = ".join(each[:8] for each in ids[:3]) for ids in result.duplicate_groups]
    flagged = [f"{each.state[:8]} ({each.flag})" for each in result.flagged_states]
    large = [each[:8] for each in result.large_states]
    for title, examples in {"Large": large, "Duplicates": duplicates, "Flagged": flagged}.items():
        if examples:
            yield f"{title}, such as: {'; '.join(examples[:3])}"
    yield f"Attention-sink rows in traces: {result.sinks:,}"


def _distribution_lines(named: dict[str, "records.Distribution | None"]) -> Iterator[str]:
    rows = [
        [name, *map(_number, (d.minimum, d.p05, d.median, d.p95, d.maximum, d.mean))]
        for name, d in named.items()
        if d
    ]
    return _table([["", "least", "5%", "median", "95%", "most", "mean"], *rows] if rows else [], 1)


def _table(rows: Sequence[Sequence[object]], label_columns: int) -> Iterator[str]:
    return (f"  {line}" for line in terminal.table(rows, right=range(label_columns, 8)))


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:#.4g}".rstrip(".") if value else "0"


def _format_interval(interval: tuple[float, float] | None) -> str | None:
    return interval and f"{interval[0]:#.3g} to {interval[1]:#.3g}"
