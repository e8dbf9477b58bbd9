"""Real SmolLM2 captures from an independent writer, with known answers, through every face."""

import json
import shlex

import httpx
import numpy as np
import pytest
import safetensors.numpy

import manifold

MODEL = "HuggingFaceTB/SmolLM2-135M"
OTHER_HOST = f"/home/sesterce/models/{MODEL}"


class Python:
    def __init__(self, store):
        self.store = store

    def ingest(self, path, **options):
        return self.store.ingest(path, **options).model_dump()

    def alias(self, reason):
        self.store.alias_model(OTHER_HOST, MODEL)

    def state(self, ref):
        return self.store.get(ref).model_dump()

    def neighbors(self, name):
        hits = self.store.neighbors(name)
        return {"neighbors": [hit.model_dump() for hit in hits], "pool": hits.pool}

    def ancestors(self, name):
        return self.store.lineage.ancestors(name).model_dump()


class Shell:
    def __init__(self, cli):
        self.cli = cli

    def ingest(self, path, model=None):
        options = ["--model", model] if model else []
        return self.cli("ingest", path, *options, "--json", status=int(path.name == "varieties"))

    def alias(self, reason):
        self.cli(*shlex.split(reason.split("`")[1])[1:])

    def state(self, ref):
        return self.cli("show", ref, "--json")

    def neighbors(self, name):
        return self.cli("neighbors", name, "--json")

    def ancestors(self, name):
        return self.cli("ancestors", name, "--json")


@pytest.fixture(params=["python", "http", "shell"])
def face(request):
    if request.param == "shell":
        return Shell(request.getfixturevalue("cli"))
    if request.param == "http":
        return Python(manifold.connect(request.getfixturevalue("url")))
    return Python(request.getfixturevalue("local"))


@pytest.fixture
def captures(shared_data):
    return shared_data / "captures"


@pytest.mark.parametrize("step", [1, -1], ids=["deposits first", "deposits last"])
def test_expected_neighbours_and_ancestors(face, captures, step):
    for part in ["discourses", "transcript.jsonl", "residuals.json"][::step]:
        assert face.ingest(captures / part)["failed"] == []
    for name, expected in json.loads((captures / "expected.json").read_text()).items():
        assert face.state(name)["request_id"] == expected["request_id"]
        found = face.neighbors(name)
        assert found["pool"] == 94
        assert [[hit["state"]["request_id"], hit["score"]] for hit in found["neighbors"]] == [
            [request, pytest.approx(score, abs=1e-6)] for request, score in expected["neighbors"]
        ]
        walk = face.ancestors(name)
        assert [state["request_id"] for state in walk["states"]] == expected["ancestors"]
        assert walk["complete"]


def test_every_variety(face, captures):
    varieties = captures / "varieties"
    face.ingest(captures / "discourses")
    report = face.ingest(varieties)

    def reason(outcome, word):
        (notice,) = [n for n in report[outcome] if word in n["path"].rpartition("/")[2]]
        return notice["reason"]

    def facts(ref, *keys):
        return [face.state(ref)[key] for key in keys]

    assert (len(report["added"]), len(report["skipped"]), len(report["failed"])) == (10, 2, 5)
    for layer in (9, 19, 28, 29):
        assert facts(f"chatcmpl-layers@{layer}", "layer", "rows", "policy") == [layer, 1, "last"]
    assert facts("chatcmpl-layers", "layer") == [29]
    assert facts("chatcmpl-trace@28", "rows") == facts("chatcmpl-trace@29", "rows") == [56]
    assert facts("chatcmpl-drafts", "rows", "policy") == [13, "all"]
    assert facts("chatcmpl-truncated@28", "rows", "truncated") == [6, True]
    assert facts("chatcmpl-truncated@29", "rows", "truncated") == [5, True]
    assert facts("chatcmpl-early", "dtype", "policy") == ["float32", "first"]
    assert "no residual" in reason("skipped", "logitonly")
    assert "still writing" in reason("skipped", "writing")
    assert "512" in reason("failed", "narrow") and "576" in reason("failed", "narrow")
    assert "inf" in reason("failed", "overflow")
    assert "ends early" in reason("failed", "-cut-")
    assert "--model" in reason("failed", "contrast")

    (contrast,) = face.ingest(varieties / "contrast.safetensors", model=MODEL)["added"]
    assert facts(contrast, "policy", "model") == ["derived", MODEL]
    face.alias(reason("failed", "otherhost"))
    (moved,) = face.ingest(varieties)["added"]
    assert facts(moved, "model", "request_id") == [MODEL, "chatcmpl-otherhost-6b2dc782"]


@pytest.mark.parametrize("word", ["trace", "drafts", "truncated", "early", "layers"])
def test_rows_logits_and_metadata_equal_the_file(store, captures, word):
    (path,) = (captures / "varieties").glob(f"*-{word}-*")
    file = safetensors.numpy.load_file(path)
    metadata = safetensors.safe_open(path, "np").metadata()
    tokens, layers = file["residual.index"].T
    for state in map(store.get, store.ingest(path).added):
        assert state.tensor.tobytes() == file["residual"][layers == state.layer].tobytes()
        assert state.positions.tolist() == tokens[layers == state.layer].tolist()
        np.testing.assert_array_equal(state.logits, file.get("logit"))
        assert state.metadata == metadata
    assert len(store) == len(set(layers))


@pytest.mark.parametrize(("metric", "precision"), [("cosine", 0.45), ("standardized", 0.52)])
def test_same_conversation_precision_is_the_published_figure(local, captures, metric, precision):
    local.ingest([captures / "discourses", captures / "transcript.jsonl"])
    same = [
        hit.state.conversation == state.conversation
        for state in local.states()
        for hit in local.neighbors(state, 4, metric)
    ]
    assert np.mean(same) == pytest.approx(precision, abs=0.01)


def test_the_documented_route_by_name(url, local, captures):
    local.ingest([captures / "discourses", captures / "residuals.json"])
    reply = httpx.get(f"{url}/v1/states/Manifold Ghost/neighbors?k=10").json()
    assert reply["pool"] == 94
    assert reply["neighbors"][0]["state"]["request_id"] == "chatcmpl-5d32cbe54014c2b5-4b95523c"
    assert 98 < reply["neighbors"][0]["percentile"] <= 100
