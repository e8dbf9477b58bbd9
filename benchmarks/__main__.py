"""`python -m benchmarks [PART...]`. Run it while the machine is otherwise idle.

Without a PART it runs them all, which takes about an hour. `million` needs 48 GB of free disk.
"""

import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks import data
from benchmarks.measure import HEADER, Report

PARTS = {
    "real": "search",
    "metrics": "search",
    "isotropic": "search",
    "approximate": "search",
    "clients": "clients",
    "filters": "filters",
    "positions": "positions",
    "deposits": "ingest",
    "singles": "growth",
    "loader": "training",
    "startup": "serving",
    "locomo": "text",
    "behaviours": "recall_cases",
    "memories": "recall_speed",
    "turns": "turn_growth",
    "capture": "capture",
    "checkpoints": "checkpoints",
    "sinks": "sinks",
    "gateway": "gateway",
    "recalling": "gateway",
    "recorder": "recorder",
    "geometry": "geometry",
    "calibration": "geometry",
    "explorer": "explorer",
    "ray": "cluster",
    "first_query": "growth",
    "million": "growth",
}
WITH_ACTIVATIONS = {
    "real",
    "metrics",
    "isotropic",
    "approximate",
    "clients",
    "filters",
    "positions",
    "deposits",
    "singles",
    "ray",
    "first_query",
    "million",
}


def run(part: str) -> None:
    with tempfile.TemporaryDirectory(dir=data.FOLDER) as folder:
        getattr(import_module(f"benchmarks.{PARTS[part]}"), part)(Report(), Path(folder))


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"No part is called {unknown.pop()}. The parts are: {', '.join(PARTS)}.")
    data.FOLDER.mkdir(exist_ok=True)
    if set(sys.argv[1:] or PARTS) & WITH_ACTIVATIONS:
        data.activations()
    print(HEADER, flush=True)
    for name in sys.argv[1:] or PARTS:
        # A process for each part, so that none inherits another's memory or threads.
        subprocess.run(
            [sys.executable, "-c", f"import benchmarks.__main__ as b; b.run({name!r})"], check=True
        )
