"""Activations that other tools made."""

import fcntl
import json
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pytest
import torch

import manifold
from manifold.ingest import decode
from manifold.ingest.sources import SourceFile
from manifold.ingest.watch import watch
from manifold.schemas.ingest import IngestOptions
from tests.support import BF16, output_of, python, write_deposit
from tests.support.array_files import (
    answered,
    control_vector,
    lens,
    offered,
    pt,
    seeds,
    table,
    values,
    vllm,
    written,
)


@pytest.fixture
def file(inbox):
    def put(data, name="no suffix"):
        (inbox / name).write_bytes(data)
        return inbox / name

    return put


@pytest.fixture(params=["at once", "in parts"])
def parts(request, monkeypatch):
    if request.param == "in parts":
        monkeypatch.setattr("manifold.ingest.decode._PART_BYTES", 2**13)


def ingested(store, path, model="m", **options):
    report = store.ingest(path, model, **options)
    assert not report.failed
    return [store.get(state_id) for state_id in report.added]


def refusal(store, path, model="m", **options):
    before, report = len(store), store.ingest(path, model, **options)
    assert (len(store), report.added, len(report.failed)) == (before, [], 1)
    return report.failed[0].reason


def assert_bits(states, expected):
    found = [(state.tensor.dtype, state.tensor.tobytes()) for state in states]
    assert found == [(each.dtype, each.tobytes()) for each in expected]


def test_81_layers_by_10_prompts_are_one_command(store, file):
    layers = values(81, 10, 8, dtype=np.float16)
    layers[0] = layers[0, 0]
    path = file(written(np.savez_compressed, **{str(k): a for k, a in enumerate(layers)}), "a.npz")
    options = {"axes": "layer,sample,width", "numbering": "hf", "blocks": 80}
    added = store.ingest(path, "m", **options).added
    assert len(set(added)) == len(store) == 810
    assert store.get(added[3]).space == ("m", -1, "residual")
    assert store.get(added[-1]).space == ("m", 79, "final_norm")
    state = store.get(f"{added[3]}@11")
    assert_bits([state], [layers[12, 3]])
    assert (state.source, state.metadata["key"], state.metadata["place"]) == (
        "a.npz",
        "12",
        "[3, :]",
    )
    again = store.ingest(path.rename(path.with_name("moved")), "m", **options, key="1*")
    assert (again.added, [notice.code for notice in again.skipped]) == ([], ["present"])


@pytest.mark.parametrize("order", ["C", "F", "big-endian"])
@pytest.mark.parametrize("axes", ["sample,layer,position", "position,sample,layer"])
def test_axes_in_any_order(local, file, parts, axes, order):
    usual = values(2, 3, 4, 8)
    moved = np.einsum(f"slpw->{''.join(axis[0] for axis in axes.split(','))}w", usual)
    saved = moved.astype(">f4", order="C") if order == "big-endian" else moved.copy(order)
    path = file(written(np.save, saved))
    states = ingested(local, path, axes=f"{axes},width", layers=[9, 2, 5], numbering="block")
    assert [state.layer for state in states] == [9, 2, 5] * 2
    assert_bits(states, usual.reshape(6, 4, 8))


@pytest.mark.parametrize(
    ("policy", "rows", "tokens"),
    [
        ("last", [[0, 1]], [8]),
        ("first", [[1, 0]], [7]),
        ("mean", [[0.5, 0.5]], None),
        ("all", [[1, 0], [0, 1]], [7, 8]),
    ],
)
def test_padding_on_either_side_is_left_out(local, file, policy, rows, tokens):
    padded = np.float32([[[1, 0], [0, 1], [9, 9]], [[9, 9], [1, 0], [0, 1]]])
    mask, ids = [[1, 1, 0], [0, 1, 1]], [[7, 8, -1], [-1, 7, 8]]
    options = {"layer": 3, "axes": "sample,position,width", "policy": policy}
    path = file(written(np.savez, h=padded, attention_mask=mask, input_ids=ids))
    states = ingested(local, path, **options)
    assert [state.tensor.tolist() for state in states] == [rows, rows]
    assert [s.token_ids if tokens is None else s.token_ids.tolist() for s in states] == [tokens] * 2
    path = file(written(np.savez, h=padded, pad_mask=mask))
    assert "--mask pad_mask" in refusal(local, path, **options)
    assert [s.tensor.tolist() for s in ingested(local, path, **options, mask="pad_mask")] == [
        rows
    ] * 2


@pytest.mark.parametrize(
    ("numbering", "layers", "last_site"),
    [
        ("block", [1, 2, 3], "residual"),
        ("repeng", [1, 2, 3], "final_norm"),
        ("cvector-generator", [0, 1, 2], "residual"),
    ],
)
def test_a_control_vector_needs_its_writer(local, file, numbering, layers, last_site):
    directions = dict(enumerate(values(3, 8), 1))
    path = file(control_vector(directions), "repeng_layer_3.gguf")
    assert "writers differ by one layer" in refusal(local, path)
    states = ingested(local, path, numbering=numbering, blocks=4)
    assert ([s.layer for s in states], states[-1].site) == (layers, last_site)
    assert {state.policy for state in states} == {"derived"}
    assert_bits(states, directions.values())


def test_what_a_file_says_is_used_and_never_overruled(local, file):
    path = file(control_vector({5: values(8)}, model="org/m", numbering="block"))
    assert "--model says" in refusal(local, path, "org/other")
    assert "its numbering is block" in refusal(local, path, None, numbering="vllm")
    assert "It says layer 5" in refusal(local, path, None, layer=4)
    assert [state.space for state in ingested(local, path, None)] == [("org/m", 5, "residual")]


def test_the_last_hugging_face_state_is_after_the_norm(local, file, cli):
    hidden = values(3, 1, 4, 8, dtype=BF16)
    path = file(pt(tuple(torch.from_numpy(hidden.view(np.int16)).view(torch.bfloat16))))
    options = {"axes": "layer,sample,position,width", "numbering": "hf"}
    assert "--blocks 2" in refusal(local, path, **options)
    assert "1 blocks does not have" in refusal(local, path, **options, blocks=1)
    cli("model", "declare", "m", "--width", 8, "--blocks", 2)
    states = ingested(local, path, **options)
    assert [s.space[1:] for s in states] == [(-1, "residual"), (0, "residual"), (1, "final_norm")]
    assert_bits(states, hidden)


def test_a_transformer_lens_cache_says_its_layers(local, file):
    stream = torch.from_numpy(values(3, 1, 4, 8))
    cache = {"hook_embed": stream[0], "blocks.0.attn.hook_z": stream[0, ..., :2]}
    for block in range(2):
        cache[f"blocks.{block}.hook_resid_pre"] = stream[block]
        cache[f"blocks.{block}.hook_resid_mid"] = stream[block] + 1
        cache[f"blocks.{block}.hook_resid_post"] = stream[block + 1]
    states = ingested(local, file(pt(cache)))
    assert [state.layer for state in states] == [-1, 0, 1]
    assert_bits(states, stream.numpy())
    assert local.get(f"{states[0].id}@1") == states[2]


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_strided_slice_in_a_nested_dict(store, file, as_zip):
    parent = torch.from_numpy(values(8, 6, dtype=np.float64))
    saved = {"run": {"layers": {4: parent[:, 2]}}, "seed": 1}
    (state,) = ingested(
        store, file(pt(saved, _use_new_zipfile_serialization=as_zip)), numbering="vllm"
    )
    assert state.layer == 3
    assert_bits([state], [parent.numpy()[:, 2]])


def test_a_pickle_is_never_run(local, file, tmp_path):
    class Runs:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    assert "weights_only" in refusal(local, file(pt({"a": Runs()})), layer=0)
    assert "no array of" in refusal(local, file(written(np.save, np.array([Runs()]))), layer=0)
    assert not (tmp_path / "ran").exists()


def test_without_torch_the_refusal_says_how_to_get_it(local, file, monkeypatch):
    path = file(pt(torch.ones(8)))
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install '.[torch]'" in refusal(local, path, layer=0)


@pytest.mark.parametrize("layers_first", [False, True])
def test_stock_vllm(store, file, layers_first):
    hidden = values(2, 3, 8, dtype=BF16)
    path = file(vllm(hidden if layers_first else hidden.swapaxes(0, 1).copy(), [5, 6, 7]))
    assert "which 2 layers" in refusal(store, path, numbering="vllm")
    states = ingested(store, path, layers="0,28", numbering="vllm")
    assert [s.space[1:] for s in states] == [(-1, "residual"), (27, "residual")]
    assert states[1].token_ids.tolist() == [5, 6, 7]
    assert_bits(states, hidden)
    square = file(vllm(values(2, 2, 8), [5, 6]))
    assert "--axes" in refusal(store, square, layers="0,28", numbering="vllm")


def test_a_held_lock_means_not_finished_yet(local, file, inbox):
    whole = vllm(values(3, 1, 8), [5, 6, 7])
    options = IngestOptions(model="m", layer=4, numbering="vllm")
    looks = watch(local, [str(inbox)], options, interval=0)
    with file(b"", "r.safetensors.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for data in (b"", whole[:20], whole):
            file(data, "r.safetensors")
            report = next(looks)
            assert (report.failed, [notice.code for notice in report.skipped]) == ([], ["locked"])
    assert [local.get(state_id).layer for state_id in next(looks).added] == [3]


def test_vllm_lens_replies(store, file):
    hidden = values(2, 3, 8, dtype=BF16)
    choice = {"prompt_token_ids": [1, 2], "token_ids": [3, 4]}
    path = file(lens(hidden, choices=[choice], hook_results="not base64"))
    assert "--layers 15,20" in refusal(store, path, None, layers=[20, 15])
    assert_bits(ingested(store, path, None, layers=[15, 20]), hidden)
    state = store.get("cmpl-0123456789abcdef@15")
    assert (state.model, state.token_ids.tolist()) == ("org/m", [1, 2, 3])

    chunk = {"id": "chat-1", "object": "chat.completion.chunk", "model": "org/m", "choices": []}
    events = [chunk, {"activations": json.loads(lens(hidden))["activations"]}]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n"
    states = ingested(store, file(stream.encode()), None, layers=[15, 20], policy="last")
    assert_bits(states, hidden[:, -1])
    assert states[0].request_id == "chat-1"
    assert "plugin" in refusal(store, file(json.dumps(chunk).encode()), None, layer=1)


@pytest.mark.parametrize("kind", ["parquet", "file", "stream", "zstd"])
def test_tables(local, file, kind):
    vectors = values(700, 8)
    added = local.ingest(file(table(kind, vectors, label=range(700))), "m", 2).added
    assert_bits(map(local.get, added[::233]), vectors[::233])
    lists = pa.array(vectors[:2].tolist(), pa.list_(pa.float32()))
    path = file(table(kind, lists, layer=[4, 7], model=["a", "a"]))
    states = ingested(local, path, None, numbering="block-input")
    assert [state.space[:2] for state in states] == [("a", 3), ("a", 6)]
    assert_bits(states, vectors[:2])
    for uneven in ([[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]], [[1.0, 2.0], None], [[1.0, None]]):
        assert "nulls, or rows" in refusal(local, file(table(kind, uneven)), "w", layer=0)


def test_any_damage_to_a_parquet_footer_is_survived():
    whole = table("parquet", values(3, 4))
    options, refused = IngestOptions(model="m", layer=0), 0
    for at in range(len(whole) - 8 - int.from_bytes(whole[-8:-4], "little"), len(whole)):
        for bit in (1, 2, 16):
            data = whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :]
            try:
                decode.decode_arrays(SourceFile("f", "arrays", data), options)
            except manifold.InvalidInput:
                refused += 1
    assert refused > 100


def test_a_table_that_manifold_exported_needs_no_options(local, file):
    rows = values(3, 8, dtype=BF16)
    columns = {"id": ["a", "a", "b"], "name": [None, None, "Ghost"], "row": [0, 1, 0]}
    columns |= {"model": ["m"] * 3, "layer": [2, 2, 5], "dtype": ["bfloat16"] * 3}
    columns |= {"site": ["residual", "residual", "final_norm"], "policy": ["all", "all", "last"]}
    states = ingested(local, file(table("parquet", rows.astype(np.float32), **columns)), None)
    assert [(*s.space, s.policy) for s in states] == [
        ("m", 2, "residual", "all"),
        ("m", 5, "final_norm", "last"),
    ]
    assert_bits(states, [rows[:2], rows[2]])
    columns["row"] = [1, 0, 0]
    assert "in order" in refusal(local, file(table("parquet", rows.astype("f4"), **columns)))


def test_the_command_in_a_refusal_works_once_it_is_filled_in(local, file, cli):
    for name, examples in seeds().items():
        for data in examples:
            path = file(data, f"it's {name}")
            words = ["ingest", path, "--key", "nothing"]
            for _ in range(4):
                given = {n[2:]: value for n, value in zip(words[2::2], words[3::2], strict=True)}
                if not (failed := local.ingest(path, **given, dry_run=True).failed):
                    break
                assert failed[0].reason.count(" file holds '") == 1
                words = answered(offered(failed[0].reason), failed[0].reason)
            assert cli(*words, "--json")["added"]


def test_strays_do_not_spoil_a_folder_of_captures(store, file, inbox):
    write_deposit(inbox, "a")
    file(written(np.save, values(3, 8)), "a.npy")
    file(control_vector({}, "llama"), "model.gguf")
    file(pt({"a": np.ones(8)}), "pickle.pt")
    report = store.ingest(inbox)
    assert (len(report.added), report.failed) == (1, [])
    assert [notice.code for notice in report.skipped] == ["unexplained"] * 3
    assert len(store.ingest(inbox, axes="sample,width").failed) == 3


def test_a_file_is_taken_whole_or_not_at_all(local, file, parts):
    rows = values(40, 8)
    rows[-1, 2] = np.inf
    path = file(written(np.save, rows))
    assert "'array'[39, :]" in refusal(local, path, layer=0, axes="sample,width")
    damaged = bytearray(written(np.savez, a=values(900, 8)))
    damaged[25_000] ^= 1
    assert "CRC" in refusal(local, file(damaged), layer=0, axes="sample,width")
    assert not local.models()


def test_dry_runs_tombstones_and_restore(local, file, parts):
    path, options = file(written(np.save, values(40, 8))), {"layer": 0, "axes": "sample,width"}
    planned = local.ingest(path, "m", **options, dry_run=True).added
    assert (len(planned), len(local)) == (40, 0)
    assert local.ingest(path, "m", **options).added == planned
    local.remove(planned[30])
    assert [notice.code for notice in local.ingest(path, "m", **options).skipped] == ["removed"]
    report = local.ingest(path, "m", **options, restore=True)
    assert (report.added, report.skipped) == ([planned[30]], [])


def test_bombs_and_absurd_shapes(local, file):
    def header(*shape):
        fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
        return written(np.lib.format.write_array_header_1_0, fields)

    def zipped(buffer):
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("a.npy", header(2**12, 2**13) + bytes(2**27))

    reply = lens(values(1, 1, 8))
    cases = [
        (header(2**40, 2**40), "ends early"),
        (header(-1, 8), "impossible shape"),
        (written(zipped), "would unpack"),
        (table("zstd", np.zeros((2**8, 2**17), "f4")), "would unpack"),
        (table("parquet", np.zeros((2**8, 2**17), "f4")), "would unpack"),
        (pt(torch.zeros(8).expand(2**30, 8)), "would unpack"),
        (reply.replace(b"[1, 1, 8]", b"[1, 99999999, 8]"), "would unpack"),
        (lens(np.zeros((1, 2**12, 8), "f4")).replace(b"4096", b"1"), "does not fit its shape"),
        (b"GGUF\3\0\0\0" + b"\xff" * 16, "cut short"),
    ]
    for data, cause in cases:
        assert cause in refusal(local, file(data), None, as_model="m", layer=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axes", "limit"), [("sample,width", "250,000"), ("position,width", "2,000,000")]
)
def test_an_upload_of_too_many_rows(local, url, file, axes, limit):
    path = file(written(np.save, np.ones((2**21 + 1, 1), "f2")))
    with manifold.connect(url) as remote:
        assert f"the limit is {limit}" in refusal(remote, path, "m", layer=0, axes=axes)
    assert len(local) == 0


@pytest.mark.parametrize(
    "options",
    [{"axes": "width,sample"}, {"axes": "layer,layer,width"}, {"layers": "3,3"}, {"layers": "9-1"}],
)
def test_senseless_options(store, inbox, options):
    with pytest.raises(manifold.InvalidInput, match="is not a list of"):
        store.ingest(inbox, **options)


_PEAK = """
import re, sys, manifold, manifold.limits
from pathlib import Path
def peak(): return int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
manifold.limits.FILE_BYTES = 2**24
store, peaks = manifold.open(sys.argv[1]), []
for path in sys.argv[2:]:
    report = store.ingest(path, "m", 0, axes="sample,position,width")
    peaks.append((len(report.added), peak() // 1024))
print(*peaks[0], *peaks[1])
"""


def test_a_large_array_streams(tmp_path):
    trace = values(512, 1024)
    for name, samples in (("small.npy", 20), ("large.npy", 200)):
        np.save(tmp_path / name, np.broadcast_to(trace, (samples, *trace.shape)))
    paths = [tmp_path / name for name in ("store", "small.npy", "large.npy")]
    few, before, many, after = map(int, output_of(python("-c", _PEAK, *paths)).split())
    paths[2].unlink()
    assert (few, many) == (20, 200)
    assert after - before < 100, "MiB more, for a file of 400"


def test_from_a_bucket(local, file, bucket, s3):
    data, name = written(np.save, values(3, 8)), bucket.removeprefix("s3://").partition("/")[0]
    s3.put_object(Bucket=name, Key="acts/a", Body=data)
    options = {"layer": 1, "axes": "sample,width"}
    assert_bits(ingested(local, f"s3://{name}/acts", **options), values(3, 8))
    assert not ingested(local, file(data), **options)


def norms(states):
    return [float(np.linalg.norm(state.tensor.astype(np.float64))) for state in states]


def test_real_files(local, shared_data):
    folder = shared_data / "activations"
    happy = ingested(local, folder / "easysteer/happy_diffmean.gguf", "qwen", numbering="block")
    assert [(state.layer, state.width) for state in happy] == [(k, 1536) for k in range(28)]
    assert norms(happy) == pytest.approx([1] * 28, abs=1e-4)
    path = folder / "easysteer/reflection_avg_vector.gguf"
    found = norms(ingested(local, path, "distill", numbering="block"))
    assert found[::27] == pytest.approx([26.7, 616.1], abs=0.05)
    both = ingested(local, sorted(folder.glob("easysteer/task_vector*")), "llava", layer=10)
    assert [state.dtype for state in both] == ["float16"] * 2
    assert norms(both) == pytest.approx([0.754] * 2, abs=5e-4)
    assert "weights_only" in refusal(local, folder / "easysteer/james.pt", layer=31)

    gemma = {"model": "google/gemma-2b-it", "numbering": "block-input"}
    (direction,) = ingested(local, folder / "refusal_direction/direction.pt", layer=10, **gemma)
    assert (direction.layer, direction.dtype) == (9, "float64")
    assert norms([direction]) == pytest.approx([10.064], abs=5e-4)
    path = folder / "refusal_direction/mean_diffs.pt"
    means = ingested(local, path, axes="position,layer,width", **gemma)
    assert [state.layer for state in means] == list(range(-1, 17))
    assert means[10].tensor[-2].tobytes() == direction.tensor.tobytes()
    assert norms(means)[0] < 1e-12

    path = folder / "persona_vectors/assistant_baseline.pt"
    persona = ingested(local, path, None, key="per_layer_vectors/*", numbering="block")
    assert [state.layer for state in persona] == list(range(24, 39, 2))
    assert persona[0].model == "huihui-ai/Huihui-Qwen3-14B-abliterated-v2"
    assert norms(persona)[::7] == pytest.approx([158.6, 1682.8], abs=0.05)
