"""A report as one HTML file, which needs no network."""

from pathlib import Path
from typing import TYPE_CHECKING, cast

import jinja2

from manifold.lab import figures
from manifold.lab.experiments import rendering
from manifold.lab.experiments.records import ExperimentReport

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which readers with any colour vision can tell apart.
_STYLES = {
    "source": ("#0072B2", "o"),
    "none": ("#555555", "x"),
    "text": ("#009E73", "x"),
    "unrelated": ("#D55E00", "s"),
    "random": ("#E69F00", "^"),
    "shuffled": ("#CC79A7", "D"),
    "blank": ("#56B4E9", "+"),
}
_REPLIES_SHOWN = 10


def render(report: ExperimentReport) -> str:
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    plots = [_means(report, name) for name in dict.fromkeys((report.measure, "hit", "kl")) if name]
    first_items = list(dict.fromkeys(run.item for run in report.runs))[:_REPLIES_SHOWN]
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return pages.from_string(template).render(
        report=report,
        wording=rendering,
        plots=list(filter(None, [_effects(report), *plots])),
        replies=[run for run in report.runs if run.item in first_items and not run.draw],
    )


def _effects(report: ExperimentReport) -> str | None:
    if report.measure is None or not any(each.effects for each in report.settings):
        return None
    axes = _a_row_for_each_setting(
        report, f"source less each arm: {rendering.MEASURES[report.measure]}"
    )
    axes.axvline(0, color="#555555", linewidth=0.8)
    for row, outcome in enumerate(report.settings):
        for number, effect in enumerate(outcome.effects):
            height, (colour, marker) = row + 0.18 * (number - 1.5), _STYLES[effect.against]
            if effect.low is not None and effect.high is not None:
                axes.plot([effect.low, effect.high], [height] * 2, color=colour)
            axes.plot(effect.mean, height, marker, color=colour, label=effect.against, markersize=5)
    return _finished(axes)


def _means(report: ExperimentReport, measure: str) -> str | None:
    if getattr(report.baselines[0], measure) is None:
        return None
    axes = _a_row_for_each_setting(
        report, rendering.MEASURES.get(measure, "KL from the control, in nats")
    )
    for arm in report.baselines:
        if arm.arm in _STYLES and (mean := getattr(arm, measure)) is not None:
            axes.axvline(
                mean, color=_STYLES[arm.arm][0], linestyle="--", linewidth=1, label=arm.arm
            )
    for row, outcome in enumerate(report.settings):
        for number, arm in enumerate(outcome.arms):
            if (mean := getattr(arm, measure)) is not None:
                colour, marker = _STYLES[arm.arm]
                axes.plot(
                    mean,
                    row + 0.18 * (number - 1.5),
                    marker,
                    color=colour,
                    label=arm.arm,
                    markersize=5,
                )
    return _finished(axes)


def _a_row_for_each_setting(report: ExperimentReport, what: str) -> "Axes":
    count = len(report.settings)
    axes = figures.new_figure(10, 1.4 + 0.45 * count).add_subplot()
    axes.set_yticks(range(count), [outcome.label for outcome in report.settings], fontsize=9)
    axes.set(xlabel=what, ylim=(count - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    for row in range(0, count, 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#000000", alpha=0.04, linewidth=0)
    return axes


def _finished(axes: "Axes") -> str:
    handles, labels = axes.get_legend_handles_labels()
    once = dict(zip(labels, handles, strict=True))
    axes.legend(
        once.values(),
        once,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=6,
        frameon=False,
        columnspacing=1,
        handletextpad=0.3,
    )
    return figures.to_svg(cast("Figure", axes.figure))
