"""Run the first release, 0.1.0, beside this checkout, so that a benchmark can compare the two."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import data

CURRENT = Path(__file__).parents[1]
_RELEASED_COMMIT = "763ad1d"


def released() -> Path:
    """Return a folder that holds the released package, taken from git's history once."""
    folder = data.FOLDER / _RELEASED_COMMIT
    if not folder.exists():
        archive = ["git", "archive", _RELEASED_COMMIT, "manifold"]
        packed = subprocess.run(archive, cwd=CURRENT, check=True, capture_output=True).stdout
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-x"], cwd=folder, input=packed, check=True)
    return folder


def process(version: Path) -> ProcessPoolExecutor:
    """Start a process whose `manifold` is that version.

    Submit only functions whose modules import nothing of Manifold but its public names.
    """
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prefer, (version,))


def environment(version: Path) -> dict[str, str]:
    """Return the variables under which `python -m manifold` is that version, in any folder."""
    return {**os.environ, "PYTHONPATH": str(version), "PYTHONSAFEPATH": "1"}


def _prefer(version: Path) -> None:
    sys.path.insert(0, str(version))
