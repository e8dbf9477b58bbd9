"""The whole protocol on a tiny Llama, with small blocks, short steps and too little KV cache."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

import manifold
from manifold.engines.protocol import (
    CaptureParams,
    Job,
    MemoryParams,
    SamplingParams,
    TracedText,
    Write,
)
from manifold.engines.torch import TorchEngine
from tests.docs import manual
from tests.support import until
from tests.support.tiny_models import (
    BOS,
    CHAT_TEMPLATE,
    CONTEXT,
    DEPTH,
    WIDTH,
    plain_pass,
    save_tiny_model,
    tiny_model,
    tiny_tokenizer,
)
from tests.vllm_plugin.live import servers
from tests.vllm_plugin.live.oracles import (
    LAYERS,
    LONG,
    STACKED,
    assert_runs_alike,
    full_job,
    worst_error,
)
from tests.vllm_plugin.live.servers import BLOCK, counter, status, wait_until_nothing_is_held
from tests.vllm_plugin.support import mount, noise, order, rows_of

RIGS = {"v1": {}, "v2": servers.V2, "latest": servers.LATEST}
CACHE_BLOCKS = CONTEXT // BLOCK + 2
EVERYTHING = {"layers": list(LAYERS), "policy": "all", "span": "both"}
CHAT = [{"role": "user", "content": "Where is the light?"}]
BODIES = {
    "completions": {"prompt": "Where is the light?", "max_tokens": 3},
    "chat/completions": {"messages": CHAT, "max_tokens": 3},
    "responses": {"input": CHAT, "max_output_tokens": 3},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(
        tmp_path_factory.mktemp("llama"), chat_template=CHAT_TEMPLATE, head_dim=32
    )


@pytest.fixture(scope="module", params=RIGS)
def server(request, folder):
    flags = (*servers.SMALL_STEPS, "--num-gpu-blocks-override", CACHE_BLOCKS)
    variables = RIGS[request.param] | {"MANIFOLD_VLLM_CAPTURE_MIB": "1"}
    with servers.vllm_server(folder, *flags, **variables) as client:
        yield client


@pytest.fixture
def engine(server):
    with manifold.VllmEngine(str(server.base_url)) as engine:
        yield engine
    assert status(server) == {"sequences": 0, "reserved_bytes": 0, "untested": []}


@pytest.fixture(scope="module")
def oracle(folder):
    return TorchEngine(str(folder))


@pytest.fixture(scope="module")
def model():
    return tiny_model(head_dim=32)


def tokens(count, seed):
    return [BOS, *np.random.default_rng(seed).integers(3, 259, count - 1).tolist()]


def body(prompt, max_tokens=3, captures=None, mounts=(), **options):
    fields = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    if captures is not None or mounts:
        fields["vllm_xargs"] = {"manifold": order(captures or [], mounts)}
    return fields | {"return_token_ids": True, "logprobs": 0} | options


def complete(server, *arguments, **options):
    """Return a reply's choices, each with its entry of the result."""
    response = server.post("/v1/completions", json=body(*arguments, **options))
    assert response.is_success, response.text
    reply = response.json()
    results = (reply["kv_transfer_params"] or {}).get("manifold", {}).get("choices")
    pairs = zip(reply["choices"], results or [{}] * len(reply["choices"]), strict=True)
    return [result | choice for choice, result in pairs]


def events_of(response):
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def replacing(layer, rows, first):
    return [(layer, first + n, lambda _, r=row: torch.tensor(r)) for n, row in enumerate(rows)]


def assert_right(model, prompt, choice, edits=()):
    """Compare a choice's log-probabilities, and any capture of everything, with one plain pass."""
    reply = choice["token_ids"]
    logits, residuals = plain_pass(model, prompt + reply[:-1], edits)
    expected = logits[len(prompt) - 1 :].log_softmax(1)[range(len(reply)), reply]
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], expected, atol=1e-3)
    rows = torch.stack([residuals[layer] for layer in LAYERS], 1).numpy()
    if choice.get("captures"):
        assert choice["captures"][0]["token_ids"] == prompt + reply[:-1]
        assert worst_error(rows_of(choice["captures"][0]), rows) < 1e-4
    return rows


def test_the_server_describes_its_model(server, folder):
    response = server.get("/v1/manifold")
    assert response.json() == {
        "protocol": 1,
        "model": server.get("/v1/models").json()["data"][0]["root"],
        "tokenizer": str(folder),
        "width": WIDTH,
        "blocks": DEPTH,
        "architecture": "LlamaForCausalLM",
        "dtype": "float32",
        "placeholder": "~",
        "separators": ["\n[assistant]", "\n[user]"],
    }
    assert server.get("/v1/models").headers["X-Manifold-Protocol"] == "1"


def test_every_policy_and_span_in_one_request(server, model):
    spans = {"prompt": slice(0, 100), "reply": slice(99, None), "both": slice(None)}
    policies = {"first": lambda r: r[:1], "last": lambda r: r[-1:], "all": lambda r: r}
    policies["mean"] = lambda rows: rows.mean(0, keepdims=True)
    asked = [{"layers": [0, 2], "policy": p, "span": s} for p in policies for s in spans]
    limited = [EVERYTHING | {"max_rows": rows} for rows in (99, 102, 103)]
    prompt = tokens(100, 1)
    [choice] = complete(server, prompt, 4, [EVERYTHING, *asked, *limited])
    rows = assert_right(model, prompt, choice)
    for capture, captured in zip(asked, choice["captures"][1:], strict=False):
        expected = policies[capture["policy"]](rows[spans[capture["span"]]][:, [1, 3]])
        assert worst_error(rows_of(captured), expected) < 1e-4, capture
    assert choice["captures"][-3:] == [None, None, choice["captures"][0]]


@pytest.mark.parametrize("policy", ["all", "mean"])
def test_stacked_mounts_of_every_kind_match_the_torch_engine(engine, oracle, policy):
    job = full_job([LONG, [{"role": "user", "content": LONG}]])
    assert_runs_alike(engine, oracle, replace(job, capture=CaptureParams(LAYERS, policy, "both")))


def test_a_prefix_in_a_message_and_a_memory_trace_match_the_torch_engine(engine, oracle):
    frame = "Notes:" + "~" * 40 + "\n"
    history = [*CHAT, {"role": "assistant", "content": 2 * LONG}]
    job = Job(
        [[*history, {"role": "user", "content": frame + "Who moved it?"}]],
        SamplingParams(max_tokens=6),
        writes=[Write(noise(40), 1, "replace", "prefix", follows="Notes:"), STACKED[1]],
        memory=MemoryParams([TracedText("Who moved it?", before=frame)], layer=1),
    )
    assert_runs_alike(engine, oracle, job)


def test_a_reply_that_a_stop_text_ends_has_no_rows_or_counts_from_after_it(server, model):
    prompt, steer = [BOS, *range(70, 77)], noise(1, 2)
    edits = [(1, at, lambda row: row + torch.tensor(steer[0])) for at in range(7, 20)]
    mounts, allowed = [mount(steer, positions="all")], {"allowed_token_ids": list(range(67, 93))}
    [free] = complete(server, prompt, 6, mounts=mounts, **allowed)
    captures = [EVERYTHING, {"layers": [3]}]
    [cut] = complete(server, prompt, 200, captures, mounts, stop=free["text"][:4], **allowed)
    assert (cut["finish_reason"], cut["sampled"], cut["counts"]) == ("stop", 4, [4])
    rows = assert_right(model, prompt, cut, edits[:4])
    assert worst_error(rows_of(cut["captures"][1]), rows[-1:, -1:]) < 1e-4
    wait_until_nothing_is_held(server)


def test_a_mount_reaches_no_other_request_through_the_prefix_cache(server, model):
    prompt = tokens(3 * BLOCK + 5, 3)
    positions = list(range(2 - len(prompt), 2 - len(prompt) + 70))

    def run(rows=None, **options):
        mounts = [] if rows is None else [mount(rows, 0, mode="replace", positions=positions)]
        before = counter(server, "prefix_cache_hits_total")
        [choice] = complete(server, prompt, 2, mounts=mounts, **options)
        assert_right(model, prompt, choice, [] if rows is None else replacing(0, rows, 1))
        assert choice.get("counts") == (None if rows is None else [70])
        return counter(server, "prefix_cache_hits_total") - before

    assert [run(noise(70, 1)), run(), run()] == [0, 0, 3 * BLOCK]
    assert [run(noise(70, 2)), run(noise(70, 2)), run()] == [0, 0, 3 * BLOCK]
    assert [run(noise(70, 2), cache_salt="ana"), run(cache_salt="ana")] == [0, 0]


def test_a_capture_has_all_its_rows_and_what_precedes_them_is_still_cached(server, model):
    prompt = tokens(4 * BLOCK + 5, 4)
    [whole] = complete(server, prompt, 2, [EVERYTHING])
    rows = assert_right(model, prompt, whole)
    tail = EVERYTHING | {"tail": 20}
    for capture, cached in [(EVERYTHING, 0), (tail, 3 * BLOCK), ({"layers": LAYERS}, 4 * BLOCK)]:
        before = counter(server, "prefix_cache_hits_total")
        [captured] = complete(server, prompt, 2, [capture])[0]["captures"]
        assert counter(server, "prefix_cache_hits_total") - before == cached
        assert worst_error(rows_of(captured), rows[captured["positions"][0] - 2 :]) < 1e-4


def test_mounted_and_plain_requests_share_a_batch(server, model):
    prompt, rows = tokens(20, 5), [noise(6, seed) for seed in range(6)]

    def run(number):
        mounts = [mount(rows[number], mode="replace", positions="ordered")]
        extras = ([EVERYTHING], mounts) if number % 2 else ()
        return complete(server, prompt, 6, *extras, request_id="the-same")[0]

    steps = counter(server, "iteration_tokens_total_count")
    with ThreadPoolExecutor(6) as pool:
        choices = list(pool.map(run, range(6)))
    assert counter(server, "iteration_tokens_total_count") - steps < 6 * 6
    for number, choice in enumerate(choices):
        assert_right(model, prompt, choice, replacing(1, rows[number], 19) if number % 2 else ())


def test_preemption_repeats_no_row_and_no_count(server, model):
    # All five start in three blocks, and they cannot all have a fourth.
    prompts, rows = [tokens(3 * BLOCK - 12, seed) for seed in range(10, 15)], noise(24)
    captures = [EVERYTHING, {"layers": [3], "policy": "mean"}]
    mounts = [mount(rows, mode="replace", positions=list(range(-4, 20)))]
    before = counter(server, "num_preemptions_total")
    choices = complete(server, prompts, 24, captures, mounts)
    assert counter(server, "num_preemptions_total") > before
    for prompt, choice in zip(prompts, choices, strict=True):
        expected = assert_right(model, prompt, choice, replacing(1, rows, len(prompt) - 5))
        assert choice["counts"] == [24]
        assert worst_error(rows_of(choice["captures"][1]), expected[-24:, -1:].mean(0)) < 1e-4


def test_each_choice_of_each_prompt_has_its_own_rows(server, model):
    prompts, rows = [tokens(BLOCK + 9, 6), tokens(7, 7)], noise(2)
    mounts = [mount(rows, mode="replace", positions=[-5, 1])]
    # No seed: on a CPU, runner V1 itself dies of a seeded request whose prompt comes in chunks.
    choices = complete(server, prompts, 3, [EVERYTHING], mounts, n=3, temperature=2)
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 6
    for choice in choices:
        prompt = prompts[choice["index"] // 3]
        edits = replacing(1, rows[:1], len(prompt) - 6) + replacing(1, rows[1:], len(prompt))
        assert_right(model, prompt, choice, edits)
        assert choice["counts"] == [2]


def test_a_client_never_sees_the_placeholders(server, model):
    prompt, rows = tokens(6, 8), noise(4)
    mounts = [mount(rows, mode="replace", positions="prefix")]
    reply = server.post("/v1/completions", json=body(prompt, 1, [], mounts, prompt_logprobs=0))
    [choice] = reply.json()["choices"]
    assert (choice["prompt_token_ids"], reply.json()["usage"]["prompt_tokens"]) == (prompt, 6)
    filler = tiny_tokenizer().encode(" the")[-1]
    logits, _ = plain_pass(model, [BOS, *[filler] * 4, *prompt[1:]], replacing(1, rows, 1))
    scored = zip(choice["prompt_logprobs"][1:], prompt[1:], strict=True)
    scores = [each[str(token)]["logprob"] for each, token in scored]
    np.testing.assert_allclose(scores, logits[4:-1].log_softmax(1)[range(5), prompt[1:]], atol=1e-3)


def test_a_prefix_shortens_a_reply_that_would_not_fit(server):
    mounts = [mount(noise(CONTEXT - 8), positions="prefix")]
    [choice] = complete(server, tokens(6, 9), 50, [], mounts, min_tokens=20)
    assert (choice["sampled"], choice["counts"]) == (2, [CONTEXT - 8])


@pytest.mark.parametrize("route", BODIES)
def test_a_stream_carries_the_same_result_in_its_last_event(server, route):
    sent = order([EVERYTHING], [mount(noise(4), positions="prefix")])
    fields = BODIES[route] | {"temperature": 0, "vllm_xargs": {"manifold": sent}}
    whole = server.post(f"/v1/{route}", json=fields).json()["kv_transfer_params"]
    assert whole["manifold"]["choices"][0]["counts"] == [4]
    usage = {"stream_options": {"include_usage": True}} if route == "completions" else {}
    *others, last = events_of(server.post(f"/v1/{route}", json=fields | {"stream": True} | usage))
    assert last["kv_transfer_params"] == whole
    assert "manifold" not in json.dumps(others)


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_input_gets_a_400_and_never_reaches_the_engine(server, route, stream):
    before = counter(server, "prompt_tokens_total")
    for sent, words in [
        (7, "JSON"),
        ("{", "JSON"),
        (order(mounts=[mount(noise(1, width=WIDTH + 1))]), "wide"),
        (order([{"layers": [DEPTH]}]), "no layer"),
        (order(mounts=[mount(noise(1), positions=[-400])]), "prompt starts"),
        (order(mounts=[mount(noise(2), positions="prefix", follows="Notes:")]), "placeholders"),
        (order(mounts=[mount(noise(CONTEXT), positions="prefix")]), "must fit"),
        (order([EVERYTHING] * 64 * 2), "at most 64"),
    ]:
        fields = BODIES[route] | {"stream": stream, "vllm_xargs": {"manifold": sent}}
        response = server.post(f"/v1/{route}", json=fields)
        assert response.status_code == 400 and words in response.json()["error"]["message"]
    assert counter(server, "prompt_tokens_total") == before


def test_what_cannot_carry_a_mount_is_refused(server):
    mounts = [mount(noise(1), positions=[-5])]
    xargs = {"vllm_xargs": {"manifold": order(mounts=mounts)}}
    for route, fields, words in [
        ("completions", body("A prompt", mounts=mounts, use_beam_search=True), "beam"),
        ("completions", body(["A prompt", "No"], mounts=mounts, stream=True), "prompt starts"),
        ("messages", BODIES["chat/completions"] | xargs | {"model": "m"}, "This route"),
    ]:
        fields["model"] = server.get("/v1/models").json()["data"][0]["id"]
        response = server.post(f"/v1/{route}", json=fields)
        assert response.status_code == 400 and words in response.text


def test_captures_wait_for_memory_and_a_hang_up_leaves_nothing(server):
    def large(max_tokens, **options):  # 640 bytes a token and capture, of the server's MiB.
        return body(tokens(9, 9), max_tokens, [EVERYTHING] * 4, [mount(noise(1))], **options)

    refused = server.post("/v1/completions", json=large(500))
    assert refused.status_code == 400 and "MANIFOLD_VLLM_CAPTURE_MIB" in refused.text
    with ThreadPoolExecutor(1) as pool:
        with server.stream("POST", "/v1/completions", json=large(400, stream=True)) as first:
            next(lines := first.iter_lines())
            second = pool.submit(server.post, "/v1/completions", json=large(2))
            for _ in range(6):
                next(lines)
            assert status(server)["sequences"] == 1 and not second.done()
        assert second.result().json()["kv_transfer_params"]["manifold"]["choices"]
    wait_until_nothing_is_held(server)


def test_a_hang_up_before_a_whole_reply_leaves_nothing(server):
    prompts = [tokens(9, 1), tokens(9, 2)]
    content = json.dumps(body(prompts, 200, [{"layers": [0]}], n=2, temperature=1))
    with closing(http.client.HTTPConnection(server.base_url.netloc.decode())) as connection:
        connection.request("POST", "/v1/completions", content, {"Content-Type": "application/json"})
        until(lambda: status(server)["sequences"] == 4)
    wait_until_nothing_is_held(server)


def test_a_store_captures_mounts_and_gets_a_receipt(engine, oracle, local):
    [source] = local.capture(engine, LONG, 1, "all")[0].states
    prefix = manifold.Mount(source, positions="prefix")
    run = local.generate(engine, "The light", prefix, max_tokens=4)
    [receipt] = run.receipts
    assert (receipt.verified, receipt.counted) == (True, len(LONG) + 1)
    assert receipt.children == [state.id for state in run.states]
    assert run.text == local.generate(oracle, "The light", prefix, max_tokens=4).text


def test_the_guides_example_proves_its_mount(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = manual.blocks(manual.guide("vllm").read_text(), "py")
    exec(example.replace("http://127.0.0.1:8000", str(server.base_url)), names := {})
    (receipt,) = names["run"].receipts
    assert receipt.verified and receipt.counted == len(names["store"].get("Sentence").tensor)
