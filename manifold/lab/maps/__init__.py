"""Linear maps from one space to another, which can be applied only if they pass a held-out test.

fitted = manifold.maps.fit(store, "model/org/a@4", "model/org/b@9", name="Bridge")
if fitted.accepted:
    manifold.maps.apply(store, "Bridge", "Hamburger")
"""

from manifold.lab.maps.applying import apply
from manifold.lab.maps.fitting import fit
from manifold.lab.maps.plots import figure
from manifold.lab.maps.storage import get, ls, remove

__all__ = ["apply", "figure", "fit", "get", "ls", "remove"]
