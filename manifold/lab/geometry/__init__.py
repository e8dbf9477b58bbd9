"""`manifold.geometry`: the shape of a model's States, as data and as figures."""

from manifold.lab.geometry.intrinsic_dimension import dimension
from manifold.lab.geometry.layer_divergence import divergence
from manifold.lab.geometry.logit_lens import lens
from manifold.lab.geometry.plots import figure, html
from manifold.lab.geometry.projections import projection
from manifold.lab.geometry.space_health import health
from manifold.lab.geometry.studies import get, ls, remove, run
from manifold.lab.geometry.trajectory import trajectories

__all__ = [
    "dimension",
    "divergence",
    "figure",
    "get",
    "health",
    "html",
    "lens",
    "ls",
    "projection",
    "remove",
    "run",
    "trajectories",
]
