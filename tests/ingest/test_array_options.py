"""What a refusal offers, what is kept beside the arrays, and how a wrong reading is undone."""

import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import manifold
from tests.support.array_files import offered, pt, table, values, vllm, written

HIDDEN = torch.from_numpy(values(3, 2, 4, 8))
MASK = torch.ones(2, 4, dtype=torch.int64)
ROWS = {"layer": 1, "axes": "sample,width"}


@pytest.fixture
def file(inbox):
    def put(data, name="f"):
        (inbox / name).parent.mkdir(exist_ok=True)
        (inbox / name).write_bytes(data)
        return inbox / name

    return put


def refusal(store, path, model="m", **options):
    (failure,) = store.ingest(path, model, **options).failed
    return failure.reason


def warnings(report):
    return {notice.code: notice.reason for notice in report.warnings}


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        (
            {"hidden_states": tuple(HIDDEN), "attention_mask": MASK},
            "--axes layer,sample,position,width --numbering hf --blocks 2",
        ),
        (
            {"last_hidden_state": HIDDEN[2], "attention_mask": MASK},
            "--axes sample,position,width --blocks BLOCKS",
        ),
        (
            {"h": HIDDEN.swapaxes(0, 1), "attention_mask": MASK},
            "--axes sample,layer,position,width --numbering NUMBERING",
        ),
        ({"h": HIDDEN[0], "input_ids": MASK}, "--layer LAYER --axes sample,position,width"),
        (tuple(HIDDEN), "--axes AXES"),
        ({"a": HIDDEN, "b": HIDDEN[0]}, "--key KEY"),
    ],
)
def test_a_command_says_only_what_the_file_does(local, file, saved, options):
    assert " ".join(offered(refusal(local, file(pt(saved))))[4:]) == options


def test_a_placeholder_that_is_left_in_is_refused(local, file, cli):
    words = offered(refusal(local, path := file(vllm(values(4, 3, 8), [1, 2, 3, 4])), None))
    assert " ".join(words[2:]) == "--model MODEL --layers LAYERS --numbering vllm"
    told = cli(*words, status=1)
    assert "MODEL is a placeholder" in told and "LAYERS is a placeholder" in told
    assert "block-input, hf" in cli("ingest", path, "--numbering", "NUMBERING", status=1)
    assert "number of blocks" in cli("ingest", path, "--blocks", "BLOCKS", status=1)
    assert "placeholder for 'hidden_states'" in refusal(local, path, key="nothing")
    assert len(local) == 0


def test_what_is_after_the_final_norm(store, file):
    store.declare_model("m", 8, blocks=6)
    named, axes = file(pt({"last_hidden_state": HIDDEN[2]})), "sample,position,width"
    assert "its site is final_norm" in refusal(store, named, axes=axes, site="residual")
    assert "Only the last layer" in refusal(store, named, layer=3, axes=axes)
    store.ingest(named, "m", axes=axes)
    store.ingest(file(pt(HIDDEN[1])), "m", 5, axes=axes, site="final_norm")
    assert [state.space for state in store.states()] == [("m", 5, "final_norm")] * 4


def test_hooks(local, file):
    for name in ("blocks.{}.hook_mlp_out", "model.layers.{}.self_attn"):
        told = refusal(local, file(pt({name.format(n): HIDDEN[n] for n in range(2)})))
        assert "inside blocks" in told and not offered(told)
    hooks = ("1.hook_resid_post", "2.hook_resid_pre", "2.hook_mlp_out")
    path = file(pt({f"blocks.{hook}": h[:1] for hook, h in zip(hooks, HIDDEN, strict=True)}))
    (state,) = local.select(local.ingest(path, "m", key="blocks.2.hook_resid_pre").added)
    assert (state.layer, state.tensor.tolist()) == (1, HIDDEN[1, 0].tolist())
    assert "not a block's output" in refusal(local, path, key="blocks.2.hook_mlp_out")


@pytest.mark.parametrize("part_bytes", [2**24, 2**12])
def test_a_wrong_reading_is_told_and_undone(local, file, cli, monkeypatch, part_bytes):
    monkeypatch.setattr("manifold.ingest.decode._PART_BYTES", part_bytes)
    path = file(pt(tuple(HIDDEN)))
    ingest = ("ingest", path, "--model", "m", "--axes", "layer,sample,position,width")
    told = cli(*ingest, "--numbering", "block", "--dry-run")
    assert "6 States of m at layers 0 to 2, site residual, policy all" in told
    assert "WARNING" not in cli(*ingest, "--numbering", "block", "--key", "0")
    assert "WARNING" not in cli(*ingest, "--numbering", "block")
    told = cli(*ingest, "--numbering", "hf", "--blocks", 2)
    assert "layers -1 to 0, site residual" in told and "layer 1, site final_norm" in told
    (wrong,) = re.findall(r"those 6 States too.*`manifold rm (\S+)`", told)
    assert "would remove 6 States (model m; layers 0 to 2;" in cli("rm", wrong, status=1)
    assert "No State" in cli("rm", wrong, "missing", "--yes", status=1) and len(local) == 12
    assert "Removed 6 States" in cli("rm", wrong, "--yes")
    assert [state.layer for state in local.states()] == [-1, -1, 0, 0, 1, 1]
    assert local.verify().is_sound


def test_removing_the_states_of_two_models(store):
    gone = [store.add(values(2, 8), "a", 0), store.add(values(8), "b", 0)]
    child = store.add(values(2, 8), "a", 1, parents=gone[0])
    assert store.remove_many("model/*@0") == gone
    assert [(s.id, s.ancestry) for s in store.states()] == [(child.id, "broken")]
    assert store.get(child.id).tensor.tolist() == values(2, 8).tolist()


@pytest.mark.parametrize("kind", ["npz", "pt", "list", "parquet", "rows"])
def test_labels_stay_with_their_samples(store, file, kind):
    rows, options = values(3, 8), ROWS
    labels = {"label": [1, 0, 1], "text": ["a@b", "x" * 2000, "ç"], "recipe": ["p", "q", "r"]}
    if kind == "npz":
        data = written(np.savez, h=rows, **labels, odd=np.array([{}, {}, {}]))
    elif kind in ("pt", "list"):
        h = torch.from_numpy(rows)
        data = pt({"h": h if kind == "pt" else list(h), **labels, "odd": [1, 2]})
    else:
        layer = {"layer": [1] * 3} if kind == "rows" else {}
        data = table(
            "parquet", rows, **labels, **layer, odd=[[1], [2], [3]] if layer else [b""] * 3
        )
        options = {"layer": 1, "numbering": "block"}
    told = warnings(store.ingest(file(data), "m", **options))["left_out"]
    assert "'odd'" in told and "1 value of 'text'" in told and "label" not in told
    ones = store.select("metadata/label=1@1")
    assert [state.tensor[0].tolist() for state in ones] == rows[::2].tolist()
    assert [(s.metadata["text"], s.metadata["file.recipe"]) for s in ones] == [
        ("a@b", "p"),
        ("ç", "r"),
    ]
    assert store.select(["metadata/text=a@b", "source/f@1,label=1,text=ç"]) == ones


def test_labels_follow_the_sample_axis_and_not_the_layers(local, file):
    path = file(written(np.savez, h=values(2, 2, 8), label=[7, 9], layers=[3, 5]))
    assert not local.ingest(path, "m", axes="layer,sample,width", numbering="block").warnings
    (state,) = local.select("metadata/label=9@3")
    assert state.tensor[0].tolist() == values(2, 2, 8)[0, 1].tolist()


def test_files_of_one_name_are_told_apart(store, file, inbox):
    for folder, count in (("pos", 2), ("neg", 3)):
        file(written(np.save, values(count, 8)), f"{folder}/acts.npy")
    assert "source/pos/acts.npy" in warnings(store.ingest(inbox, "m", **ROWS))["same_name"]
    found = [store.select(f"source/{folder}acts.npy@1") for folder in ("pos/", "neg/", "")]
    assert list(map(len, found)) == [2, 3, 5]


def test_exports_keep_each_states_place(store, file, tmp_path):
    ids = np.arange(8).reshape(2, 4)
    path = file(written(np.savez, h=HIDDEN.numpy(), input_ids=ids), "happy.npz")
    added = store.ingest(path, "m", axes="layer,sample,position,width", numbering="block").added
    store.name(added[1], "Cat")
    store.export("model/*", tmp_path / "out")
    store.export("model/*@2", tmp_path / "t.parquet")
    columns = pq.read_table(tmp_path / "t.parquet").to_pydict()
    assert columns["token_id"] == list(range(8))
    assert columns["place"] == ["[2, 0, :, :]"] * 4 + ["[2, 1, :, :]"] * 4
    with manifold.open(tmp_path / "away") as away:
        away.ingest(tmp_path / "out")
        assert away.get("Cat@2").id == added[5]
        assert {state.id for state in away.select("source/happy.npz@1")} == set(added[2:4])
        back = away.select(away.ingest(tmp_path / "t.parquet").added)
        assert [state.token_ids.tolist() for state in back] == ids.tolist()


@pytest.mark.parametrize("scale", [1, 100])
def test_a_mean_that_includes_a_sink_keeps_its_value_and_is_warned_of(local, file, scale):
    trace = np.ones((5, 8), np.float32)
    trace[0] *= scale
    path = file(pt(torch.from_numpy(trace)))
    report = local.ingest(path, "m", layer=1, axes="position,width", policy="mean")
    assert np.allclose(local.get(report.added[0]).tensor, (4 + scale) / 5)
    assert ("sinks" in warnings(report)) == (scale > 1)
