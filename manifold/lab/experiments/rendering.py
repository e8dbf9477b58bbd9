"""Render an experiment's report as an HTML page, and as the text and tables that the CLI prints."""

from pathlib import Path
from typing import TYPE_CHECKING, cast

from manifold import extras
from manifold.lab import figures
from manifold.lab.experiments.records import ArmSummary, Effect, ExperimentReport
from manifold.schemas.findings import unsaid

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MEASURES = {
    "logprob": "the target's log-probability, in nats",
    "hit": "the share of replies that begin with the target",
    "rating": "the blinded rating",
}
_COLUMNS = {"hit": ".0%", "logprob": ".2f", "rating": ".2f", "kl": ".3f", "changed": ".0%"}
_GLOSSARY = {
    "none": "The prompt alone, with nothing mounted.",
    "repeat": "The same again, which shows the engine's own noise.",
    "text": "The source's text in front of the prompt, with nothing mounted.",
    "source": "The item's own State, mounted.",
    "unrelated": "A State of another text in its place.",
    "random": "Gaussian rows of the same norms in its place, averaged over the seeds.",
    "shuffled": "The source with its rows, or a single row's dimensions, in another order.",
    "blank": "A prefix's placeholders, with nothing written over them.",
    "items": "How many items have a verified run. Only those count.",
    "hit": "The share of replies that begin with the target.",
    "logprob": "The target's mean log-probability, in nats. Nearer to 0 is likelier.",
    "rating": "The mean blinded rating.",
    "kl": "How far the token probabilities moved from `none`: the KL divergence, in nats.",
    "changed": "The share of items whose output differs from `none`, or for a prefix from `blank`.",
    "effect": "The source less this arm, in {measure}. Above 0, the source did better.",
    "interval": "The effect's {coverage:g}% bootstrap interval, uncorrected. It needs five values.",
    "p": (
        "The chance of so large an effect if the source were no better, corrected for every "
        "comparison of the sweep. At {level:g} or less, the source is shown to beat the arm."
    ),
    "wrong way": "The share of items on which the source did worse.",
}
_BLUE, _RED, _GREEN, _PINK, _ORANGE, _SKY, _GREY = figures.COLOURS
_STYLES = {
    "source": (_BLUE, "o"),
    "none": (_GREY, "x"),
    "text": (_GREEN, "x"),
    "unrelated": (_RED, "s"),
    "random": (_ORANGE, "^"),
    "shuffled": (_PINK, "D"),
    "blank": (_SKY, "+"),
}
_EFFECTS_CAPTION = (
    "The source less each arm. A line is the interval for one comparison alone, which needs five "
    "values. The verdicts rest on the corrected p, and not on these."
)
_MEANS_CAPTION = "Each arm's mean, with no test. The dashed lines have nothing mounted."
_ITEMS_SHOWN = 10
"""The page lists the replies of this many items."""


def report_page(report: ExperimentReport) -> str:
    """Render a report as one HTML page, which needs no network."""
    extras.require("plot", "A page", "jinja2")
    measures = dict.fromkeys((report.measure, "hit", "kl"))
    plots = [
        (_plot_effects(report), _EFFECTS_CAPTION),
        *((_plot_means(report, name), _MEANS_CAPTION) for name in measures if name),
    ]
    first_items = list(dict.fromkeys(run.item for run in report.runs))[:_ITEMS_SHOWN]
    context = {
        "report": report,
        "plots": [(plot, caption) for plot, caption in plots if plot],
        "replies": [run for run in report.runs if run.item in first_items and not run.draw],
        "arm_rows": arm_rows,
        "caveats": caveats(report),
        "glossary": glossary(report),
    }
    return figures.render_page(Path(__file__).with_name("page.html"), context)


def caveats(report: ExperimentReport) -> list[str]:
    """Return the limits and warnings that belong under the findings."""
    return unsaid([*report.limits, *report.warnings], report.findings)


def glossary(report: ExperimentReport) -> dict[str, str]:
    """Explain each arm and column that the report's tables have."""
    used: set[str] = set()
    for result in report.settings:
        header, *rows = arm_rows(report, [*report.baselines, *result.arms], result.effects)
        used.update(header, (row[0] for row in rows))
    values = {
        "measure": _MEASURES.get(report.measure or ""),
        "coverage": 100 * (1 - report.level),
        "level": report.level,
    }
    return {name: text.format(**values) for name, text in _GLOSSARY.items() if name in used}


def arm_rows(
    report: ExperimentReport, arms: list[ArmSummary], effects: list[Effect]
) -> list[list[str]]:
    """Lay arms out as a table, header first. A measure that the experiment lacks has no column."""
    shown = [name for name in _COLUMNS if getattr(report.baselines[0], name) is not None]
    against = {effect.against: effect for effect in effects}
    rows = [
        ["arm", "items", *shown, *(["effect", "interval", "p", "wrong way"] if effects else [])]
    ]
    for arm in arms:
        means = [_format(getattr(arm, name), _COLUMNS[name]) for name in shown]
        compared = _effect_cells(against[arm.arm]) if arm.arm in against else [""] * 4
        rows.append([arm.arm, f"{arm.items:,}", *means, *(compared if effects else [])])
    return rows


def _effect_cells(effect: Effect) -> list[str]:
    interval = "-" if effect.low is None else f"{effect.low:+.2f} to {effect.high:+.2f}"
    return [f"{effect.mean:+.2f}", interval, f"{effect.p_value:.4f}", f"{effect.wrong_way:.0%}"]


def _format(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _plot_effects(report: ExperimentReport) -> str | None:
    if report.measure is None or not any(each.effects for each in report.settings):
        return None
    axes = _axes_by_setting(report, f"source less each arm: {_MEASURES[report.measure]}")
    axes.axvline(0, color=_GREY, linewidth=0.8)
    for row, result in enumerate(report.settings):
        for number, effect in enumerate(result.effects):
            height, (colour, marker) = row + 0.18 * (number - 1.5), _STYLES[effect.against]
            if effect.low is not None and effect.high is not None:
                axes.plot([effect.low, effect.high], [height] * 2, color=colour)
            axes.plot(effect.mean, height, marker, color=colour, label=effect.against, markersize=5)
    return _to_svg(axes)


def _plot_means(report: ExperimentReport, measure: str) -> str | None:
    if getattr(report.baselines[0], measure) is None:
        return None
    axes = _axes_by_setting(report, _MEASURES.get(measure, "KL from the control, in nats"))
    for arm in report.baselines:
        if arm.arm in _STYLES and (mean := getattr(arm, measure)) is not None:
            axes.axvline(
                mean, color=_STYLES[arm.arm][0], linestyle="--", linewidth=1, label=arm.arm
            )
    for row, result in enumerate(report.settings):
        for number, arm in enumerate(result.arms):
            if (mean := getattr(arm, measure)) is not None:
                colour, marker = _STYLES[arm.arm]
                height = row + 0.18 * (number - 1.5)
                axes.plot(mean, height, marker, color=colour, label=arm.arm, markersize=5)
    return _to_svg(axes)


def _axes_by_setting(report: ExperimentReport, xlabel: str) -> "Axes":
    """Create axes with a labelled row for each setting."""
    count = len(report.settings)
    axes = figures.new_figure(10, 1.4 + 0.45 * count).add_subplot()
    axes.set_yticks(range(count), [result.label for result in report.settings], fontsize=9)
    axes.set(xlabel=xlabel, ylim=(count - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    for row in range(0, count, 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#000000", alpha=0.04, linewidth=0)
    return axes


def _to_svg(axes: "Axes") -> str:
    """Add a legend that names each arm once, and render the figure."""
    handles, labels = axes.get_legend_handles_labels()
    by_label = dict(zip(labels, handles, strict=True))
    axes.legend(
        by_label.values(),
        by_label,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=6,
        frameon=False,
        columnspacing=1,
        handletextpad=0.3,
    )
    return figures.to_svg(cast("Figure", axes.figure))
