"""`manifold.experiments`: mounts against their controls, frozen first and judged after."""

from manifold.lab.experiments.api import blind, html, ls, rate, report, run

__all__ = ["blind", "html", "ls", "rate", "report", "run"]
