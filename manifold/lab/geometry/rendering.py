"""Render geometry results as figures and HTML pages, and the labels that the CLI shares."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import TYPE_CHECKING, Any

import numpy as np

from manifold import validation
from manifold.errors import InvalidInput
from manifold.lab import figures
from manifold.lab.figures import COLOURS
from manifold.lab.geometry.findings import OUTLIER_RATIO
from manifold.lab.geometry.records import (
    AnalysisResult,
    Curve,
    Dimension,
    Distribution,
    Divergence,
    Lens,
    LensCell,
    LensToken,
    SpaceHealth,
    Study,
    StudyProtocol,
    Trajectories,
)
from manifold.schemas.states import Space
from manifold.schemas.tensors import Array
from manifold.validation import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_GREY = "#666666"
_MAX_NAMED_CURVES = 20


def figure(found: AnalysisResult | Lens) -> "Figure":
    """Draw the result of an analysis, at a size that fits a page's width.

    Args:
        found: What `divergence`, `trajectories`, `dimension`, `health` or `lens` returned.

    Returns:
        A matplotlib Figure, with the findings and their caveats as its caption.

    Raises:
        InvalidInput: `found` is none of those.
        Unavailable: The `plot` extra is not installed.
    """
    drawn = _plot(found)
    key = _lens_key(found) if isinstance(found, Lens) else []
    figures.add_caption(drawn, [*key, *found.findings, *found.caveats])
    return drawn


def _plot(found: AnalysisResult | Lens) -> "Figure":
    match found:
        case Divergence():
            return _plot_divergence(found)
        case Trajectories():
            return _plot_trajectories(found)
        case Dimension():
            return _plot_dimension(found)
        case SpaceHealth():
            return _plot_health(found)
        case Lens():
            return _plot_lens(found)
    raise InvalidInput(f"{validation.quoted(found)} has no figure. Give what an analysis returned.")


def html(found: Lens | Study) -> str:
    """Render a lens as a coloured table, or a study with all its figures.

    Args:
        found: What `lens`, `run` or `get` returned.

    Returns:
        One HTML page, which needs no network.

    Raises:
        InvalidInput: `found` is neither a lens nor a study.
        Unavailable: The `plot` extra is not installed.
    """
    if not isinstance(found, Lens | Study):
        raise InvalidInput(f"{validation.quoted(found)} has no page. Give a lens or a study.")
    context = {
        "found": found,
        "is_study": isinstance(found, Study),
        "svg": lambda result: figures.to_svg(_plot(result)),
        "lens_rows": lens_rows,
        "token_text": token_text,
        "describe_mean": describe_mean,
        "describe_protocol": describe_protocol,
    }
    return figures.render_page(Path(__file__).with_name("page.html"), context)


def describe_space(result: Trajectories | Dimension | SpaceHealth) -> str:
    return str(Space(result.model, result.layer, result.site))


def describe_mean(result: Divergence) -> str:
    """Say what the ratio, or else the distance, averages over the layers."""
    if ratios := [layer.ratio for layer in result.layers if layer.ratio]:
        layers = counted(len(ratios), "layer")
        return f"The ratio's geometric mean over {layers} is {geometric_mean(ratios):.3g}."
    distance = fmean(layer.distance for layer in result.layers)
    return f"The mean distance over {counted(len(result.layers), 'layer')} is {distance:.3g}."


def lens_rows(result: Lens) -> list[tuple[int, list[LensCell | None]]]:
    """Turn a lens into rows: each layer with a cell for each variant, or None if it lacks one."""
    columns = [{cell.layer: cell for cell in variant.layers} for variant in result.variants]
    layers = sorted({layer for column in columns for layer in column})
    return [(layer, [column.get(layer) for column in columns]) for layer in layers]


def token_text(candidate: LensToken) -> str:
    """Return a token's text with its spaces and line ends made visible."""
    return repr(candidate.text)[1:-1].replace(" ", "·") or f"#{candidate.id}"


def describe_protocol(settings: StudyProtocol) -> str:
    """Say what a study's models were asked, and how their replies were sampled."""
    variants = counted(sum(map(len, settings.stems)), "variant")
    wrapping = f"as {settings.template!r}{' in a chat' if settings.chat else ''}"
    replies = (
        f"Replies of up to {settings.max_tokens} tokens, at temperature {settings.temperature:g} "
        f"and top-p {settings.top_p:g}, with seed {settings.seed}."
    )
    read = f"{variants} of {counted(len(settings.stems), 'stem')}, {wrapping}."
    return f"{read} {replies}" if settings.max_tokens else read


def strip_common_words(labels: Sequence[str]) -> list[str]:
    """Replace the words that all of some long labels share at either end with an ellipsis."""
    words = [label.split(" ") for label in labels]
    if len(set(labels)) < 2 or max(map(len, labels)) <= 32:
        return list(labels)
    spare = min(map(len, words)) - 1
    start = min(_common_prefix_length(words), spare)
    end = min(_common_prefix_length([each[::-1] for each in words]), spare - start)
    kept = (" ".join(each[start : len(each) - end]) for each in words)
    return [f"{'…' if start else ''}{text}{'…' if end else ''}" for text in kept]


def _common_prefix_length(words: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*words, strict=False))))


def shorten(text: str, limit: int = 60) -> str:
    """Cut the middle out of a long text, and escape the characters that XML cannot hold."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return shown if len(shown) <= limit else f"{shown[: limit // 2]}…{shown[1 - limit // 2 :]}"


def _plot_divergence(result: Divergence) -> "Figure":
    fig, panels = _subplots(7.2 if result.against else 4.4, 3.1, 2 if result.against else 1)
    layers = [each.layer for each in result.layers]

    def column(field: str, width: int = 1) -> Array:
        values = [getattr(each, field) for each in result.layers]
        return np.array([np.full(width, np.nan if v is None else v) for v in values], float).T

    def line(axes: "Axes", field: str, colour: str) -> Any:
        marker = 3 if len(layers) < 40 else 1.5
        return axes.plot(layers, column(field)[0], "o-", color=colour, lw=1.2, ms=marker)[0]

    def shade(axes: "Axes", field: str, colour: str, alpha: float) -> Any:
        low, high = column(field, 2)
        # A ribbon would also cover the layers that were not measured, or that have no interval.
        if len(layers) == 1 or np.isnan(low).any() or (np.diff(layers) > 1).any():
            return axes.vlines(layers, low, high, color=colour, alpha=alpha, lw=6)
        return axes.fill_between(layers, low, high, color=colour, alpha=alpha, lw=0)

    keys = []
    for name, side, colour in zip(
        (result.model, result.against), ("", "against_"), COLOURS[:2], strict=True
    ):
        if name:
            shade(panels[0], f"{side}interval", colour, 0.18)
            keys.append((line(panels[0], f"{side}distance", colour), name))
    panels[0].set(ylabel="Mean pairwise cosine distance", ylim=(0, None))
    _legend(panels[0], keys, loc="lower left", bbox_to_anchor=(0, 1))
    if result.against:
        right = panels[1]
        right.axhline(1, color=_GREY, lw=0.8, ls="--")
        intervals = {
            "ratio_interval": (0.22, "95%, each layer"),
            "simultaneous_interval": (0.1, "95%, all layers at once"),
        }
        keys = [
            (shade(right, field, "black", alpha), label)
            for field, (alpha, label) in intervals.items()
            if any(getattr(each, field) for each in result.layers)
        ]
        line(right, "ratio", "black")
        spans = {
            f"{band.direction} 1": right.axvspan(
                layer - 0.5,
                layer + 0.5,
                color=COLOURS[2 if band.direction == "above" else 3],
                alpha=0.18,
                lw=0,
                zorder=0,
            )
            for band in result.bands
            for layer in layers
            if band.first <= layer <= band.last
        }
        keys += [(span, label) for label, span in spans.items()]
        right.set(ylabel="Ratio, first model over second", xlim=panels[0].get_xlim())
        _ratio_scale(right, column("ratio")[0])
        _legend(right, keys, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    for axes in panels:
        axes.set_xlabel("Layer")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    return fig


def _ratio_scale(axes: "Axes", ratios: Array) -> None:
    """Use a log scale, so that a half and a double look alike. One vast interval may run off it."""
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


def _plot_trajectories(result: Trajectories) -> "Figure":
    fig, (axes,) = _subplots(7.2, 4.4, 1)
    has_groups = any(curve.group for curve in result.curves)
    is_divided = has_groups or bool(result.basins)

    def part(curve: Curve) -> str | None:
        if has_groups:
            return curve.group
        return None if curve.basin is None else f"basin {curve.basin + 1}"

    parts = list(dict.fromkeys(filter(None, map(part, result.curves))))
    are_named = len(result.curves) <= _MAX_NAMED_CURVES
    keys, labels = {}, strip_common_words([curve.label for curve in result.curves])
    for number, curve in enumerate(result.curves):
        part_name, (x, y) = part(curve), np.array(curve.points).T
        index = parts.index(part_name) if part_name else number
        colour = _GREY if is_divided and not part_name else COLOURS[index % len(COLOURS)]
        (line,) = axes.plot(x, y, color=colour, lw=0.8, alpha=0.7)
        axes.plot(x[0], y[0], "o", color=colour, mfc="white", ms=4, zorder=3)
        top, size = 4 + number, 10 if are_named else 5  # Each number stays with its own disc.
        axes.plot(x[-1], y[-1], "o", color=colour, mec="white", mew=0.5, ms=size, zorder=top)
        if are_named:
            style: dict[str, Any] = {"ha": "center", "va": "center_baseline", "size": 6}
            axes.text(x[-1], y[-1], str(number + 1), color="white", zorder=top + 0.5, **style)
            note = f" ({shorten(part_name, 16)})" if part_name else ""
            keys[f"{number + 1}  {shorten(labels[number], 40)}{note}"] = line
        elif part_name:
            keys[part_name] = line
    if keys:
        listed = [(line, label) for label, line in keys.items()][:_MAX_NAMED_CURVES]
        title = {"title": "○ first row    ● last row", "title_fontsize": 8, "alignment": "left"}
        _legend(axes, listed, loc="upper left", bbox_to_anchor=(1, 1), **title)
    if result.explained:
        first, second = result.explained
        axes.set(xlabel=f"PC 1 ({first:.0%} of variance)", ylabel=f"PC 2 ({second:.0%})")
        axes.set_aspect("equal", adjustable="datalim")
    else:
        name = result.method.upper()
        axes.set(xlabel=f"{name} 1", ylabel=f"{name} 2", xticks=[], yticks=[])
    _title(axes, describe_space(result))
    return fig


def _plot_dimension(result: Dimension) -> "Figure":
    fig, (axes,) = _subplots(4.4, 3.1, 1)
    spread = result.distribution
    _histogram(axes, spread, COLOURS[0])
    median = axes.axvline(spread.median, color="black", lw=1, ls="--")
    _legend(axes, [(median, f"median {spread.median:.1f}")], loc="upper right")
    what = "Rows of traces" if result.policy == "all" else "States"
    axes.set(xlabel=f"Local intrinsic dimension (k = {result.k})", ylabel=what, xlim=(0, None))
    _title(axes, describe_space(result), f"{spread.count:,} estimates, {result.width:,} wide")
    return fig


def _plot_health(result: SpaceHealth) -> "Figure":
    fig, (norms, sizes, cosines) = _subplots(7.2, 2.7, 3)
    norms.set(xlabel="Norm", ylabel="States")
    sizes.set(xlabel="Dimension", ylabel="Root mean square")
    cosines.set(xlabel="Cosine", ylabel="Density of pairs")
    if result.norms:
        _histogram(norms, result.norms, COLOURS[0])
        values = np.array(result.dimension_sizes)
        used = np.flatnonzero(values)
        sizes.semilogy(used, values[used], ".", color=_GREY, ms=1.5, rasterized=len(used) > 10_000)
        sizes.axhline(OUTLIER_RATIO * np.median(values[used]), color=_GREY, lw=0.8, ls="--")
        marked = [each.dimension for each in result.outlier_dimensions]
        sizes.plot(marked, values[marked], "o", color=COLOURS[1], ms=3)
        for each in marked[:3]:
            place = {"xytext": (3, 0), "textcoords": "offset points", "va": "center"}
            sizes.annotate(str(each), (each, values[each]), size=7, **place)  # type: ignore[arg-type]
    backgrounds = {"as stored": result.background, "centred": result.centered_background}
    keys = [
        (_histogram(cosines, spread, COLOURS[place], as_density=True), label)
        for place, (label, spread) in enumerate(backgrounds.items())
        if spread
    ]
    _legend(cosines, keys, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    title = f"{shorten(describe_space(result))}: {counted(result.states, 'State')}"
    fig.suptitle(title, size=9, parse_math=False)
    return fig


def _lens_key(result: Lens) -> list[str]:
    labels = strip_common_words([variant.label for variant in result.variants])
    return [*result.glossary.values(), *(f"{n}  {shorten(s)}" for n, s in enumerate(labels, 1))]


def _plot_lens(result: Lens) -> "Figure":
    rows, columns = lens_rows(result), len(result.variants)
    fig, (axes,) = _subplots(1.6 + 0.56 * max(columns, 4), 0.9 + 0.15 * max(len(rows), 8), 1)
    tops = [[cell and cell.tokens[0] for cell in cells] for _, cells in rows]
    probabilities = [[top.probability if top else np.nan for top in row] for row in tops]
    mesh = axes.pcolormesh(
        range(1, columns + 1), range(len(rows)), probabilities, cmap="Blues", clim=(0, 1)
    )
    style: dict[str, Any] = {"ha": "center", "va": "center", "size": 6, "parse_math": False}
    for y, row in enumerate(tops):
        for x, top in enumerate(row, 1):
            if top:
                colour = "white" if top.probability > 0.6 else "black"
                axes.text(x, y, shorten(token_text(top), 10), color=colour, **style)
    axes.set(xlabel="Variant", ylabel="Layer", xticks=range(1, columns + 1))
    axes.set_yticks(range(len(rows)), [str(layer) for layer, _ in rows], size=6)
    scale = fig.colorbar(mesh, shrink=0.6)
    scale.set_label("Probability of the likeliest token", size=8)
    scale.ax.tick_params(labelsize=8)
    _title(axes, result.model)
    return fig


def _subplots(width: float, height: float, count: int) -> tuple["Figure", list["Axes"]]:
    fig = figures.new_figure(width, height)
    panels = list(fig.subplots(1, count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(which="both", labelsize=8)
        for axis in (axes.xaxis, axes.yaxis):
            axis.label.set_size(9)
            axis.get_offset_text().set_size(8)
    return fig, panels


def _histogram(axes: "Axes", spread: Distribution, colour: str, *, as_density: bool = False) -> Any:
    heights = np.array(spread.counts) / (spread.count * np.diff(spread.edges) if as_density else 1)
    axes.locator_params(axis="y", integer=not as_density)
    return axes.stairs(heights, spread.edges, fill=True, color=colour, alpha=0.75)


def _legend(axes: "Axes", keys: list[tuple[Any, str]], **options: Any) -> None:
    """Add a legend whose labels stay plain text: matplotlib would read a user's $ as maths."""
    if keys:
        handles, labels = [key for key, _ in keys], [shorten(label) for _, label in keys]
        options |= {"frameon": False, "fontsize": 8, "handlelength": 1.4, "columnspacing": 1}
        for text in axes.legend(handles, labels, **options).get_texts():
            text.set_parse_math(False)


def _title(axes: "Axes", name: str, *lines: str) -> None:
    axes.set_title("\n".join([shorten(name), *lines]), loc="left", size=9, parse_math=False)
