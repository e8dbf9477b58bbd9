"""What the geometry commands print."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from manifold.cli import terminal
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.lab.geometry import records

_SHOWN = 10


def divergence(found: "records.Divergence") -> Iterator[str]:
    from manifold.lab.geometry import captions

    against = f" against {found.against}" if found.against else ""
    yield f"{found.model}{against}: {found.site}, {found.policy}, {counted(found.stems, 'stem')}"
    rows: list[Sequence[object]] = [
        [
            *(each.layer, each.states, _number(each.distance), _span(each.interval)),
            *(_number(each.against_distance), _number(each.ratio), _span(each.ratio_interval)),
        ]
        for each in found.layers
    ]
    rows.insert(0, ["layer", "States", "distance", "interval", "against", "ratio", "interval"])
    yield from _table([row[: 7 if found.against else 4] for row in rows], 0)
    yield captions.draws(found)
    yield from [captions.bands(found)] if found.against else []
    yield from found.warnings


def trajectories(found: "records.Trajectories") -> Iterator[str]:
    from manifold.lab.geometry import captions

    yield f"{captions.space(found)}: {counted(len(found.curves), 'trace')}"
    labels = map(
        captions.shorten, captions.strip_common_words([curve.label for curve in found.curves])
    )
    rows = [
        (c.state[:8], len(c.rows), None if c.basin is None else c.basin + 1, c.group, label)
        for c, label in zip(found.curves, labels, strict=True)
    ]
    lines = terminal.table([("id", "points", "basin", "group", "label"), *rows], right=(1, 2))
    yield from (f"  {line}" for line in lines)
    yield from (f"{line}." for line in captions.basins(found))
    yield from _sinks(found.sinks)
    yield from found.warnings


def dimension(found: "records.Dimension") -> Iterator[str]:
    from manifold.lab.geometry import captions

    points = counted(found.distribution.count, "distinct point")
    duplicates = counted(found.duplicates, "duplicate")
    yield f"{captions.space(found)}: {points} and {duplicates}, k = {found.k}"
    yield from _distributions({"dimension": found.distribution})
    yield "Above about 10, it reads low. --json has each point's."
    yield from _sinks(found.sinks)
    yield from found.warnings


def health(found: "records.SpaceHealth") -> Iterator[str]:
    from manifold.lab.geometry import captions

    yield f"{captions.space(found)}: {counted(found.states, 'State')}, {found.width:,} wide"
    yield from _distributions(
        {"norm": found.norms, "cosine": found.background, "centred": found.centered_background}
    )
    share = f", with {found.outlier_share:.1%} of the squared norm" if found.outliers else ""
    yield f"{counted(found.outliers, 'outlier dimension')}{share}."
    rows = [
        [o.dimension, *map(_number, (o.mean, o.deviation, o.times_median)), f"{o.share:.1%}"]
        for o in found.outlier_dimensions[:_SHOWN]
    ]
    if rows:
        yield from _table([["dimension", "mean", "deviation", "times median", "share"], *rows], 0)
    twins = [" = ".join(each[:8] for each in ids[:3]) for ids in found.duplicate_groups]
    flagged = [f"{each.state[:8]} ({each.flag})" for each in found.flagged_states]
    yield _some("Duplicates", found.duplicates, twins)
    yield _some("Flagged", found.flagged, flagged)
    yield _some("Over ten times the median norm", found.large, [s[:8] for s in found.large_states])
    yield f"Attention-sink rows in traces: {found.sinks:,}"
    yield from found.warnings


def _distributions(named: dict[str, "records.Distribution | None"]) -> Iterator[str]:
    rows = [
        [name, *map(_number, (d.minimum, d.p05, d.median, d.p95, d.maximum, d.mean))]
        for name, d in named.items()
        if d
    ]
    return _table([["", "least", "5%", "median", "95%", "most", "mean"], *rows] if rows else [], 1)


def _table(rows: Sequence[Sequence[object]], labels: int) -> Iterator[str]:
    return (f"  {line}" for line in terminal.table(rows, right=range(labels, 7)))


def _some(title: str, count: int, examples: list[str]) -> str:
    return f"{title}: {count:,}" + (f", such as {'; '.join(examples[:3])}" if examples else "")


def _sinks(count: int) -> list[str]:
    return [f"Left out {counted(count, 'attention-sink row')}."] if count else []


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:#.4g}".rstrip(".") if value else "0"


def _span(interval: tuple[float, float] | None) -> str | None:
    return interval and f"{interval[0]:#.3g} to {interval[1]:#.3g}"
