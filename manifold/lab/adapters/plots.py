"""An evaluation as one row of panels, with the arms down the side."""

from typing import TYPE_CHECKING

from manifold.lab import figures
from manifold.lab.adapters.records import AdapterEvaluation
from manifold.schemas.adapters import ArmMean

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure as Drawing

_ARMS = {
    "untouched": ("untouched", figures.COLOURS[-1]),
    "adapter": ("adapter", figures.COLOURS[0]),
    "offset": ("constant offset", figures.COLOURS[1]),
    "shuffled": ("shuffled pairs", figures.COLOURS[2]),
}


def figure(found: AdapterEvaluation) -> "Drawing":
    """A matplotlib figure of each mean and its 95% interval. It needs the `plot` extra."""
    held_out, behavior, unrelated = found.held_out, found.behavior, found.unrelated
    panels = [(f"{held_out.pairs:,} held-out pairs", "relative squared error", held_out.error)]
    if behavior:
        title = f"{behavior.items:,} prompts"
        panels += [
            (title, "log-probability of target", behavior.logprob),
            (title, "greedy success", behavior.success),
        ]
    if unrelated:
        panels += [(f"{unrelated.tokens:,} unrelated tokens", "KL, nats a token", unrelated.kl)]

    drawn = figures.new_figure(max(1.2 + 2 * len(panels), 5), 2.2)
    row = drawn.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, measure, arms) in zip(row, panels, strict=True):
        _panel(axes, arms)
        axes.set_title(title, fontsize=9)
        axes.set_xlabel(measure, fontsize=9)
    row[0].set_ylim(len(_ARMS) - 0.5, -0.5)
    adapter = found.adapter
    heading = f"{adapter.name}: rank {adapter.rank} at {adapter.site}"
    drawn.suptitle(heading, fontsize=9, parse_math=False, wrap=True)
    return drawn


def _panel(axes: "Axes", arms: list[ArmMean]) -> None:
    axes.axvline(arms[0].value, color="0.8", linewidth=0.8, zorder=0)
    for row, each in enumerate(arms):
        colour = _ARMS[each.arm][1]
        if each.interval:
            axes.hlines(row, *each.interval, color=colour, linewidth=1.5)
        axes.plot(each.value, row, "o", color=colour, markersize=4)
    axes.set_yticks(range(len(arms)), [_ARMS[each.arm][0] for each in arms])
    axes.tick_params(labelsize=8)
    axes.tick_params(axis="y", length=0)
    axes.locator_params(axis="x", nbins=4)
    axes.spines[["top", "right", "left"]].set_visible(False)
