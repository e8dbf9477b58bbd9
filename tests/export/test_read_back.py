"""Whatever Manifold writes, it reads back: at any size, and whatever its labels hold."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import manifold
from manifold import adapters, limits
from manifold.codecs import safetensors
from tests.support import BF16, safetensors_bytes, write_aliases, write_deposit
from tests.support.tiny_models import tiny_engine

ROWS = np.random.default_rng(0).normal(size=(3000, 2)).astype("f4")
TABLES = ["parquet", "arrow"]


@pytest.fixture
def away(tmp_path):
    with manifold.open(tmp_path / "away") as store:
        yield store


@pytest.fixture
def tight_limits(monkeypatch):
    """Limits that ROWS passes several times over."""
    monkeypatch.setattr(limits, "ROWS", 100)
    monkeypatch.setattr(limits, "FILE_BYTES", 8000)
    monkeypatch.setattr("manifold.codecs.arrow_parquet._GROUP_ROWS", 700)


def contents(store):
    return sorted((str(s.space), s.policy, s.dtype, s.tensor.tobytes()) for s in store.states())


def ingest(store, path, **options):
    report = store.ingest(path, **options)
    assert report.failed == report.skipped == []
    return report


@pytest.mark.parametrize("name", ["states/", "a.parquet", "a.arrow"])
def test_traces_over_the_limits(local, store, away, tmp_path, tight_limits, name):
    for rows in (ROWS, ROWS[:1], ROWS[5:300].astype("f2"), ROWS[:256].astype(BF16)):
        local.add(rows, "m", 0, policy="all")
    store.export("model/*", f"{tmp_path}/{name}")
    ingest(away, tmp_path / name)
    assert contents(away) == contents(local)


@pytest.mark.parametrize("suffix", ["npy", "pt"])
def test_a_matrix_over_the_limits(local, away, tmp_path, tight_limits, suffix):
    local.export(local.add(ROWS[:900], "m", 0), path := tmp_path / f"a.{suffix}")
    for axes, count in [("position,width", 1), ("sample,width", 900)]:
        added = ingest(away, path, model="m", layer=0, axes=axes).added
        found = np.concatenate([matrix for _, matrix in away.batches(added, 100)])
        assert (len(added), found.tobytes()) == (count, ROWS[:900].tobytes())


def test_other_files_are_still_held_to_the_limits(local, inbox, tight_limits):
    write_deposit(inbox, "long", ROWS, layers=[0] * len(ROWS), token_reduce="all")
    np.save(inbox / "trace.npy", ROWS)
    pq.write_table(pa.table({"vector": ROWS.tolist()}), inbox / "table.parquet")
    report = local.ingest(inbox, "org/m", 0, axes="position,width")
    assert [notice.code for notice in report.failed] == ["too_large"] * 3


@pytest.mark.parametrize("suffix", TABLES)
def test_a_table_of_several_models(store, away, tmp_path, suffix):
    away.declare_model("org/a", 2, blocks=2)
    places = [("org/b", 9), ("org/a", 1), ("org/b", 8), ("org/a", 0)]
    states = [store.add(row, *place) for row, place in zip(ROWS, places, strict=False)]
    store.export(states, path := tmp_path / f"a.{suffix}")
    for options in ({"as_model": "org/a"}, {"model": "org/a"}):
        assert away.ingest(path, **options).failed and len(away) == 0
    ingest(away, path)
    assert contents(away) == contents(store)
    assert [notice.code for notice in away.ingest(path).skipped] == ["present"]


def test_a_table_that_packs_well_is_no_bomb(local, away, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 0)
    local.export(local.add(np.ones((2000, 256), "f2"), "m", 0), path := tmp_path / "a.parquet")
    ingest(away, path)
    assert contents(away) == contents(local)


@pytest.mark.parametrize("suffix", TABLES)
def test_token_ids_across_batches(local, away, tmp_path, tight_limits, suffix):
    tokens = np.arange(1800).reshape(2, 900)
    np.savez(tmp_path / "a.npz", acts=ROWS[:1800].reshape(2, 900, 2), token_ids=tokens)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "FILE_BYTES", 2**20)
        ingest(local, tmp_path / "a.npz", model="m", layer=0, axes="sample,position,width")
    local.export("model/*", path := tmp_path / f"a.{suffix}")
    found = [away.get(each).token_ids.tolist() for each in ingest(away, path).added]
    assert sorted(found) == tokens.tolist()


def test_a_state_from_an_array_with_the_longest_key(store, away, tmp_path):
    np.savez(tmp_path / "a.npz", **{"k" * limits.LABEL_LENGTH: ROWS[0]})
    added = ingest(store, tmp_path / "a.npz", model="m", layer=0).added
    store.export(added, path := tmp_path / "a.safetensors")
    assert ingest(away, path).added == added


def test_positions_that_float32_would_round(local, away, tmp_path):
    positions = [2**24 + 1, 1 - 2**31]
    tensors = {"residual": ROWS[:2], "residual.index": np.float64([[p, 0] for p in positions])}
    path = tmp_path / "deposit"
    path.write_bytes(safetensors_bytes(tensors, {"model": "m", "token_reduce": "all"}))
    local.export(ingest(local, path).added, path := tmp_path / "a.safetensors")
    assert away.get(*ingest(away, path).added).positions.tolist() == positions


def test_metadata_that_no_header_holds_is_refused_unwritten(local, inbox, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors, "_HEADER_BYTES", 30_000)
    added = ingest(local, write_deposit(inbox, "a", note="x" * 20_000)).added
    with pytest.raises(manifold.TooLarge, match="Export a table"):
        local.export(added, path := tmp_path / "a.safetensors")
    assert not path.exists()


@pytest.mark.parametrize("suffix", ["gguf", "json"])
def test_the_widest_and_deepest_steering_vector(local, away, tmp_path, monkeypatch, suffix):
    state = local.add(np.resize(ROWS, limits.WIDTH), "m", limits.LAYER, policy="derived")
    local.export(state, path := tmp_path / f"a.{suffix}")
    ingest(away, path, model="m")
    assert contents(away) == contents(local)
    monkeypatch.setattr(limits, "FILE_BYTES", path.stat().st_size - 1)
    with pytest.raises(manifold.TooLarge, match="fewer layers"):
        local.export(state, path, overwrite=True)


def test_pairs_over_the_limits(tmp_path, tight_limits):
    pairs = adapters.pairs_from_arrays(ROWS, 2 * ROWS, "m", layer=0)
    adapters.write_pairs(pairs, path := tmp_path / "pairs.safetensors")
    assert adapters.read_pairs(path).y.tobytes() == (2 * ROWS).tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("request_id", ["cmpl-1", ""])
def test_a_deposit_too_large_to_upload_goes_by_layer(
    local, url, away, inbox, monkeypatch, request_id
):
    monkeypatch.setattr(limits, "BODY_BYTES", 2**15)
    monkeypatch.setattr("manifold.ingest.uploads._LARGEST_FILE", 20_000)
    monkeypatch.setattr("manifold.ingest.uploads._ARCHIVE_BYTES", 20_000)
    layers = [4, 9, 1] * 1000
    path = write_deposit(inbox, request_id, ROWS, layers, token_reduce="all")
    ingest(away, path)
    with manifold.connect(url) as remote:
        remote.ingest(write_aliases(inbox / "names.json", {"Deep": path}))
        ingest(remote, path)
        whole = write_deposit(inbox, "one", ROWS, [2] * 3000, token_reduce="all")
        assert [notice.code for notice in remote.ingest(whole).failed] == ["too_large"]
    assert len(local) == 3 and local.get("Deep").layer == 9
    for state in away.states():
        assert local.get(state.id).metadata == state.metadata


@pytest.mark.slow
def test_a_capture_too_large_for_one_request(local, url, monkeypatch):
    prompts = [f"Prompt {number}." for number in range(9)]
    monkeypatch.setattr(limits, "JSON_BODY_BYTES", 2000)
    with manifold.connect(url) as remote:
        runs = remote.capture(tiny_engine(), prompts)
    assert [local.turns(run.conversation)[0].text for run in runs] == prompts
    assert [run.states[0].request_id for run in runs] == [run.request_id for run in runs]


def test_propositions_with_odd_characters(local, cli, tmp_path):
    text = 'Ana owns\u2028the "index\0er".\r\nDon\'t delete \ufeff\x1a the logs \U0001f600.'
    turn = {"conversation": "a\nb", "speaker": "user", "text": text}
    (path := tmp_path / "turns.jsonl").write_text(json.dumps(turn))
    ingest(local, path)
    before = local.propositions()
    path.write_text(cli("propositions", "export"))
    assert local.import_propositions(path) == len(before) > 0
    assert local.propositions() == before
