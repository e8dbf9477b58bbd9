"""What the patched vLLM's client refuses, and that no failure leaves a mount."""

import errno
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import manifold
from manifold import Mount
from manifold.engines.vllm.lock import EngineLock
from tests.engines.vllm.support import (
    COMPLETE,
    PROMPT,
    SIGNALS,
    TEN,
    assert_next_run_is_clean,
    is_mounted,
    settings,
)
from tests.engines.vllm.support import engine as engine
from tests.engines.vllm.support import in_process as in_process
from tests.engines.vllm.support import server as server
from tests.engines.vllm.support import source as source
from tests.engines.vllm.support import tap as tap
from tests.support import python, until
from tests.support.engine_server import MODEL
from tests.support.tiny_models import DEPTH, assert_close, tiny_engine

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
            until(lambda: COMPLETE in tap.posts())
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
        EngineLock(tmp_path, exclusive=mounts, timeout=60) for mounts in (False, False, True, False)
    )
    assert [t.try_acquire() for t in (first, second, mount, late)] == [True, True, False, False]
    first.release()
    second.release()
    assert [late.try_acquire(), mount.try_acquire(), late.try_acquire()] == [False, True, False]
    mount.release()
    assert late.try_acquire()
    late.release()
