"""Each format is read back by the other side's reader, or by one written from its description."""

import base64
import errno
import json
import zipfile
from pathlib import Path

import gguf
import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import manifold
from manifold import files
from tests.support import BF16, chat, ids, write_deposit, write_transcript
from tests.support.engine_server import MODEL, engine_server
from tests.support.tiny_models import WIDTH, plain_pass, tiny_model

ROWS = np.random.default_rng(0).normal(size=(12, 10)) * 100
DTYPES = [BF16, np.dtype("float16"), np.dtype("float32"), np.dtype("float64")]


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def add(store, rows, layer=3, dtype="float32", model="org/m", **more):
    return store.add(np.asarray(rows).astype(dtype), model=model, layer=layer, **more)


def same_bits(found, expected):
    found, expected = (np.atleast_2d(each) for each in (found, expected))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def test_the_engine_mounts_an_exported_state(local, out, tmp_path):
    vector = np.random.default_rng(1).normal(size=WIDTH).astype(BF16)
    parent = add(local, vector, 1, BF16, MODEL)
    local.export(add(local, vector, 1, BF16, MODEL, name="Joy", parents=parent), out)
    (source,) = out.iterdir()
    with (
        engine_server(tmp_path / "signals", sources=[out]) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=120) as http,
    ):
        http.post("/signals/inject", json={"source": str(source)}).raise_for_status()
        body = {"prompt": "The weather is", "max_tokens": 1, "return_token_ids": True}
        (choice,) = http.post("/v1/completions", json=body).json()["choices"]
    prompt = choice["prompt_token_ids"]
    edit = (1, len(prompt) - 1, lambda row: row + torch.from_numpy(vector.astype("f4")))
    (captured,) = map(local.get, local.ingest(tmp_path / "signals").added)
    for edits, is_close in [([edit], True), ([], False)]:
        expected = plain_pass(tiny_model(), prompt, edits)[1][captured.layer][-1]
        assert np.allclose(captured.tensor[0], expected, atol=1e-4) == is_close


def test_gguf_has_block_i_as_direction_i(store, out):
    store.declare_model("org/mé", 10, architecture="llama")
    states = [add(store, ROWS[n], n, dtype, "org/mé") for n, dtype in [(7, BF16), (1, "f2")]]
    assert store.export(states, out / "v.gguf").warnings == []
    reader = gguf.GGUFReader(out / "v.gguf")
    assert {key: f.contents() for key, f in reader.fields.items() if "GGUF" not in key} == {
        "general.architecture": "controlvector",
        "controlvector.model_hint": "llama",
        "controlvector.layer_count": 2,
        "manifold.model": "org/mé",
        "manifold.numbering": "block",
    }
    assert [tensor.name for tensor in reader.tensors] == ["direction.7", "direction.1"]
    for tensor, state in zip(reader.tensors, states, strict=True):
        assert tensor.data.shape == (10,)
        same_bits(tensor.data, state.tensor.astype("f4"))


def test_a_vllm_lens_vector_decodes_as_documented(store, out):
    states = [add(store, ROWS[0], 5, BF16), add(store, ROWS[1], 0, "f8")]
    assert store.export(states, out / "v.json").warnings == ["1 State rounded to float32."]
    (vector,) = json.loads((out / "v.json").read_text())
    tensor = vector.pop("activations")
    assert vector == {"layer_indices": [5, 0], "scale": 1.0, "norm_match": False}
    assert set(tensor) == {"data", "dtype", "shape"}
    rows = np.frombuffer(base64.b64decode(tensor["data"]), tensor["dtype"]).reshape(tensor["shape"])
    same_bits(rows, np.concatenate([state.tensor.astype("f4") for state in states]))


def test_steering_formats_refuse_what_their_engines_would_misplace(local, out):
    fine = add(local, ROWS[0])
    with pytest.raises(manifold.InvalidInput, match="from block 0"):
        local.export(add(local, ROWS[0], 0), out / "v.gguf")
    for other, said in [
        (add(local, ROWS[1], -1), "the embedding"),
        (add(local, ROWS[1], 4, site="final_norm"), "after the final norm"),
        (add(local, ROWS[:2], 4), "derive reduce"),
        (add(local, ROWS[1]), "both at layer 3"),
        (add(local, ROWS[1], 4, model="org/other"), "one model"),
        (add(local, ROWS[1] * 1e39, 4, "f8"), "overflows float32"),
    ]:
        for name in ("v.gguf", "v.json"):
            with pytest.raises(manifold.ManifoldError, match=said):
                local.export([fine, other], out / name)
    assert list(out.iterdir()) == []


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_arrays_keep_every_bit(local, out, dtype):
    states = [add(local, ROWS[:3], dtype=dtype), add(local, ROWS[3], dtype=dtype)]
    expected = ROWS[:4].astype(dtype)
    assert "unmarked" in local.export(states, out / "a.npy").warnings[0]
    same_bits(np.load(out / "a.npy"), expected.astype("f4") if dtype == BF16 else expected)

    local.export(states, out / "a.pt")
    assert zipfile.ZipFile(out / "a.pt").testzip() is None
    for mmap in (False, True):
        tensor = torch.load(out / "a.pt", weights_only=True, mmap=mmap)
        assert (str(tensor.dtype), tensor.data_ptr() % 64) == (f"torch.{dtype.name}", 0)
        same_bits(tensor.view(torch.uint8).numpy().view(dtype), expected)


def test_a_tensor_of_one_value_loads(local, out):
    local.export(add(local, [2.5]), out / "a.pt")
    assert torch.load(out / "a.pt", weights_only=True).tolist() == [[2.5]]


@pytest.mark.parametrize(
    ("own", "largest", "too_large", "to"),
    [
        (BF16, 65280, 65536, "float16"),
        ("f4", 65519, 65520, "float16"),
        ("f4", 3.38e38, 3.4e38, "bfloat16"),
        ("f8", 3.38e38, 1e300, "bfloat16"),
        ("f8", 3.4e38, 3.41e38, "float32"),
    ],
)
def test_narrowing_rounds_and_never_clips(local, out, own, largest, too_large, to):
    fits = add(local, [1 / 3, -largest], dtype=own)
    assert local.export(fits, out / "a.pt", dtype=to).warnings == [f"1 State rounded to {to}."]
    expected = torch.from_numpy(fits.tensor.astype("f8")).to(getattr(torch, to))
    assert torch.equal(torch.load(out / "a.pt"), expected)

    selection = [fits, add(local, [1, -too_large], dtype=own)]
    with pytest.raises(manifold.InvalidInput, match=f"overflows {to} in 1 of 2"):
        local.export(selection, out / "a.pt", dtype=to, overwrite=True)
    assert torch.equal(torch.load(out / "a.pt"), expected)
    assert list(out.iterdir()) == [out / "a.pt"]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_table_has_a_row_for_each_row(store, out, inbox, suffix, monkeypatch):
    monkeypatch.setattr("manifold.codecs.arrow_parquet._GROUP_ROWS", 2)
    deposit = write_deposit(inbox, "a", ROWS[:1].astype(BF16), session="s")
    write_transcript(inbox / "t.jsonl", chat("talk", "a"))
    store.ingest(inbox)
    states = [store.name("a", "Ghöst"), add(store, ROWS[1:4], -1, "f2"), add(store, ROWS[4])]
    store.export("model/*", path := out / f"t.{suffix}")
    if suffix == "parquet":
        table, groups = pq.read_table(path), pq.ParquetFile(path).num_row_groups
    else:
        table, groups = pa.ipc.open_file(path).read_all(), pa.ipc.open_file(path).num_record_batches
    assert (groups, table.schema.field("vector").type) == (3, pa.list_(pa.float32(), 10))
    rows = table.to_pylist()
    assert list(rows[0].items())[:-1] == [
        *{"id": states[0].id, "name": "Ghöst", "model": "org/m", "layer": 3}.items(),
        *{"site": "residual", "policy": "last", "dtype": "bfloat16", "row": 0}.items(),
        *{"conversation": "talk", "session": "s", "source": deposit.name}.items(),
        *{"key": None, "place": None, "token_id": None}.items(),
        ("text", "Reply 1."),
    ]
    places = [(state, number) for state in states for number in range(state.rows)]
    for row, (state, number) in zip(rows, places, strict=True):
        assert (row["id"], row["layer"], row["row"]) == (state.id, state.layer, number)
        same_bits(np.float32(row["vector"]).astype(row["dtype"]), state.tensor[number])


def test_a_table_widens_to_its_widest_state(local, out):
    local.export(
        [add(local, ROWS[0], dtype=BF16), add(local, ROWS[1], dtype="f8")], out / "t.arrow"
    )
    assert pa.ipc.open_file(out / "t.arrow").read_all()["vector"][1].as_py() == ROWS[1].tolist()
    local.export("model/*", out / "t.parquet", dtype="float16")
    assert pq.read_table(out / "t.parquet")["dtype"].to_pylist() == ["float16"] * 2


def test_batches_keep_rows_and_states_in_step(store, monkeypatch):
    monkeypatch.setattr("manifold.limits.FETCHED_BYTES", 100)
    many = store.add_many(ROWS[:7].astype(BF16), model="org/m", layer=3)
    trace = add(store, ROWS[7:], dtype=BF16)
    found = list(store.batches([*many[::-1], trace], size=5))
    assert [len(states) for states, _ in found] == [5, 5, 2]
    assert [i for states, _ in found for i in ids(states)] == many[::-1] + [trace.id] * 5
    expected = np.concatenate([ROWS[6::-1], ROWS[7:]]).astype(BF16)
    same_bits(np.concatenate([matrix for _, matrix in found]), expected.astype("f4"))
    same_bits(next(store.batches(trace, dtype="bfloat16"))[1], expected[7:])

    batches = store.batches(many, size=1)
    next(batches)
    store.remove(many[-2])
    with pytest.raises(manifold.NotFound, match="was removed"):
        list(batches)
    add(store, ROWS[0], 4)
    with pytest.raises(manifold.Incompatible, match="@3"):
        store.batches("model/*")
    with pytest.raises(manifold.InvalidInput, match="size"):
        store.batches(trace, size=0)


def test_more_states_than_one_request_carries(store, out):
    matrix = np.random.default_rng(2).normal(size=(450, 4)).astype("f2")
    added = store.add_many(matrix, model="org/m", layer=3)
    assert store.export("model/*", out / "a.npy").states == added
    same_bits(np.load(out / "a.npy"), matrix)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_that_turns_up_meanwhile_is_kept(out, monkeypatch, has_links):
    def no_links(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", no_links)
    with pytest.raises(manifold.Conflict), files.write_new_file(out / "a", overwrite=False) as file:
        file.write(b"ours")
        assert not (out / "a").exists()
        (out / "a").write_bytes(b"theirs")
    with files.write_new_file(out / "b", overwrite=False) as file:
        file.write(b"ours")
    assert {path.name: path.read_bytes() for path in out.iterdir()} == {
        "a": b"theirs",
        "b": b"ours",
    }


def test_a_folder_that_fails_halfway_can_be_exported_again(local, out):
    first, trace = add(local, ROWS[0]), add(local, ROWS)
    (held,) = (path for path in (local.path / "tensors").rglob("*") if path.is_file())
    content = held.read_bytes()
    held.unlink()
    with pytest.raises(manifold.Damaged):
        local.export([first, trace], out)
    assert list(out.iterdir()) == []
    held.write_bytes(content)
    local.export(trace, out)
    with pytest.raises(manifold.Conflict, match="--overwrite"):
        local.export([first, trace], out)
    assert [path.stem for path in out.iterdir()] == [trace.id]


def test_wrong_calls_are_refused(store, out):
    one, two, wide = add(store, ROWS[0]), add(store, ROWS[1]), add(store, [1.0], model="org/w")
    for selection, path, options, said in [
        (one, "a.csv", {}, "No format has the suffix"),
        (one, "a.npy", {"format": "csv"}, "not a format"),
        (one, "a.npy", {"dtype": "int8"}, "not a dtype"),
        (one, "a.npy", {"dtype": "bfloat16"}, "has no bfloat16"),
        (one, "a.safetensors", {"dtype": "float16"}, "keeps a State's bits"),
        ([one, two], "a.safetensors", {}, "Give a folder"),
        ([one, wide], "a.parquet", {}, "one width"),
        ([], "a.npy", {}, "empty"),
        (one, "", {"format": "npy", "overwrite": True}, "is a folder"),
        (one, "missing/a.npy", {}, "folder exists"),
        (one, "a" * 300 + ".npy", {}, "Cannot write"),
        (one, "a\0.npy", {}, "not a path"),
    ]:
        with pytest.raises(manifold.ManifoldError, match=said):
            store.export(selection, out / path, **options)
    with pytest.raises(manifold.InvalidInput, match="not a path on this machine"):
        store.export(one, "s3://bucket/a.npy")
    assert list(out.iterdir()) == []


def test_the_route_gives_the_same_files(local, url, out, monkeypatch):
    state, other = add(local, ROWS[0], dtype=BF16, name="Joy"), add(local, ROWS[1], 0)
    with httpx.Client(base_url=f"{url}/v1", trust_env=False, timeout=60) as http:
        for name in ("gguf", "vllm-lens", "npy", "pt", "parquet", "arrow"):
            reply = http.get("/states/Joy/tensor", params={"format": name})
            path = out / reply.headers["content-disposition"].split('"')[1]
            assert local.export(state, path).format == name
            assert reply.content == path.read_bytes()
        assert http.get(f"/states/{other.id}/tensor?format=gguf").status_code == 422
        assert http.get("/states/Joy/tensor?format=csv").status_code == 422
        assert http.get("/tensors", params={"id": [state.id] * 201}).status_code == 422
        monkeypatch.setattr("manifold.limits.FETCHED_BYTES", 30)
        assert http.get("/tensors", params={"id": ids([state, other])}).status_code == 413
        assert http.get("/tensors", params={"id": other.id}).status_code == 200


def test_the_command(local, cli, out):
    state = add(local, ROWS[0], name="Joy")
    assert "1 State" in cli("export", "Joy", "-o", out / "a.npy")
    assert "--overwrite" in cli("export", "Joy", "-o", out / "a.npy", status=1)
    words = ["--format", "pt", "--dtype", "float16", "--overwrite", "--json"]
    assert cli("export", "model/*@3", "-o", out / "a.npy", *words) == {
        "path": str(out / "a.npy"),
        "format": "pt",
        "dtype": "float16",
        "states": [state.id],
        "warnings": ["1 State rounded to float16."],
    }
    same_bits(torch.load(out / "a.npy").numpy(), state.tensor.astype("f2"))


@pytest.mark.parametrize("suffix", ["gguf", "json", "npy", "pt", "parquet", "arrow"])
def test_what_goes_out_comes_in_again(local, cli, out, tmp_path, suffix):
    states = [add(local, ROWS[0], 2, BF16), add(local, ROWS[1], 7, BF16)]
    if suffix in ("parquet", "arrow"):
        states += [add(local, ROWS[2:5], -1, "f2"), add(local, ROWS[5], 7, "f8", site="final_norm")]
    cli("export", "model/*", "-o", path := out / f"a.{suffix}")
    untold = {"json": "--model org/m"} | dict.fromkeys(
        ("npy", "pt"), "--model org/m --axes layer,width --layers 2,7 --numbering block"
    )
    cli("ingest", path, "--store", tmp_path / "away", *untold.get(suffix, "").split())
    with manifold.open(tmp_path / "away") as away:
        back = {state.space: state.tensor for state in away.states()}
    assert back.keys() == {state.space for state in states}
    for state in states:
        dtype = "float32" if suffix in ("gguf", "json", "npy") else state.dtype
        same_bits(back[state.space], state.tensor.astype(dtype))


@pytest.mark.parametrize("layers", [[1, 2], [], [-1], ["1"], None])
def test_a_steering_vector_with_wrong_layers_is_refused(local, out, layers):
    local.export(add(local, ROWS[0]), path := out / "v.json")
    path.write_text(json.dumps([json.loads(path.read_text())[0] | {"layer_indices": layers}]))
    report = local.ingest(path, "org/m")
    assert (report.added, [notice.code for notice in report.failed]) == ([], ["invalid_input"])
