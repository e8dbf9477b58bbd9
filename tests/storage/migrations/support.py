"""A later Manifold, made of this one and the steps in `steps/`."""

import shutil
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

from manifold.schemas import tensors
from manifold.storage.migrations import steps

NOW = steps.current_format()
TEST_STEPS = sorted(Path(__file__).with_name("steps").glob("[0-9]_*"))
LATER = NOW + len(TEST_STEPS)

_REAL_STEPS = steps.FOLDER
_search_vector = tensors.search_vector


def _doubled_for_traces(tensor):
    """The last test step's search vector. Its bits differ, and its cosines do not."""
    vector, flag = _search_vector(tensor)
    return vector * 2 if len(tensor) > 1 else vector, flag


@contextmanager
def later_manifold(format=LATER, then=None):
    """Be the Manifold of this format. `then` is the source of one more step, in Python."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for step in _REAL_STEPS.glob("format_*"):
            (folder / step.name).symlink_to(step)
        for number, step in zip(range(NOW + 1, format + 1), TEST_STEPS, strict=False):
            shutil.copy(step, folder / f"format_{number:03d}{step.suffix}")
        if then:
            (folder / f"format_{format + 1:03d}.py").write_text(then)
        search_vector = _doubled_for_traces if format == LATER else _search_vector
        with (
            mock.patch.object(steps, "FOLDER", folder),
            mock.patch.object(tensors, "search_vector", search_vector),
        ):
            yield


def sql(root, statement):
    """Run one statement on a store's catalog, without Manifold."""
    with closing(sqlite3.connect(root / "catalog.sqlite")) as catalog, catalog:
        return catalog.execute(statement).fetchall()


def format_of(root):
    return sql(root, "PRAGMA user_version")[0][0]


def assert_verifies(store):
    report = store.verify()
    assert (report.damaged, report.notes) == ([], [])
