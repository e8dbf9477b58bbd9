"""What HTTP and the command line add."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import manifold
from benchmarks.measure import Report, Run, timed

_COMMAND = [sys.executable, "-m", "manifold"]
_CLIENTS = 8
_SECONDS = 5


def by_name(report: Report, store: manifold.Store, ids: list[str]) -> None:
    names = [store.name(state_id, f"State {n}").name for n, state_id in enumerate(ids[7::500])]
    command = [*_COMMAND, "serve", "--port", "0", "--store", store.path]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            url = server.stdout.readline().split(" at ")[1].split()[0]
            asking = store.neighbors, manifold.connect(url).neighbors
            local, remote = Run.interleaved([(ask, names) for ask in asking])
            with ThreadPoolExecutor(_CLIENTS) as clients:
                answered = sum(clients.map(lambda _: _keep_asking(url, names), range(_CLIENTS)))
        finally:
            server.terminate()
    report.note("by name", f"{local.median:.2f} ms in process, {remote.median:.2f} ms by HTTP")
    report.at_most("HTTP adds", remote.median - local.median, 3, " ms")
    report.note(f"{_CLIENTS} clients, on the same cores", f"{answered / _SECONDS:.0f} queries/s")


def _keep_asking(url: str, names: list[str]) -> int:
    with manifold.connect(url) as remote:
        answered, end = 0, time.perf_counter() + _SECONDS
        while time.perf_counter() < end:
            remote.neighbors(names[answered % len(names)])
            answered += 1
    return answered


def startup(report: Report, folder: Path) -> None:
    def seconds(*arguments: str) -> float:
        command = [*_COMMAND, "--store", folder, *arguments]
        return timed(lambda: subprocess.run(command, check=True, capture_output=True))[0]

    seconds("demo", "--no-serve")
    for arguments, target in [(["--help"], 0.4), (["neighbors", "Hamburger"], 1)]:
        median = np.median([seconds(*arguments) for _ in range(7)])
        report.at_most(f"`manifold {arguments[0]}`", median, target, " s")
