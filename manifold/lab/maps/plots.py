"""Plot a map's held-out retrieval and errors beside its baselines."""

from typing import TYPE_CHECKING

import numpy as np

from manifold.backend import LocalBackend
from manifold.lab import figures
from manifold.lab.maps.records import Map, MapCurves
from manifold.lab.maps.regression import retrieval_ranks
from manifold.lab.maps.storage import map_ref, read_arrays, read_record
from manifold.operations import operation
from manifold.store import BaseStore

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure(store: BaseStore, ref: str | Map) -> "Figure":
    """Plot how a map and its two baselines did on the held-out pairs.

    Args:
        store: The store that has the map, and with it the curves.
        ref: A map, its name, or 8 or more digits of its id.

    Returns:
        A matplotlib figure of two panels: retrieval among the k nearest, and squared errors.

    Raises:
        NotFound: The store has no such map.
        Unavailable: The `plot` extra is not installed.
    """
    curves = store.backend.call(map_curves, map_ref(ref))
    record = curves.map

    canvas, count = figures.new_figure(7.2, 3.3), record.held_out.pairs
    retrieval, errors = canvas.subplots(1, 2)
    arms = (
        (record.method.capitalize(), record.score, figures.COLOURS[0], "-"),
        ("Training mean", record.mean, figures.COLOURS[-1], "-"),
        ("Shuffled pairs", record.shuffled, figures.COLOURS[1], "--"),
    )
    ranks, relative = retrieval_ranks(count), np.array(curves.errors) / np.mean(curves.errors[1])
    for arm, (label, score, colour, dashes) in enumerate(arms):
        style = {"color": colour, "linestyle": dashes}
        retrieval.plot(
            ranks, curves.retrieval[arm], label=f"{label}: top-1 {score.top1:.3f}", **style
        )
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
    title = f"{record.source.space} → {record.target.space}"
    canvas.suptitle(title, fontsize=10, parse_math=False)
    figures.add_caption(canvas, [*record.findings, *record.warnings])
    return canvas


@operation("GET", "/v1/map-curves", "lab", queue="reports")
def map_curves(local: LocalBackend, map: str) -> MapCurves:
    """Get a map's record, with the held-out curves that its figure shows."""
    artifact = local.storage.artifacts.find("map", map)
    record, arrays = read_record(local.storage, artifact), read_arrays(local.storage, artifact)
    return MapCurves(map=record, retrieval=arrays.retrieval.tolist(), errors=arrays.errors.tolist())
