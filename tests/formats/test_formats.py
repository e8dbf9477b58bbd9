import json
import shutil

import pytest

import manifold
from manifold.storage.migrations.runner import FORMAT
from tests.formats import contents
from tests.support import ROOT, write_deposit


def assert_holds(found, stored):
    """Later versions may add fields, and may change nothing that was there."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value)
    elif isinstance(stored, list):
        for item, value in zip(found, stored, strict=True):
            assert_holds(item, value)
    else:
        assert found == stored


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_store_of_every_format_opens_whole(tmp_path, version):
    shutil.unpack_archive(ROOT / "tests" / "formats" / f"format-{version}.zip", tmp_path)
    store = manifold.open(tmp_path / "store", create=False)
    assert_holds(contents(store), json.loads((tmp_path / "contents.json").read_text()))

    # It remembers what was removed and cut, and what it was waiting for.
    again = store.ingest(tmp_path / "inbox")
    assert (again.added, again.turns, again.failed) == ([], 0, [])
    assert store.get("b@1").ancestry == "unknown"
    assert store.ingest(write_deposit(tmp_path, "c", layers=(2,))).named == ["Late"]
    assert len(store.lineage.ancestors("d@2").states) == 3
