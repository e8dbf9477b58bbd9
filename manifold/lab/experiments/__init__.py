"""`manifold.experiments`: test whether a mounted State carries its meaning, against controls.

`run` freezes a file's experiment and runs it. `ls`, `report` and `html` show the results, and
`blind` and `rate` let people rate the replies. `remove` removes the States that one made.
"""

from manifold.lab.experiments.api import blind, html, ls, rate, remove, report, run

__all__ = ["blind", "html", "ls", "rate", "remove", "report", "run"]
