"""`manifold.geometry`: the shape of a model's States, as data and as figures."""

from manifold.lab.geometry.curves import trajectories
from manifold.lab.geometry.dimensions import dimension
from manifold.lab.geometry.drawing import figure
from manifold.lab.geometry.layers import divergence
from manifold.lab.geometry.lenses import lens
from manifold.lab.geometry.pages import html
from manifold.lab.geometry.planes import projection
from manifold.lab.geometry.spaces import health
from manifold.lab.geometry.studying import get, ls, remove, run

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
