"""Migrate copies of a store, and interrupt each somewhere else.

`python -m tests.storage.migrations.mishaps kill|fill STORE OUT` leaves the copies in OUT.
"""

import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import lance  # noqa: F401 - once, and not in every child

import manifold.store
from tests.faults.disks import small_disk
from tests.storage.migrations.support import later_manifold

_DISK_CALLS = {"replace", "rmdir", "fsync", "executemany"}


def kill_everywhere(store, out):
    """Kill the nth migration before its nth commit or change of a folder, until one finishes."""
    for number in itertools.count():
        copy = shutil.copytree(store, out / str(number))
        if not (child := os.fork()):
            sys.setprofile(_killer(number))
            manifold.open(copy).close()
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(status)


def _killer(survives):
    calls = itertools.count()

    def profile(frame, event, function):
        if event == "c_call":
            name = function.__name__
            is_commit = name == "commit" and getattr(function.__self__, "total_changes", True)
            is_on_disk = name in _DISK_CALLS and not isinstance(function.__self__, str)
            if (is_commit or is_on_disk) and next(calls) == survives:
                os.kill(os.getpid(), signal.SIGKILL)

    return profile


def fill_the_disk(store, out):
    """Give each migration a little more room than the last, and print the errors."""
    errors = []
    with small_disk(out.with_name("disk")) as disk:
        for number in range(13):
            copy = shutil.copytree(store, disk.folder / "store")
            try:
                with disk.filled(number / 10):
                    manifold.open(copy).close()
            except manifold.Unavailable as error:
                errors.append(str(error))
            shutil.move(copy, out / str(number))
    print(json.dumps(errors))


if __name__ == "__main__":
    (out := Path(sys.argv[3])).mkdir()
    with later_manifold():
        {"kill": kill_everywhere, "fill": fill_the_disk}[sys.argv[1]](Path(sys.argv[2]), out)
