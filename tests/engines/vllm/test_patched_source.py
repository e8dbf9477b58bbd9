"""Where the patched vLLM's source differs from the torch engine: refused, doubted or marked."""

import copy

import numpy as np
import pytest
import safetensors.numpy

import manifold
from manifold import Mount
from manifold.lab import geometry
from tests.engines.vllm.support import (
    COMPLETE,
    INJECT,
    INJECTION,
    PROMPT,
    TEN,
    assert_unverified,
    mount_children,
)
from tests.engines.vllm.support import engine as engine
from tests.engines.vllm.support import in_process as in_process
from tests.engines.vllm.support import server as server
from tests.engines.vllm.support import source as source
from tests.engines.vllm.support import tap as tap
from tests.support.engine_server import MODEL
from tests.support.tiny_models import WIDTH

PROMPT_TOKENS = 1 + len(PROMPT)
# The live suite reads the same fields from a real vLLM.
GEMMA_WITH_DRAFTS = {
    "model_config": {"max_model_len": 262144},
    "parallel_config": {"tensor_parallel_size": 1},
    "observability_config": {"signal_capture_token_step": 1},
    "scheduler_config": {"enable_chunked_prefill": True, "max_num_batched_tokens": 8192},
    "cache_config": {"block_size": 8, "mamba_cache_mode": "none"},
    "speculative_config": {"num_speculative_tokens": 3},
}


def start_as(tap, family="Gemma4", **changes):
    """Have the engine say that it is vLLM, started with these changes to each config."""
    config = copy.deepcopy(GEMMA_WITH_DRAFTS)
    for part, fields in changes.items():
        config[f"{part}_config"] |= fields
    tap.answer(200, {"data": [{"id": MODEL, "owned_by": "vllm"}]}, "/v1/models")
    tap.answer(200, {"vllm_config": config}, "/server_info")
    tap.answer(200, {"results": [f"(0-3): 4 x {family}DecoderLayer("]}, "/collective_rpc")


def fork_deposit(request, policy, positions, seen, **changes):
    """A file as the fork writes it: the rows' numbers at layer 1, and how many rows it saw."""
    metadata = {"format": "sigcap-v1", "engine": "vllm", "model": MODEL, "token_step": "1"}
    metadata |= {"request_id": request, "token_reduce": policy, "num_captured_positions": str(seen)}
    rows = np.random.default_rng(list(request.encode())).normal(size=(len(positions), WIDTH))
    index = [[position, 1] for position in positions]
    content = {"residual": np.float32(rows), "residual.index": np.float32(index)}
    return safetensors.numpy.save(content, metadata | changes)


def deposit_as_the_fork(tap, *arguments, **changes):
    def swap(reply):
        (path,) = tap.captures.glob(f"*{reply['id']}*")
        path.write_bytes(fork_deposit(f"{reply['id']}-0-0123abcd", *arguments, **changes))
        return reply

    tap.edit(COMPLETE, swap)


# Mounts


@pytest.mark.parametrize(
    ("changes", "how", "reason"),
    [
        ({"family": "Qwen3"}, {"mode": "replace"}, "only half"),
        ({"parallel": {"tensor_parallel_size": 2}}, {}, "only one of its 2 GPUs"),
        ({"observability": {"signal_capture_token_step": 4}}, {"positions": "all"}, "token in 4"),
        ({"parallel": {"tensor_parallel_size": None}}, {}, "does not tell how it was started"),
    ],
)
def test_a_mount_that_would_be_another_is_refused(local, engine, tap, source, changes, how, reason):
    start_as(tap, **changes)
    with pytest.raises(manifold.Incompatible, match=reason):
        local.generate(engine, PROMPT, Mount(source, **how), **TEN)
    assert not {INJECT, COMPLETE} & set(tap.posts())
    assert [receipt.verified for receipt in local.receipts()] == [False]
    assert len(local.generate(engine, PROMPT, max_tokens=1).states) == 1


@pytest.mark.parametrize(
    ("changes", "mode"),
    [
        ({}, "replace"),
        ({"family": "Qwen3"}, "add"),
        ({"scheduler": {"max_num_batched_tokens": PROMPT_TOKENS + 3}}, "add"),
        ({"scheduler": {"max_num_batched_tokens": 4, "enable_chunked_prefill": False}}, "add"),
    ],
)
def test_a_mount_that_is_exact_is_verified(local, engine, tap, source, changes, mode):
    start_as(tap, **changes)
    run = local.generate(engine, PROMPT, Mount(source, mode=mode), **TEN)
    assert mount_children(local, source) == [run.states[0].id]


@pytest.mark.parametrize(
    ("changes", "positions"),
    [
        ({"scheduler": {"max_num_batched_tokens": PROMPT_TOKENS + 2}}, "first"),
        ({"scheduler": {"long_prefill_token_threshold": 8}}, "all"),
        ({"cache": {"mamba_cache_mode": "align"}}, "first"),
    ],
)
def test_a_mount_on_a_prompt_in_chunks_is_unverified(
    local, engine, tap, source, changes, positions
):
    start_as(tap, **changes)
    receipt = assert_unverified(local, engine, source, f"chunks.*has {PROMPT_TOKENS}", positions)
    assert receipt.counted == receipt.expected


@pytest.mark.parametrize(("read", "reason"), [(20, None), (9000, "has 9,000"), (0, "did not tell")])
def test_metrics_tell_the_length_that_a_reply_does_not(local, engine, tap, source, read, reason):
    start_as(tap)
    tap.answer(404, {}, "/openapi.json")
    line = '# HELP\nvllm:prompt_tokens_total{{engine="0",model_name="m"}} {:e}\n'
    tap.plays["/metrics"] = lambda *_: (200, line.format(1e6 + read * len(tap.posts(COMPLETE))))
    if reason:
        assert_unverified(local, engine, source, reason)
    else:
        assert local.generate(engine, PROMPT, source, **TEN).receipts[0].verified


def test_a_mount_on_all_must_reach_every_token_of_the_reply(local, engine, tap, source):
    deposit_as_the_fork(tap, "last", [6], 7)
    tap.edit(INJECTION, lambda status: status | {"applied": 7})
    assert_unverified(local, engine, source, "7 of 10", "all")


# States


@pytest.mark.parametrize(
    ("policy", "positions", "seen", "step", "alone", "beside_reply"),
    [
        ("first", [0], 10, 1, "unchecked", None),
        ("first", [0], 12, 1, "unchecked", "extra_rows"),  # The prompt came in three chunks.
        ("first", [0], 10, 2, "unchecked", "unchecked"),
        ("mean", [0], 13, 1, "unchecked", "extra_rows"),
        ("last", [11], 12, 1, None, None),
        ("last", [81], 85, 1, "drafts", "drafts"),  # As in the fork's own sample.
        ("last", [8], 5, 2, "thinned", "thinned"),
        ("all", range(10), 10, 1, "unchecked", None),
        ("all", range(11), 11, 1, "unchecked", "extra_rows"),  # It was preempted.
        ("all", range(0, 10, 2), 5, 2, "thinned", "thinned"),
        ("all", [0, 1, 1, 1, 1, 5, 5, 5, 5], 9, 1, "drafts", "drafts"),
    ],
)
def test_what_is_uncertain_is_marked(
    local, engine, tap, tmp_path, policy, positions, seen, step, alone, beside_reply
):
    deposit_as_the_fork(tap, policy, positions, seen, token_step=str(step))
    run = local.generate(engine, PROMPT, **TEN)
    with manifold.open(tmp_path / "other") as other:
        other.ingest(tap.captures)
        (ingested,), (state,) = other.states(), run.states
        assert (state.id, state.hash) == (ingested.id, ingested.hash)
    assert (ingested.uncertainty, state.uncertainty) == (alone, beside_reply)
    assert len(run.warnings) == (beside_reply is not None)


def test_a_step_past_the_end_token_makes_the_last_row_uncertain(local, engine, tap):
    deposit_as_the_fork(tap, "last", [10], 11)
    swap = tap.plays[COMPLETE]
    tap.plays[COMPLETE] = lambda body, forward: swap(body | TEN, forward)
    assert local.generate(engine, PROMPT).states[0].uncertainty == "extra_rows"


@pytest.fixture
def thinned(inbox):
    path = inbox / "thinned.safetensors"
    path.write_bytes(fork_deposit("cmpl-thin", "all", [0, 2, 4], 3, token_step="2"))
    return path


def test_the_mark_reaches_every_face_and_what_is_made_of_the_state(store, thinned):
    store.ingest(thinned)
    (state,) = store.states()
    made = [store.derive.slice(state, [0, 1]), store.derive.mean([state])]
    assert [each.uncertainty for each in (state, *made)] == ["thinned"] * 3


def test_the_mark_is_shown_and_exported(cli, local, thinned, tmp_path):
    local.ingest(thinned)
    part = local.derive.slice("cmpl-thin", [0, 1])
    assert "thinned: The engine skipped tokens" in cli("show", "cmpl-thin")
    cli("export", "cmpl-thin", part.id, "--format", "sigcap", "-o", tmp_path / "out")
    with manifold.open(tmp_path / "other") as other:
        other.ingest(tmp_path / "out")
        assert [state.uncertainty for state in other.states()] == ["thinned"] * 2


@pytest.mark.parametrize("positions", ["prefix", "ordered"])
def test_of_a_trace_with_gaps_only_one_row_is_mounted(local, in_process, thinned, positions):
    local.ingest(thinned)
    for trace in (local.get("cmpl-thin"), local.derive.slice("cmpl-thin", [0, 1])):
        with pytest.raises(manifold.Incompatible, match="skips or repeats"):
            local.generate(in_process, PROMPT, Mount(trace, positions=positions))
    run = local.generate(in_process, PROMPT, Mount("cmpl-thin", rows=1), max_tokens=1)
    assert "skipped tokens" in run.receipts[0].warnings[0]


def test_recall_plans_no_prefix_of_a_trace_with_gaps(local, thinned):
    local.ingest(thinned)
    query = {"vector": local.get("cmpl-thin").tensor[0], "model": MODEL, "allow_incomplete": True}
    (offer,) = local.recall(**query, layer=1, engine_kind="torch")
    assert offer.mount is None and "skipped tokens" in offer.reason
    (offer,) = local.recall(**query, layer=1, mode="replace")
    assert all(said in " ".join(offer.mount.warnings) for said in ("skipped tokens", "only half"))


def test_a_trace_with_gaps_is_not_drawn_as_a_curve(local, in_process, thinned):
    local.ingest(thinned)
    with pytest.raises(manifold.InvalidInput, match="skipped tokens"):
        geometry.trajectories(local)
    runs = local.capture(in_process, ["One text", "Another"], 1, "all")
    drawn = geometry.trajectories(local)
    assert {curve.state for curve in drawn.curves} == {run.states[0].id for run in runs}
    assert "Left out: 1 trace" in drawn.warnings[0]


# A proxy that rewrites ids


@pytest.mark.parametrize("new_id", ["chatcmpl-governor-77", "cmpl-0123456789abcdef"])
def test_a_rewritten_reply_id_loses_no_state_and_no_edge(local, engine, tap, source, new_id):
    tap.edit(COMPLETE, lambda reply: reply | {"id": new_id})
    run = local.generate(engine, PROMPT, source, name="Reply", **TEN)
    assert run.warnings == []
    assert mount_children(local, source) == [local.get("Reply").id]
    assert local.get(run.request_id).conversation == run.conversation


def test_a_proxy_that_drops_the_sent_id_is_named_if_it_also_rewrites_the_reply(local, tap):
    tap.plays[COMPLETE] = lambda body, forward: forward(body | {"request_id": None})
    with manifold.VllmEngine(tap.url, tap.captures, deposit_timeout=0.05) as engine:
        assert len(local.generate(engine, PROMPT, max_tokens=1).states) == 1
        drop = tap.plays[COMPLETE]
        tap.plays[COMPLETE] = lambda *call: (200, drop(*call)[1] | {"id": "governor-1"})
        run = local.generate(engine, PROMPT, max_tokens=1)
    assert run.states == []
    assert "'governor-1'. Have any proxy" in run.warnings[0]
