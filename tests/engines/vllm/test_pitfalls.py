"""Stale mounts, late deposits, and engines that were started otherwise."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.numpy

import manifold
from manifold import Mount
from manifold.api.middleware.guards import ApiKeys
from tests.engines.vllm.support import (
    COMPLETE,
    INJECT,
    INJECTION,
    PROMPT,
    RESET_CACHE,
    SIGNALS,
    TEN,
    assert_next_run_is_clean,
    is_mounted,
    mount_as_another_client,
    mount_children,
)
from tests.engines.vllm.support import engine as engine
from tests.engines.vllm.support import in_process as in_process
from tests.engines.vllm.support import server as server
from tests.engines.vllm.support import source as source
from tests.engines.vllm.support import tap as tap
from tests.support import until, write_deposit
from tests.support.engine_server import MODEL, engine_server
from tests.support.tiny_models import DEPTH, assert_close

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
    assert "other" in said.partition("Unmounted ")[2] and "Emptied the prefix cache." in said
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
        until(lambda: tap.posts().count(RESET_CACHE) == 2)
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
    tap.answer(404, {"detail": "Not Found"}, *SIGNALS, RESET_CACHE, "/v1/manifold")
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
    assert (engine.reset().unmounted, engine.reset().warnings) == (None, [])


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

    with engine_server(inbox, engine=in_process, keys=ApiKeys("s3cret")) as url:
        for key in (None, "wrong"):
            with pytest.raises(manifold.Unauthorized, match="MANIFOLD_ENGINE_KEY"):
                mount(api_key=key)
        assert mount(api_key="s3cret").verified
        monkeypatch.setenv("MANIFOLD_ENGINE_KEY", "s3cret")
        assert "s3cret" not in mount().model_dump_json()
