"""`to_arrow` and `dataset`: every row with its own labels, typed, and nothing lost."""

import gc
import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset

import manifold
from manifold.codecs import label_columns
from manifold.schemas.metadata import is_reserved
from tests.support import BF16, until

ROWS = (np.random.default_rng(0).normal(size=(40, 8)) * 1e20).astype(BF16)
ODD = [
    {"n": 1, "x": 1, "ok": True, "mix": 1, "big": 2**53 + 1, "name": "a", "metadata.name": "b"},
    {"n": 2**62, "x": 0.5, "ok": False, "mix": "1", "big": 0.5, "vector": 7, "text": "label"},
    {"mix": True, "long": "é" * 5000},
    {"mix": "pos", "long": ""},
]


def add_odd(store):
    return store.add_many(ROWS[:4], "m", 3, texts=["A", None, "C\0", "D"], metadata=ODD)


def add_numbered(store):
    labels = {"n": range(40), "even": [n % 2 == 0 for n in range(40)]}
    return store.add_many(ROWS, "m", 3, texts=[f"Row {n}" for n in range(40)], metadata=labels)


def copies(store):
    return [path for path in (store.path / "cache").rglob("*.rows") if path.stat().st_size]


def test_a_table_has_typed_columns_and_exact_bits(store):
    added = add_odd(store)
    table = store.to_arrow(added)
    assert table["id"].to_pylist() == added and table["name"].null_count == 4
    assert table["text"].to_pylist() == ["A", None, "C\0", "D"]
    assert np.stack(table["vector"].to_numpy()).tobytes() == ROWS[:4].astype("f4").tobytes()
    labels = table.select(table.column_names[table.column_names.index("text") + 1 : -1])
    assert {
        name: (str(labels[name].type), labels[name].to_pylist()) for name in labels.column_names
    } == {
        "n": ("int64", [1, 2**62, None, None]),
        "x": ("double", [1.0, 0.5, None, None]),
        "ok": ("bool", [True, False, None, None]),
        "mix": ("string", ["1", '"1"', "true", "pos"]),
        "big": ("string", ["9007199254740993", "0.5", None, None]),
        "metadata.name": ("string", ["a", None, None, None]),
        "metadata.metadata.name": ("string", ["b", None, None, None]),
        "metadata.vector": ("int64", [None, 7, None, None]),
        "metadata.text": ("string", [None, "label", None, None]),
        "long": ("string", [None, None, "é" * 5000, ""]),
    }


@given(
    st.text('"\\ 01.e-nultrfasNI[{') | st.booleans() | st.integers() | st.floats(allow_nan=False)
)
def test_any_cell_of_a_mixed_column_reads_back(value):
    assert repr(label_columns.decode(label_columns.encode(value))) == repr(value)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_an_export_is_that_table_and_reads_back_with_its_labels(local, tmp_path, suffix):
    trace = local.add(ROWS[4:9], "m", 3, text="A trace.", metadata={f"k{n}": n for n in range(50)})
    states = local.select([*add_odd(local), trace])
    local.export(states, path := tmp_path / f"a.{suffix}")
    written = pq.read_table(path) if suffix == "parquet" else pa.ipc.open_file(path).read_all()
    assert written.to_pydict() == local.to_arrow(states).to_pydict()
    with manifold.open(tmp_path / "away") as away:
        report = away.ingest(path)
        assert report.failed == report.warnings == []
        for old, new in zip(states, away.select(report.added), strict=True):
            labels = {key: value for key, value in new.metadata.items() if not is_reserved(key)}
            assert (new.text, labels) == (old.text, old.metadata)
            assert type(labels.get("mix")) is type(old.metadata.get("mix"))


def test_every_way_out_takes_a_filter(store, cli, tmp_path):
    added = add_numbered(store)
    where, kept = {"even": True, "n": {"lt": 7}}, added[0:7:2]
    assert store.to_arrow(where=where)["id"].to_pylist() == kept
    assert [item["id"] for item in store.dataset(added[2:], where=where)] == kept[1:]
    assert [state.id for state in next(store.batches(where=where))[0]] == kept
    cli("export", "--where", "even=true", "--where", "n<7", "-o", tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet")["id"].to_pylist() == kept


@pytest.mark.parametrize("call", ["to_arrow", "dataset"])
def test_what_is_not_one_matrix_is_refused(local, call):
    add_odd(local)
    with pytest.raises(manifold.InvalidInput, match="Use float32"):
        getattr(local, call)("model/m", dtype="bfloat16")
    with pytest.raises(manifold.InvalidInput, match="overflows float16"):
        getattr(local, call)("model/m", dtype="float16")
    local.add(ROWS[0], "m", 4)
    with pytest.raises(manifold.Incompatible, match="@3"):
        getattr(local, call)("model/m")
    gc.collect()
    assert copies(local) == []


def require_whole_epoch(dataset, added, **options):
    batches = list(DataLoader(dataset, 16, shuffle=True, generator=torch.manual_seed(0), **options))
    order = torch.cat([batch["n"] for batch in batches]).tolist()
    assert order != sorted(order) == list(range(40))
    for batch in batches:
        numbers = batch["n"].tolist()
        assert batch["vector"].numpy().tobytes() == ROWS[numbers].astype("f4").tobytes()
        assert batch["id"] == [added[n] for n in numbers]
        assert batch["text"] == [f"Row {n}" for n in numbers]
        assert torch.equal(batch["even"], batch["n"] % 2 == 0)


def test_a_shuffled_epoch_has_each_row_once_with_its_labels(store):
    added = add_numbered(store)
    dataset = store.dataset("model/m")
    dataset[0]["vector"][:] = 0
    require_whole_epoch(dataset, added)
    require_whole_epoch(pickle.loads(pickle.dumps(dataset)), added)
    assert [item["n"] for item in dataset] == list(range(40)) and dataset[-1]["n"] == 39
    assert next(iter(DataLoader(Subset(dataset, [7, 3]), 2)))["n"].tolist() == [7, 3]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_share_the_one_copy(local, start, workers):
    added = add_numbered(local)
    dataset = local.dataset("model/m")
    (local.path / "tables").rename(local.path / "hidden")  # So no worker can make its own.
    require_whole_epoch(dataset, added, num_workers=workers, multiprocessing_context=start)
    assert len(copies(local)) == 1
    del dataset
    gc.collect()
    assert copies(local) == []


def test_the_default_collate_takes_traces_and_missing_or_mixed_labels(local):
    dataset = local.dataset([*add_odd(local), local.add(ROWS[4:6], "m", 3)])
    (batch,) = DataLoader(dataset, 6)
    assert batch["vector"].numpy().tobytes() == ROWS[:6].astype("f4").tobytes()
    assert batch["row"].tolist() == [0, 0, 0, 0, 0, 1] and batch["id"][4] == batch["id"][5]
    np.testing.assert_equal(batch["ok"].numpy(), [1, 0, *[np.nan] * 4])
    assert batch["mix"] == ["1", '"1"', "true", "pos", "", ""]
    assert batch["n"][:3] == ["1", str(2**62), ""]  # A float would round it.
    assert batch["metadata.vector"][1] == 7
    assert list(local.dataset("model/m", "ok")[0]) == ["vector", "ok"]
    with pytest.raises(manifold.NotFound, match=r"no column 'okay'.*'ok'"):
        local.dataset("model/m", ["okay"])


def test_a_dataset_follows_edits_and_its_copy_goes_with_an_erased_state(store, local):
    added = add_numbered(store)
    dataset = store.dataset(added[:30])
    store.annotate(added[2], {"n": -1, "new": "yes"})
    assert (dataset[2]["n"], dataset[2]["new"], dataset[3]["new"]) == (-1, "yes", "")

    store.erase(added[35])
    assert dataset[29]["vector"].tobytes() == ROWS[29].astype("f4").tobytes()
    held = [path.open("rb") for path in copies(local)]
    assert len(held) == (store is local)
    assert store.erase(added[5]).remains == [] == copies(local)
    for file in held:
        with file:
            assert file.read() == b""
    for read in (lambda: dataset[0], lambda: len(dataset)):
        with pytest.raises(manifold.NotFound, match=f"{added[5][:8]} was removed"):
            read()


def test_a_dataset_learns_of_another_writers_edits(store, local):
    added = add_numbered(store)
    dataset = store.dataset(added)
    with manifold.open(local.path) as other:
        other.annotate(added[0], {"n": -1})
    until(lambda: dataset[0]["n"] == -1)


def test_a_killed_process_leaves_no_copy_for_good(local):
    add_numbered(local)
    first = local.dataset("model/m")
    (left := copies(local)[0].with_name("killed.rows")).write_bytes(b"rows")
    second = local.dataset("model/m")
    assert not left.exists() and len(copies(local)) == 2 and len(first) == len(second)


def test_memory_does_not_grow_with_the_rows(local, monkeypatch):
    monkeypatch.setattr("manifold.limits.FETCHED_BYTES", 2**18)
    for seed in range(32):
        local.add(np.full((64, 1024), seed + 1, "f4"), "m", 0)
    tracemalloc.start()
    try:
        dataset = local.dataset("model/m")
        total = sum(float(batch["vector"][:, 0].sum()) for batch in DataLoader(dataset, 32))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert total == 64 * sum(range(33)) and peak < 32 * 2**18 / 4
