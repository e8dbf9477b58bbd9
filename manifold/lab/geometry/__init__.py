"""`manifold.geometry`: measure the shape of a model's States, and draw the results.

`divergence`, `trajectories`, `dimension`, `health` and `projection` analyse stored States, and
`lens` reads them through a model's head. `run` makes a study of an adapter, which `ls`, `get` and
`remove` manage. `figure` and `html` draw a result. The first five need a local store.
"""

from manifold.lab.geometry.intrinsic_dimension import dimension
from manifold.lab.geometry.layer_divergence import divergence
from manifold.lab.geometry.logit_lens import lens
from manifold.lab.geometry.projections import projection
from manifold.lab.geometry.rendering import figure, html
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
