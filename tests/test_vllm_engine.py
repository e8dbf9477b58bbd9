"""The patched vLLM's client against a real forward pass, with each of that engine's pitfalls."""

import errno
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import safetensors.numpy

import manifold
from manifold import Mount
from manifold.api.guards import Keys
from manifold.engines.vllm.lock import Ticket
from tests.engine_support import MODEL, Tap, engine_server, wait_until
from tests.support import python, write_deposit
from tests.tiny_models import (
    CHAT_TEMPLATE,
    DEPTH,
    WIDTH,
    assert_close,
    plain_pass,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)

COMPLETE, RESET_CACHE = "/v1/completions", "/reset_prefix_cache"
SIGNALS = STATUS, CONTROL, INJECTION, INJECT = [
    f"/signals/{route}" for route in ("status", "control", "injection", "inject")
]
PROMPT = "The weather is"
TEN = {"max_tokens": 10, "min_tokens": 10}


@pytest.fixture(scope="module")
def in_process():
    return tiny_engine(tokenizer=tiny_tokenizer(CHAT_TEMPLATE))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tap, disk = Tap(), tmp_path_factory.mktemp("engine")
    tap.captures = disk / "signals"
    with (
        engine_server(tap.captures, wrap=tap.around, sources=[disk]) as tap.url,
        httpx.Client(base_url=tap.url, trust_env=False) as tap.http,
    ):
        yield tap


@pytest.fixture
def tap(server):
    server.plays.clear()
    server.http.post(INJECT, json={})
    server.http.post(CONTROL, json={"tier": "residual_raw", "tokens": "last", "layers": "last"})
    shutil.rmtree(server.captures)
    server.captures.mkdir()
    server.calls.clear()
    return server


@pytest.fixture
def engine(tap):
    with manifold.VllmEngine(tap.url, tap.captures) as client:
        yield client


@pytest.fixture
def source(local, in_process):
    return local.capture(in_process, "The code word is", layers=1)[0].states[0]


def mount_children(store, source):
    return [state.id for state in store.lineage.descendants(source, ["mount"]).states]


def is_mounted(tap):
    return tap.http.get(INJECTION).json()["enabled"]


def settings(tap):
    status = tap.http.get(STATUS).json()
    return status["layers"], status["tokens"]


def mount_as_another_client(tap):
    rows = tiny_model().lm_head.weight[:1].detach().numpy()
    path = write_deposit(tap.captures / "other", "other", rows, layers=[1])
    return lambda: tap.http.post(INJECT, json={"source": str(path)}).raise_for_status()


def assert_next_run_is_clean(store, engine, in_process):
    run, plain = (store.generate(each, PROMPT, **TEN) for each in (engine, in_process))
    assert run.token_ids == plain.token_ids
    assert_close(run.states[0].tensor, plain.states[0].tensor)
    assert sorted(p.name for p in (engine.captures / ".manifold").iterdir()) == [
        "engine.lock",
        "queue.lock",
    ]


def assert_unverified(store, engine, source, reason, positions="first"):
    with pytest.raises(manifold.Unverified, match=reason):
        store.generate(engine, PROMPT, Mount(source, positions=positions), **TEN)
    (receipt,) = store.receipts()
    assert not receipt.verified
    assert [store.get(child).width for child in receipt.children] == [WIDTH]
    assert mount_children(store, source) == []
    return receipt


# What a run gives


@pytest.mark.parametrize(
    ("prompt", "how", "applications"),
    [
        (PROMPT, {"alpha": 2}, 1),
        (PROMPT, {"mode": "replace", "layer": 2}, 1),
        ([{"role": "user", "content": "Héllo"}], {"positions": "all", "layer": 0}, 10),
    ],
)
def test_a_mount_equals_the_in_process_one(
    local, engine, tap, in_process, source, prompt, how, applications
):
    options = {**TEN, "policy": "all"}
    run = local.generate(engine, prompt, Mount(source, **how), **options)
    assert mount_children(local, source) == [run.states[0].id]
    assert (run.receipts[0].counted, run.receipts[0].expected) == (applications, applications)
    assert not is_mounted(tap)

    twin = local.generate(in_process, prompt, Mount(source, **how), **options)
    assert (run.text, run.token_ids, run.warnings) == (twin.text, twin.token_ids, [])
    assert_close(run.states[0].tensor, twin.states[0].tensor)
    plain = local.generate(in_process, prompt, **options)
    assert abs(run.states[0].tensor - plain.states[0].tensor).max() > 0.1
    assert_next_run_is_clean(local, engine, in_process)


def test_a_remote_store_gets_the_same_proof(store, engine, source):
    run = store.generate(engine, PROMPT, source.id, **TEN)
    assert [receipt.verified for receipt in run.receipts] == [True]
    assert mount_children(store, source) == [run.states[0].id]


def test_sampling_settings_reach_the_engine(local, engine, in_process):
    options = {"max_tokens": 30, "temperature": 0.8, "top_p": 0.7, "seed": 0}
    whole = local.generate(in_process, PROMPT, **options).text
    options["stop"] = next(letter for letter in whole[3:] if letter.isascii())
    run, twin = (local.generate(each, PROMPT, **options) for each in (engine, in_process))
    assert (run.text, run.token_ids, run.finish_reason) == (twin.text, twin.token_ids, "stop")


def test_captures_equal_a_plain_pass_and_the_settings_come_back(local, engine, tap):
    prompts = ["One", "And another"]
    for prompt, run in zip(prompts, local.capture(engine, prompts, layers=[0, 2]), strict=True):
        _, residuals = plain_pass(tiny_model(), tiny_tokenizer()(prompt).input_ids)
        assert [state.layer for state in run.states] == [0, 2]
        for state in run.states:
            assert_close(state.tensor[0], residuals[state.layer][-1])
    run = local.generate(engine, PROMPT, layers="all", policy="all", **TEN)
    assert [(state.layer, state.rows) for state in run.states] == [(n, 10) for n in range(DEPTH)]
    assert settings(tap) == ([DEPTH - 1], "last")


@pytest.mark.parametrize("failing", [{"layers": 9}, {"layers": 0, "max_tokens": 9999}])
def test_the_settings_come_back_after_a_refusal(local, engine, tap, failing):
    with pytest.raises(manifold.InvalidInput, match="400"):
        local.generate(engine, "x" * 600, policy="mean", **failing)
    assert settings(tap) == ([DEPTH - 1], "last")


@pytest.mark.parametrize("tier", ["off", "logit"])
def test_a_tier_without_states_is_said(local, engine, tap, tier):
    tap.http.post(CONTROL, json={"tier": tier})
    run = local.generate(engine, PROMPT, **TEN)
    assert (run.states, len(run.token_ids)) == ([], 10)
    assert tier in " ".join(run.warnings)


def test_the_steps_of_a_mount(local, engine, tap, source):
    exported = {}

    def look(body, forward):
        if body:
            exported.update(safetensors.numpy.load_file(body["source"]))
        return forward(body)

    tap.plays[INJECT] = look
    local.generate(engine, PROMPT, Mount(source, layer=2), **TEN)
    paths = [path for _, path, _ in tap.calls if path != "/openapi.json"]
    steps = [INJECT, RESET_CACHE, COMPLETE, INJECTION, INJECT, RESET_CACHE]
    assert paths[paths.index(INJECT) :] == steps
    mounted, unmounted = tap.posts(INJECT)
    assert not Path(mounted.pop("source")).exists()
    # Neither `max_requests`, which would hide another client, nor `at`, which old engines drop.
    assert mounted == {"layer": 2, "mode": "add", "positions": "first", "alpha": 0.5}
    assert unmounted == {}
    assert exported["residual"].tobytes() == source.tensor.tobytes()
    assert exported["residual.index"].tolist() == [[0, 2]]


# Counts that prove nothing


def test_an_engine_that_accepts_a_mount_and_does_nothing(local, engine, tap, source):
    shown = {"enabled": False}

    def under_cuda_graphs(body, forward):
        shown.update(body, enabled=bool(body), applied=0)
        return 200, shown

    tap.plays[INJECT] = under_cuda_graphs
    tap.answer(200, shown, INJECTION)
    assert assert_unverified(local, engine, source, "0 of 1 .*CUDA graphs").counted == 0


@pytest.mark.parametrize(
    ("applied", "reason"),
    [(9, "9 of 10"), (11, "11 of 10"), *[(odd, "no count") for odd in (None, "10", True, -1)]],
)
def test_a_wrong_count(local, engine, tap, source, applied, reason):
    def change(status):
        del status["applied"]
        return status if applied is None else {**status, "applied": applied}

    tap.edit(INJECTION, change)
    assert_unverified(local, engine, source, reason, positions="all")
    assert not is_mounted(tap)


def test_another_clients_request_takes_the_mount_too(local, engine, tap, source):
    def with_company(body, forward):
        forward({"prompt": "Someone else", "max_tokens": 1})
        return forward(body)

    tap.plays[COMPLETE] = with_company
    assert_unverified(local, engine, source, "2 of 1 .*another client")


def test_another_clients_mount_with_the_right_count(local, engine, tap, source):
    replace = mount_as_another_client(tap)
    tap.plays[COMPLETE] = lambda body, forward: replace() and forward(body)
    assert assert_unverified(local, engine, source, "Another client replaced it").counted == 1


def test_a_mount_that_is_gone_by_the_end(local, engine, tap, source):
    tap.edit(COMPLETE, lambda reply: tap.http.post(INJECT) and reply)
    assert_unverified(local, engine, source, "gone by the end")


def test_a_counter_that_cannot_be_read(local, engine, tap, source):
    tap.edit(COMPLETE, lambda reply: tap.answer(500, {}, INJECTION) or reply)
    assert_unverified(local, engine, source, "counter could not be read")


# What an engine keeps


def test_a_refused_mount_clears_the_stale_one(local, engine, tap, source, in_process):
    mount_as_another_client(tap)()
    refusal = {"error": {"message": "Call to collective_rpc method failed: width", "code": 400}}
    tap.plays[INJECT] = lambda body, forward: (400, refusal) if body else forward(body)
    with pytest.raises(manifold.InvalidInput, match="collective_rpc method failed: width"):
        local.generate(engine, PROMPT, source)
    assert not is_mounted(tap)
    assert COMPLETE not in tap.posts()
    assert [(r.verified, r.request_ids) for r in local.receipts()] == [(False, [])]
    assert_next_run_is_clean(local, engine, in_process)


@pytest.mark.parametrize("answer", [(404, {"detail": "Not Found"}), (200, {"success": False})])
def test_a_prefix_cache_that_stays_is_a_warning(local, engine, tap, source, answer):
    tap.answer(*answer, RESET_CACHE)
    run = local.generate(engine, PROMPT, source, **TEN)
    (warning,) = run.warnings
    assert "--no-enable-prefix-caching" in warning
    assert local.receipts()[0].warnings == [warning]


def test_a_foreign_mount_refuses_a_control_until_a_reset(local, engine, tap, in_process, cli):
    mount_as_another_client(tap)()
    for run in (local.generate, local.capture):
        with pytest.raises(manifold.Conflict, match="manifold engine reset"):
            run(engine, PROMPT)
    assert COMPLETE not in tap.posts()
    said = cli("engine", "reset", "--engine", tap.url, "--captures", tap.captures)
    assert "has nothing mounted" in said
    assert tap.posts()[-2:] == [INJECT, RESET_CACHE]
    assert_next_run_is_clean(local, engine, in_process)


def test_a_foreign_mount_during_a_control_makes_no_root(local, engine, tap):
    mount = mount_as_another_client(tap)
    tap.plays[COMPLETE] = lambda body, forward: mount() and forward(body)
    with pytest.raises(manifold.Conflict, match="no control"):
        local.generate(engine, PROMPT, **TEN)
    assert local.states() == []
    assert len(list(tap.captures.glob("*.safetensors"))) == 1


def test_an_exhausted_mount_is_no_obstacle(local, engine, tap):
    tap.edit(INJECTION, lambda status: {**status, "enabled": True, "exhausted": True})
    assert len(local.generate(engine, PROMPT, **TEN).states) == 1


# Deposits


def withhold(tap, folder):
    """Move each request's deposit to `folder` before its reply goes out."""

    def move(reply):
        for path in tap.captures.glob(f"*{reply['id']}*"):
            path.rename(folder / path.name)
        return reply

    tap.edit(COMPLETE, move)


def test_a_late_deposit_is_awaited_and_no_other_is_taken(local, engine, tap, source, inbox):
    withhold(tap, inbox)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(local.generate, engine, PROMPT, source, **TEN)
        wait_until(lambda: tap.posts().count(RESET_CACHE) == 2)
        (own,) = inbox.iterdir()
        # The newest file, whose name even holds this request's id.
        write_deposit(tap.captures, "cmpl-other", file_name=f"9{own.name}")
        (tap.captures / f"0{own.name}").write_bytes(own.read_bytes()[:20])
        assert not running.done()
        own.rename(tap.captures / own.name)
        assert [state.source for state in running.result().states] == [own.name]
    assert len(local.states()) == 2


def test_a_missing_deposit_gets_its_edge_from_a_later_ingest(local, tap, source, inbox):
    withhold(tap, inbox)
    write_deposit(tap.captures, "cmpl-other")
    with manifold.VllmEngine(tap.url, tap.captures, deposit_timeout=0.05) as engine:
        run = local.generate(engine, PROMPT, Mount(source, positions="all"), **TEN)
    assert (run.states, run.receipts[0].verified) == ([], True)
    assert "manifold ingest" in run.warnings[0]
    assert mount_children(local, source) == []
    local.ingest(inbox)
    assert mount_children(local, source) == [local.get(run.request_id).id]


def rewrite_deposits(tap, change):
    """`change` edits a deposit's metadata, and returns its file's name."""

    def rewrite(reply):
        (path,) = tap.captures.glob(f"*{reply['id']}*")
        tensors = safetensors.numpy.load_file(path)
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
        path.unlink()
        safetensors.numpy.save_file(tensors, tap.captures / change(metadata), metadata)
        return reply

    tap.edit(COMPLETE, rewrite)


@pytest.mark.parametrize("key", ["num_captured_positions", "num_tokens"])
def test_rejected_drafts_count_as_sampled_positions(local, engine, tap, source, key):
    def with_drafts(metadata):
        del metadata["num_captured_positions"]
        metadata[key] = "13"
        return f"{metadata['request_id']}.safetensors"

    rewrite_deposits(tap, with_drafts)
    tap.edit(INJECTION, lambda status: {**status, "applied": 13})
    (receipt,) = local.generate(engine, PROMPT, Mount(source, positions="all"), **TEN).receipts
    assert (receipt.expected, receipt.verified) == (13, True)


def test_the_earliest_version(local, engine, tap, source, in_process):
    def unstamped(metadata):
        metadata["num_tokens"] = metadata.pop("num_captured_positions")
        return f"{metadata['request_id']}.safetensors"

    def without(document, *keys):
        return {key: value for key, value in document.items() if key not in keys}

    rewrite_deposits(tap, unstamped)
    tap.edit(INJECTION, lambda s: without(s, "consumed_requests", "exhausted", "max_requests"))
    tap.plays[INJECT] = lambda body, forward: forward(without(body, "at"))
    tap.answer(200, {"paths": {}}, "/openapi.json")
    mount = Mount(source, layer=2, positions="all")
    run = local.generate(engine, PROMPT, mount, **TEN)
    assert "return_token_ids" not in tap.posts(COMPLETE)[0]
    assert run.token_ids is None
    assert run.states[0].source.startswith(run.request_id)
    assert mount_children(local, source) == [run.states[0].id]
    twin = local.generate(in_process, PROMPT, mount, **TEN)
    assert_close(run.states[0].tensor, twin.states[0].tensor)


# Engines that were started otherwise


def test_without_dev_mode(local, engine, tap, source):
    tap.answer(404, {"detail": "Not Found"}, *SIGNALS, RESET_CACHE)
    for refused in (
        lambda: local.generate(engine, PROMPT, source),
        lambda: local.generate(engine, PROMPT, policy="mean"),
        lambda: local.capture(engine, PROMPT, layers=0),
        engine.reset,
    ):
        with pytest.raises(manifold.Incompatible, match="VLLM_SERVER_DEV_MODE=1"):
            refused()
    assert COMPLETE not in tap.posts()
    for run in (local.generate(engine, PROMPT, **TEN), *local.capture(engine, PROMPT)):
        assert [state.layer for state in run.states] == [DEPTH - 1]
        assert "does not tell whether it has a mount" in run.warnings[0]


def test_without_injection(local, engine, tap, source):
    tap.answer(200, {"enabled": False, "detail": "off"}, INJECTION)
    tap.answer(409, {"detail": "Injection is off"}, INJECT)
    with pytest.raises(manifold.Incompatible, match=r"Injection is off.*--signal-inject-from"):
        local.generate(engine, PROMPT, source)
    assert tap.posts() == [INJECT]
    assert local.generate(engine, PROMPT, **TEN).warnings == []
    assert engine.reset() == []


def test_path_mapping(local, tap, source, tmp_path):
    (here := tmp_path / "mounted").symlink_to(tap.captures.parent)

    def elsewhere(body, forward):
        if not body:
            return forward(body)
        if not body["source"].startswith("/far/exports/"):
            return 400, {"detail": "No such file"}
        return forward({**body, "source": body["source"].replace("/far", str(here))})

    tap.plays[INJECT] = elsewhere
    tap.edit(INJECTION, lambda s: {**s, "source": s.get("source", "").replace(str(here), "/far")})
    folders = {"captures": here / "signals", "exports": here / "exports"}
    with (
        manifold.VllmEngine(tap.url, **folders) as engine,
        pytest.raises(manifold.InvalidInput, match=r"No such file.*--path-map"),
    ):
        local.generate(engine, PROMPT, source)
    longest_wins = {tmp_path: "/wrong", here: Path("/far")}
    with manifold.VllmEngine(f"{tap.url}/v1/", **folders, path_map=longest_wins) as engine:
        assert local.generate(engine, PROMPT, source, **TEN).receipts[0].verified


def test_a_lora_is_a_model_of_its_own(local, tap, source):
    lora = {"id": "tuned", "root": "/adapters/pilot", "parent": MODEL}
    tap.edit("/v1/models", lambda models: {"data": [*models["data"], lora]})
    tap.plays[COMPLETE] = lambda body, forward: forward({**body, "model": MODEL})
    with manifold.VllmEngine(tap.url, tap.captures, model="tuned") as engine:
        (state,) = local.generate(engine, PROMPT, **TEN).states
        assert (tap.posts(COMPLETE)[0]["model"], state.model) == ("tuned", f"{MODEL}+pilot")
        with pytest.raises(manifold.Incompatible, match=r"llama\+pilot"):
            local.generate(engine, PROMPT, source)


def test_keys(local, source, in_process, inbox, monkeypatch):
    def mount(**options):
        with manifold.VllmEngine(url, inbox, **options) as engine:
            return local.generate(engine, PROMPT, source, **TEN).receipts[0]

    with engine_server(inbox, engine=in_process, keys=Keys("s3cret")) as url:
        for key in (None, "wrong"):
            with pytest.raises(manifold.Unauthorized, match="MANIFOLD_ENGINE_KEY"):
                mount(api_key=key)
        assert mount(api_key="s3cret").verified
        monkeypatch.setenv("MANIFOLD_ENGINE_KEY", "s3cret")
        assert "s3cret" not in mount().model_dump_json()


# Refusals


def test_a_wrong_model_sends_nothing(local, engine, tap):
    other = local.capture(tiny_engine("qwen2"), PROMPT)[0].states[0]
    with pytest.raises(manifold.Incompatible, match="qwen2"):
        local.generate(engine, PROMPT, other)
    with (
        manifold.VllmEngine(tap.url, tap.captures, model="nope") as unserved,
        pytest.raises(manifold.NotFound, match=MODEL),
    ):
        local.generate(unserved, PROMPT)
    assert tap.posts() == []


def test_what_the_engine_cannot_do_is_refused_up_front(local, engine, tap, source):
    placements = ("ordered", "prefix", [0, 1])
    for options in (
        *({"mount": Mount(source, positions=positions)} for positions in placements),
        {"mount": [source, source]},
        {"mount": Mount(source, layer=-1)},
        {"layers": -1},
        {"span": "prompt"},
        {"logits": True},
    ):
        with pytest.raises(manifold.Incompatible, match=r"cannot .* in-process engine"):
            local.generate(engine, PROMPT, **options)
    with pytest.raises(manifold.Incompatible, match="its last token"):
        local.capture(engine, PROMPT, policy="mean")
    with pytest.raises(manifold.InvalidInput, match=f"no layer {DEPTH}"):
        local.generate(engine, PROMPT, Mount(source, layer=DEPTH))
    assert (tap.posts(), local.receipts()) == ([], [])


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"url": "localhost"}, "not a URL"),
        ({"url": "http://me:word@127.0.0.1"}, "password"),
        ({"captures": "no/such/folder"}, "no folder"),
        ({"api_key": "two\nlines"}, "line break"),
        ({"path_map": {".": "~/signals"}}, "absolute path"),
        ({"timeout": 0}, "seconds"),
        ({"timeout": float("inf")}, "seconds"),
        ({"deposit_timeout": "30"}, "seconds"),
    ],
)
def test_bad_arguments(server, tmp_path, given, said):
    with pytest.raises(manifold.ManifoldError, match=said):
        manifold.VllmEngine(**{"url": server.url, "captures": tmp_path, **given})


def test_a_message_that_is_not_json(local, engine, tap, source):
    with pytest.raises(manifold.InvalidInput, match="JSON"):
        local.generate(engine, [{"role": "user", "content": "Hi", "name": b"x"}], source)
    assert not is_mounted(tap)


@pytest.mark.parametrize(
    ("path", "document"),
    [
        ("/v1/models", "<html>"),
        ("/v1/models", {"data": [7]}),
        (COMPLETE, {"id": "cmpl-1", "choices": []}),
        (COMPLETE, {"id": "cmpl-1", "choices": [7]}),
    ],
)
def test_a_server_that_is_no_engine(local, engine, tap, path, document):
    tap.answer(200, document, path)
    with pytest.raises(manifold.Unavailable, match="Check"):
        local.generate(engine, PROMPT)


def test_a_folder_that_cannot_hold_the_lock(local, engine, tap, monkeypatch):
    (tap.captures / ".manifold").touch()
    with pytest.raises(manifold.Unavailable, match=r"cannot be written.*--exports"):
        local.generate(engine, PROMPT)
    (tap.captures / ".manifold").unlink()

    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", unsupported)
    with pytest.raises(manifold.Unavailable, match=r"cannot be locked.*--exports"):
        engine.reset()


# Failures leave no mount


def test_a_timeout(local, engine, tap, source, in_process):
    over = threading.Event()
    tap.plays[COMPLETE] = lambda body, forward: over.wait(60) and (500, {})
    with (
        manifold.VllmEngine(tap.url, tap.captures, timeout=0.1) as hasty,
        pytest.raises(manifold.Unavailable, match="did not answer in time"),
    ):
        local.generate(hasty, PROMPT, source)
    over.set()
    tap.plays.clear()
    assert not is_mounted(tap)
    assert [receipt.verified for receipt in local.receipts()] == [False]
    assert_next_run_is_clean(local, engine, in_process)


def test_an_engine_that_is_not_there(local, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with (
            manifold.VllmEngine(f"http://127.0.0.1:{deaf.getsockname()[1]}", tmp_path) as engine,
            pytest.raises(manifold.Unavailable, match="No answer"),
        ):
            local.generate(engine, PROMPT)


@pytest.mark.parametrize("note", [None, b"{", b"7"])
def test_an_engine_that_is_lost_while_mounted(local, engine, tap, source, in_process, note):
    tap.plays[COMPLETE] = lambda *_: tap.plays.update(dict.fromkeys(SIGNALS, lambda *_: None))
    with pytest.raises(manifold.Unavailable, match="No answer"):
        local.generate(engine, PROMPT, source)
    assert "will be before the next request" in local.receipts()[0].warnings[0]
    tap.plays.clear()
    assert is_mounted(tap)
    if note:
        (tap.captures / ".manifold" / "undo.json").write_bytes(note)
    assert_next_run_is_clean(local, engine, in_process)


def test_another_process_holds_the_lock_until_it_is_killed(local, engine, tap, source, in_process):
    over = threading.Event()
    tap.plays[COMPLETE] = lambda body, forward: over.wait(60) and (500, {})
    script = (
        "import sys, manifold\n"
        "store, url, captures, source = sys.argv[1:]\n"
        "manifold.open(store).generate(manifold.VllmEngine(url, captures), 'Hi', source, layers=0)"
    )
    with python("-c", script, local.path, tap.url, tap.captures, source.id) as holder:
        try:
            wait_until(lambda: COMPLETE in tap.posts())
            posted = tap.posts()
            with manifold.VllmEngine(tap.url, tap.captures, timeout=0.05) as hasty:
                for mount in ((), source):
                    with pytest.raises(manifold.Unavailable, match="held the engine's lock"):
                        local.generate(hasty, PROMPT, mount)
            assert tap.posts() == posted
        finally:
            holder.kill()
            over.set()
    tap.plays.clear()
    assert (is_mounted(tap), settings(tap)) == (True, ([0], "last"))
    assert_next_run_is_clean(local, engine, in_process)
    assert (is_mounted(tap), settings(tap)) == (False, ([DEPTH - 1], "last"))


def test_runs_at_once_do_not_touch_each_other(local, engine, source, in_process):
    mounts = [(), Mount(source, alpha=3), Mount(source, positions="all")] * 3
    with ThreadPoolExecutor(len(mounts)) as pool:
        runs = list(pool.map(lambda mount: local.generate(engine, PROMPT, mount, **TEN), mounts))
    alone = [local.generate(in_process, PROMPT, mount, **TEN) for mount in mounts[:3]]
    for run, twin in zip(runs, alone * 3, strict=True):
        assert_close(run.states[0].tensor, twin.states[0].tensor)


def test_plain_runs_share_the_lock_and_cannot_starve_a_mount(tmp_path):
    first, second, mount, late = (
        Ticket(tmp_path, alone=alone, patience=60) for alone in (False, False, True, False)
    )
    assert [t.is_admitted() for t in (first, second, mount, late)] == [True, True, False, False]
    first.release()
    second.release()
    assert [late.is_admitted(), mount.is_admitted(), late.is_admitted()] == [False, True, False]
    mount.release()
    assert late.is_admitted()
    late.release()
