"""`manifold.experiments`: mounts against their controls, frozen first and judged after."""

from manifold.lab.experiments.calls import blind, frozen, html, rate, report, run

__all__ = ["blind", "frozen", "html", "rate", "report", "run"]
