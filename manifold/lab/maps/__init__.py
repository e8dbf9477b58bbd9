"""`manifold.maps`: the one way from a space to another, tested before it can be used."""

from manifold.lab.maps.calls import apply, figure, fit, get, ls, remove

__all__ = ["apply", "figure", "fit", "get", "ls", "remove"]
