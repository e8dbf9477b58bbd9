"""What HTTP and the command line add."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import manifold
from benchmarks.measure import Report, Run, timed

_COMMAND = [sys.executable, "-m", "manifold"]


def by_name(report: Report, store: manifold.Store, ids: list[str]) -> None:
    names = [store.name(state_id, f"State {n}").name for n, state_id in enumerate(ids[7::500])]
    command = [*_COMMAND, "serve", "--port", "0", "--store", store.path]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            url = server.stdout.readline().split(" at ")[1].split()[0]
            asking = store.neighbors, manifold.connect(url).neighbors
            for name in names * 3:  # A new server checks its cache while it answers.
                asking[1](name)
            local, remote = Run.interleaved([(ask, names) for ask in asking])
        finally:
            server.terminate()
    report.note("by name", f"{local.median:.2f} ms in process, {remote.median:.2f} ms by HTTP")
    report.figure("HTTP adds", remote.median - local.median, " ms")


def startup(report: Report, folder: Path) -> None:
    def seconds(*arguments: str) -> float:
        command = [*_COMMAND, "--store", folder, *arguments]
        return timed(lambda: subprocess.run(command, check=True, capture_output=True))[0]

    seconds("demo", "--no-serve")
    for arguments in (["--help"], ["neighbors", "Hamburger"]):
        median = np.median([seconds(*arguments) for _ in range(7)])
        report.figure(f"`manifold {arguments[0]}`", median, " s")
