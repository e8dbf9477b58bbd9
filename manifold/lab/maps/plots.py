"""A map's held-out retrieval and errors, beside its baselines."""

from typing import TYPE_CHECKING

import numpy as np

from manifold.lab import figures
from manifold.lab.maps import scoring
from manifold.lab.maps.keeping import Content
from manifold.lab.maps.records import Map

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw(drawn: Map, content: Content) -> "Figure":
    figure, count = figures.new_figure(7.2, 3.3), drawn.held_out.pairs
    retrieval, errors = figure.subplots(1, 2)
    arms = (
        (drawn.method.capitalize(), drawn.score, figures.COLOURS[0], "-"),
        ("Training mean", drawn.mean, figures.COLOURS[-1], "-"),
        ("Shuffled pairs", drawn.shuffled, figures.COLOURS[1], "--"),
    )
    relative = content.errors / content.errors[1].mean()
    for arm, (label, score, colour, dashes) in enumerate(arms):
        style = {"color": colour, "linestyle": dashes}
        ranks, found = scoring.ranks_for(count), content.retrieval[arm]
        retrieval.plot(ranks, found, label=f"{label}: top-1 {score.top1:.3f}", **style)
        errors.ecdf(relative[arm], label=f"{label}: R² {score.r2:.3f}", **style)
    retrieval.set(xscale="log", xlabel=f"k, of {count:,} held-out targets")
    retrieval.set(ylabel="Own target among the k nearest")
    errors.set(xlabel="Squared error, over the training mean's average")
    errors.set(ylabel="Share of held-out pairs", xlim=(0, np.quantile(relative, 0.99)))
    for axes in (retrieval, errors):
        axes.set_ylim(-0.02, 1.02)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=7.5)
        axes.tick_params(labelsize=8)
        axes.xaxis.label.set_size(9)
        axes.yaxis.label.set_size(9)
    verdict = "" if drawn.accepted else "\nIt does not beat its baselines"
    title = f"{drawn.source.space} → {drawn.target.space}{verdict}"
    figure.suptitle(title, fontsize=10, parse_math=False)
    return figure
