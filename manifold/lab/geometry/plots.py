"""A figure for each finding, sized for a page's width."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from manifold import extras, validation
from manifold.errors import InvalidInput
from manifold.lab import figures
from manifold.lab.figures import COLOURS
from manifold.lab.geometry import captions
from manifold.lab.geometry.records import (
    AnalysisResult,
    Curve,
    Dimension,
    Distribution,
    Divergence,
    Lens,
    SpaceHealth,
    Study,
    Trajectories,
)
from manifold.lab.geometry.space_health import OUTLIER_RATIO
from manifold.schemas.tensors import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_GREY = "#666666"
_NAMED_CURVES = 20


def figure(found: AnalysisResult | Lens) -> "Figure":
    """A matplotlib Figure of what `divergence`, `trajectories`, `dimension` or `health` gave."""
    match found:
        case Divergence():
            return _divergence(found)
        case Trajectories():
            return _trajectories(found)
        case Dimension():
            return _dimension(found)
        case SpaceHealth():
            return _health(found)
        case Lens():
            return _lens(found)
    raise InvalidInput(f"{validation.quoted(found)} has no figure. Give what an analysis returned.")


def _divergence(found: Divergence) -> "Figure":
    drawn, panels = _panels(7.2 if found.against else 4.4, 3.1, 2 if found.against else 1)
    layers = [each.layer for each in found.layers]

    def column(field: str, width: int = 1) -> Array:
        values = [getattr(each, field) for each in found.layers]
        return np.array([np.full(width, np.nan if v is None else v) for v in values], float).T

    def line(axes: "Axes", field: str, colour: str) -> Any:
        marker = 3 if len(layers) < 40 else 1.5
        return axes.plot(layers, column(field)[0], "o-", color=colour, lw=1.2, ms=marker)[0]

    def shade(axes: "Axes", field: str, colour: str, alpha: float) -> Any:
        low, high = column(field, 2)
        if len(layers) == 1:
            return axes.vlines(layers, low, high, color=colour, alpha=alpha, lw=6)
        return axes.fill_between(layers, low, high, color=colour, alpha=alpha, lw=0)

    keys = []
    for name, side, colour in zip(
        (found.model, found.against), ("", "against_"), COLOURS[:2], strict=True
    ):
        if name:
            shade(panels[0], f"{side}interval", colour, 0.18)
            keys.append((line(panels[0], f"{side}distance", colour), name))
    panels[0].set(ylabel="Mean pairwise cosine distance", ylim=(0, None))
    _legend(panels[0], keys, loc="lower left", bbox_to_anchor=(0, 1))
    if found.against:
        right = panels[1]
        right.axhline(1, color=_GREY, lw=0.8, ls="--")
        keys = [
            (shade(right, "ratio_interval", "black", 0.22), "95%, each layer"),
            (shade(right, "simultaneous_interval", "black", 0.1), "95%, all layers at once"),
        ]
        line(right, "ratio", "black")
        bands = {
            f"{band.direction} 1": right.axvspan(
                band.first - 0.5,
                band.last + 0.5,
                color=COLOURS[2 if band.direction == "above" else 3],
                alpha=0.18,
                lw=0,
                zorder=0,
            )
            for band in found.bands
        }
        keys += [(span, label) for label, span in bands.items()]
        right.set(ylabel="Ratio, first model over second", xlim=panels[0].get_xlim())
        _ratio_scale(right, column("ratio")[0])
        _legend(right, keys, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    for axes in panels:
        axes.set_xlabel("Layer")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    return drawn


def _ratio_scale(axes: "Axes", ratios: Array) -> None:
    """Logarithmic, so that a half and a double look alike. One vast interval may run off it."""
    from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

    low, high = np.nanmin([1, *ratios]), np.nanmax([1, *ratios])
    lowest, highest = axes.dataLim.intervaly
    low, high = max(min(lowest, low) / 1.05, low / 3), min(max(highest, high) * 1.05, high * 3)
    axes.set_ylim(low, high)
    axes.set_yscale("log")
    if high / low < 7:
        ticks = MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(low, high)
    else:
        ticks = LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)).tick_values(low, high)
    inside = [tick for tick in ticks if low <= tick <= high]
    axes.set_yticks(inside, [f"{tick:g}" for tick in inside])
    axes.yaxis.set_minor_locator(NullLocator())


def _trajectories(found: Trajectories) -> "Figure":
    drawn, (axes,) = _panels(7.2, 4.4, 1)
    is_divided = bool(found.basins or found.group_separation)

    def part(curve: Curve) -> str | None:
        if found.group_separation:
            return curve.group
        return None if curve.basin is None else f"basin {curve.basin + 1}"

    parts = list(dict.fromkeys(filter(None, map(part, found.curves))))
    are_named = len(found.curves) <= _NAMED_CURVES
    keys, labels = {}, captions.strip_common_words([curve.label for curve in found.curves])
    for number, curve in enumerate(found.curves):
        own, (x, y) = part(curve), np.array(curve.points).T
        place = parts.index(own) if own else number
        colour = _GREY if is_divided and not own else COLOURS[place % len(COLOURS)]
        (line,) = axes.plot(x, y, color=colour, lw=0.8, alpha=0.7)
        axes.plot(x[0], y[0], "o", color=colour, mfc="white", ms=4, zorder=3)
        top, size = 4 + number, 10 if are_named else 5  # Each number stays with its own disc.
        axes.plot(x[-1], y[-1], "o", color=colour, mec="white", mew=0.5, ms=size, zorder=top)
        if are_named:
            look: dict[str, Any] = {"ha": "center", "va": "center_baseline", "size": 6}
            axes.text(x[-1], y[-1], str(number + 1), color="white", zorder=top + 0.5, **look)
            note = f" ({captions.shorten(own, 16)})" if own else ""
            keys[f"{number + 1}  {captions.shorten(labels[number], 40)}{note}"] = line
        elif own:
            keys[own] = line
    if keys:
        listed = [(line, label) for label, line in keys.items()][:_NAMED_CURVES]
        title = {"title": "○ first row    ● last row", "title_fontsize": 8, "alignment": "left"}
        _legend(axes, listed, loc="upper left", bbox_to_anchor=(1, 1), **title)
    if found.explained:
        first, second = found.explained
        axes.set(xlabel=f"PC 1 ({first:.0%} of variance)", ylabel=f"PC 2 ({second:.0%})")
        axes.set_aspect("equal", adjustable="datalim")
    else:
        name = found.method.upper()
        axes.set(xlabel=f"{name} 1", ylabel=f"{name} 2", xticks=[], yticks=[])
    _title(axes, captions.space(found), *captions.basins(found))
    return drawn


def _dimension(found: Dimension) -> "Figure":
    drawn, (axes,) = _panels(4.4, 3.1, 1)
    spread = found.distribution
    _histogram(axes, spread, COLOURS[0])
    median = axes.axvline(spread.median, color="black", lw=1, ls="--")
    _legend(axes, [(median, f"median {spread.median:.1f}")], loc="upper right")
    what = "Rows of traces" if found.policy == "all" else "States"
    axes.set(xlabel=f"Local intrinsic dimension (k = {found.k})", ylabel=what, xlim=(0, None))
    _title(axes, captions.space(found), f"{spread.count:,} distinct points, {found.width:,} wide")
    return drawn


def _health(found: SpaceHealth) -> "Figure":
    drawn, (norms, sizes, cosines) = _panels(7.2, 2.7, 3)
    norms.set(xlabel="Norm", ylabel="States")
    sizes.set(xlabel="Dimension", ylabel="Root mean square")
    cosines.set(xlabel="Cosine", ylabel="Density of pairs")
    if found.norms:
        _histogram(norms, found.norms, COLOURS[0])
        values = np.array(found.dimension_sizes)
        used = np.flatnonzero(values)
        sizes.semilogy(used, values[used], ".", color=_GREY, ms=1.5, rasterized=len(used) > 10_000)
        sizes.axhline(OUTLIER_RATIO * np.median(values[used]), color=_GREY, lw=0.8, ls="--")
        marked = [each.dimension for each in found.outlier_dimensions]
        sizes.plot(marked, values[marked], "o", color=COLOURS[1], ms=3)
        for each in marked[:3]:
            place = {"xytext": (3, 0), "textcoords": "offset points", "va": "center"}
            sizes.annotate(str(each), (each, values[each]), size=7, **place)  # type: ignore[arg-type]
    backgrounds = {"as stored": found.background, "centred": found.centered_background}
    keys = [
        (_histogram(cosines, spread, COLOURS[place], as_density=True), label)
        for place, (label, spread) in enumerate(backgrounds.items())
        if spread
    ]
    _legend(cosines, keys, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    counts = f"{validation.counted(found.states, 'State')}, {validation.counted(found.duplicates, 'duplicate')}"
    title = f"{captions.shorten(captions.space(found))}: {counts}, {found.flagged:,} flagged"
    drawn.suptitle(title, size=9, parse_math=False)
    return drawn


def _lens(found: Lens) -> "Figure":
    rows, columns = captions.lens_rows(found), len(found.variants)
    labels = captions.strip_common_words([variant.label for variant in found.variants])
    key = [captions.SPACES, *(f"{n}  {captions.shorten(text)}" for n, text in enumerate(labels, 1))]
    height = 1 + 0.15 * max(len(rows), 8) + 0.12 * len(key)
    drawn, (axes,) = _panels(1.6 + 0.56 * max(columns, 4), height, 1)
    drawn.supxlabel("\n".join(key), x=0.02, ha="left", size=7, parse_math=False)
    tops = [[cell and cell.tokens[0] for cell in cells] for _, cells in rows]
    chances = [[top.probability if top else np.nan for top in row] for row in tops]
    mesh = axes.pcolormesh(
        range(1, columns + 1), range(len(rows)), chances, cmap="Blues", clim=(0, 1)
    )
    look: dict[str, Any] = {"ha": "center", "va": "center", "size": 6, "parse_math": False}
    for y, row in enumerate(tops):
        for x, top in enumerate(row, 1):
            if top:
                colour = "white" if top.probability > 0.6 else "black"
                axes.text(x, y, captions.shorten(captions.token(top), 10), color=colour, **look)
    axes.set(xlabel="Variant", ylabel="Layer", xticks=range(1, columns + 1))
    axes.set_yticks(range(len(rows)), [str(layer) for layer, _ in rows], size=6)
    scale = drawn.colorbar(mesh, shrink=0.6)
    scale.set_label("Probability of the likeliest token", size=8)
    scale.ax.tick_params(labelsize=8)
    _title(axes, found.model)
    return drawn


def _panels(width: float, height: float, count: int) -> tuple["Figure", list["Axes"]]:
    drawn = figures.new_figure(width, height)
    panels = list(drawn.subplots(1, count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(which="both", labelsize=8)
        for axis in (axes.xaxis, axes.yaxis):
            axis.label.set_size(9)
            axis.get_offset_text().set_size(8)
    return drawn, panels


def _histogram(axes: "Axes", spread: Distribution, colour: str, *, as_density: bool = False) -> Any:
    heights = np.array(spread.counts) / (spread.count * np.diff(spread.edges) if as_density else 1)
    axes.locator_params(axis="y", integer=not as_density)
    return axes.stairs(heights, spread.edges, fill=True, color=colour, alpha=0.75)


def _legend(axes: "Axes", keys: list[tuple[Any, str]], **options: Any) -> None:
    """Users' names stay text: matplotlib would read $ as maths."""
    if keys:
        handles, labels = [key for key, _ in keys], [captions.shorten(label) for _, label in keys]
        options |= {"frameon": False, "fontsize": 8, "handlelength": 1.4, "columnspacing": 1}
        for text in axes.legend(handles, labels, **options).get_texts():
            text.set_parse_math(False)


def _title(axes: "Axes", name: str, *lines: str) -> None:
    axes.set_title(
        "\n".join([captions.shorten(name), *lines]), loc="left", size=9, parse_math=False
    )


# MERGED: A lens or a study as one HTML file, which needs no network.


def html(found: Lens | Study) -> str:
    """A lens as a coloured table, or a study with its figures. It needs the `plot` extra."""
    if not isinstance(found, Lens | Study):
        raise InvalidInput(f"{validation.quoted(found)} has no page. Give a lens or a study.")
    extras.require("plot", "A page", "jinja2")
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return pages.get_template("page.html").render(
        found=found,
        is_study=isinstance(found, Study),
        wording=captions,
        svg=lambda finding: figures.to_svg(figure(finding)),
    )
