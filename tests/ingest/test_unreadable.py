"""Files and folders that may not be read are named with the cause, and taken once they may."""

import json
import subprocess
import sys

import pytest

from tests.support import write_deposit
from tests.support.permissions import UNPRIVILEGED, shut

pytestmark = pytest.mark.slow

DENIED = "It cannot be read (Permission denied)."


def test_ingest_names_each_and_stores_the_rest(local, inbox):
    write_deposit(inbox, "open")
    file = shut(write_deposit(inbox, "file"))
    inner = write_deposit(inbox / "shut", "inner")
    write_deposit(listed := inbox / "listed", "listed")
    shut(inner.parent)
    listed.chmod(0o444)
    command = [*UNPRIVILEGED, sys.executable, "-m", "manifold", "--store", local.path, "--json"]
    try:
        done = subprocess.run([*command, "ingest", inner, inbox], capture_output=True, text=True)
    finally:
        for path in (file, inner.parent, listed):
            path.chmod(0o755)
    assert (done.returncode, len(local)) == (1, 1), done.stderr
    reasons = {notice["path"]: notice["reason"] for notice in json.loads(done.stdout)["failed"]}
    assert {path: reason.partition(" and belongs")[0] for path, reason in reasons.items()} == {
        str(file): f"{DENIED} It has mode 0000",
        str(inner.parent): f"{DENIED} It has mode 0000",
        str(inner): f"{DENIED} The folder {inner.parent} has mode 0000",
        str(listed): f"{DENIED} The folder {listed} has mode 0444",
    }
    assert len(local.ingest(inbox).added) == 3


WATCH = """
import json, os, sys, manifold
from manifold.ingest.watch import watch
from manifold.schemas.ingest import IngestOptions
root, inbox, file, folder = sys.argv[1:]
scans = watch(manifold.open(root), [inbox], IngestOptions(), 0)
for modes in ((0, 0), (0, 0), (0o644, 0o755), (0o644, 0), (0o644, 0o755)):
    for path, mode in zip((file, folder), modes):
        os.chmod(path, mode)
    report = next(scans)
    print(json.dumps([len(report.added), sorted(notice.path for notice in report.failed)]))
"""


def test_a_watch_names_each_in_its_first_scan_and_takes_it_later(local, inbox):
    file, folder = write_deposit(inbox, "file"), write_deposit(inbox / "sub", "inner").parent
    command = [*UNPRIVILEGED, sys.executable, "-c", WATCH, local.path, inbox, file, folder]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [json.loads(line) for line in done.stdout.splitlines()] == [
        [0, [str(file), str(folder)]],
        [0, []],
        [2, []],
        [0, [str(folder)]],
        [0, []],
    ]
