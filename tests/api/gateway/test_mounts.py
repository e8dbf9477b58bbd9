"""Mounting through headers, and that no failure leaves a mount behind."""

import fcntl
import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import manifold
from manifold import limits
from manifold.engines.protocol import CONTROL_FOLDER
from tests.api.gateway.support import assistant, fresh, scripted_gateway, user
from tests.support import until, write_deposit

STREAM = {"stream": True}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with scripted_gateway(tmp_path_factory.mktemp("gateway")) as gateway:
        gateway.ask("The harbour crane is yellow.", name="crane")
        yield gateway


@pytest.fixture
def engine(gateway):
    gateway.engine.release.clear()
    yield gateway.engine
    gateway.engine.release.set()
    assert gateway.engine.mount is None


def test_headers_set_the_mount(gateway, engine):
    source = gateway.store.get("crane")
    settings = {"layer": 5, "mode": "replace", "positions": "first", "alpha": -2.0}
    response = gateway.send(fresh(), mount="crane", row=0, **settings)
    assert settings.items() <= engine.received[-1]["mount"].items()
    assert source.tensor.tobytes() in engine.mounts[-1]["data"]
    assert response.headers["x-manifold-mounted"] == source.id
    assert response.headers["x-engine"] == "yes"
    receipt, child = gateway.receipt(response), gateway.state(response.parse().id)
    assert (settings | {"verified": True}).items() <= dict(receipt).items()
    assert gateway.parents(child) == {source.id: "mount"}


def test_recall_sees_the_reply_just_before_it(gateway, engine):
    earlier = gateway.send("The observatory dome is copper.").parse().id
    response = gateway.send("What is the observatory dome?", recall="auto", mode="add")
    assert response.headers["x-manifold-mounted"] == gateway.state(earlier).id
    assert gateway.receipt(response).verified
    asked = gateway.send(fresh(), recall="harbour crane", mode="add")
    assert asked.headers["x-manifold-mounted"] == gateway.store.get("crane").id


def test_a_message_without_a_content_word_recalls_nothing(gateway):
    gateway.ask("Is it on?")
    assert "x-manifold-mounted" not in gateway.send("Is it on?", recall="auto", mode="add").headers


def test_recall_mounts_nothing_that_it_cannot_vouch_for(gateway, engine):
    doubtful = gateway.ask([user("Hi."), assistant(fresh()), user("The zeppelin is silver.")])
    for query, warning in [("xylophone", "found no State"), ("zeppelin", "ancestry is unknown")]:
        response = gateway.send(fresh(), recall=query, mode="add")
        assert warning in response.headers["x-manifold-warning"]
        assert "x-manifold-mounted" not in response.headers
        assert engine.received[-1]["mount"] is None
    response = gateway.send(fresh(), recall="zeppelin", allow_incomplete="true")
    assert response.headers["x-manifold-mounted"] == doubtful.id


@pytest.mark.parametrize(
    ("headers", "status", "cause"),
    [
        ({"mout": "crane"}, 422, "X-Manifold-Mount"),
        ({"alpha": 1}, 422, "does nothing without"),
        ({"mount": "crane", "within": "crane"}, 422, "X-Manifold-Recall"),
        ({"mount": "crane", "recall": "auto"}, 422, "not both"),
        ({"deliver": "text"}, 422, "without X-Manifold-Recall"),
        ({"recall": "auto", "deliver": "text", "alpha": 1}, 422, "Alpha chooses a mount"),
        ({"mount": "crane", "alpha": "nan"}, 422, "alpha"),
        ({"mount": "crane", "mode": "state"}, 422, "mode"),
        ({"mount": "crane", "layer": 8}, 422, "8 blocks"),
        ({"mount": "crane", "row": 1}, 422, "row"),
        ({"mount": "crane", "positions": "prefix"}, 422, "manifold generate"),
        ({"name": "%FF"}, 422, "UTF-8"),
        ({"mount": "nothing"}, 404, "nothing"),
        ({"mount": "crane", "options": {"model": "other"}}, 409, "org/other"),
    ],
)
def test_a_bad_wish_is_refused_before_anything_is_sent(gateway, engine, headers, status, cause):
    before = len(engine.received), len(engine.mounts)
    with pytest.raises(openai.APIStatusError, match=cause) as caught:
        gateway.send("Hi.", **headers)
    assert caught.value.status_code == status
    assert (len(engine.received), len(engine.mounts)) == before


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("applied", "reason"), [(0, "CUDA graphs"), (2, "another client"), (None, "no count")]
)
def test_an_unverified_mount_is_an_error_and_makes_no_edge(
    gateway, engine, applied, reason, stream
):
    mounts = len(engine.mounts)
    with pytest.raises(openai.APIError, match=reason) as caught:
        list(
            gateway.client.with_options(max_retries=2).chat.completions.create(
                model="m",
                messages=[user(fresh())],
                stream=stream,
                extra_headers={"X-Manifold-Mount": "crane"},
                extra_body={"script": {"applied": applied}},
            )
        )
    assert caught.value.code == "unverified"
    assert caught.value.body.get("replies") == (None if stream else ["Yes."])
    assert len(engine.mounts) == mounts + 1
    gateway.wait_until_recorded()
    receipt = gateway.store.receipts()[-1]
    child = gateway.state(receipt.children[0])
    assert (receipt.verified, receipt.counted) == (False, applied)
    assert (child.ancestry, gateway.parents(child)) == ("unknown", {})
    assert gateway.said(child)[-1] == ("assistant", "Yes.")


def is_queue_shut(engine):
    with (engine.captures / CONTROL_FOLDER / "queue.lock").open() as queue:
        try:
            fcntl.flock(queue, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_other_requests_wait_for_a_mount(gateway, engine):
    held = gateway.send(fresh(), {"hold": True}, STREAM, mount="crane")
    before = len(engine.received)
    with pytest.raises(openai.APITimeoutError):
        gateway.send(fresh(), options={"timeout": 0.3})
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(gateway.send, fresh()) for _ in range(4)]
        engine.release.set()
        list(held.parse())
        assert [each.result().status_code for each in waiting] == [200] * 4
    assert [request["mount"] for request in engine.received[before:]] == [None] * 4
    assert gateway.receipt(held).verified


def test_plain_requests_overlap_and_a_mount_waits_for_them(gateway, engine):
    running = [gateway.send(fresh(), {"hold": True}, STREAM) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        mounted = pool.submit(gateway.send, fresh(), mount="crane")
        until(lambda: is_queue_shut(engine))
        assert engine.mount is None
        engine.release.set()
        for response in running:
            list(response.parse())
        assert gateway.receipt(mounted.result()).verified


def test_a_client_that_hangs_up_on_a_stream_leaves_what_had_come(gateway, engine):
    response = gateway.send(fresh(), {"hold": True}, STREAM, mount="crane")
    with response.parse() as stream:
        first = next(stream)
        assert engine.mount
    gateway.send(fresh())  # It waits for the mount's end.
    assert engine.received[-1]["mount"] is None
    assert gateway.said(gateway.state(first.id))[-1] == ("assistant", "Y")
    assert gateway.receipt(response).counted == 1


def test_a_count_that_a_hang_up_spoils_says_so(gateway, engine):
    response = gateway.send(fresh(), {"hold": True, "applied": 0}, STREAM, mount="crane")
    with response.parse() as stream:
        next(stream)
    gateway.send(fresh())
    reason = gateway.receipt(response).reason
    assert reason.endswith("proves nothing. The client hung up.")


def test_an_id_is_used_again_only_once_its_late_deposit_has_come(gateway, engine, monkeypatch):
    monkeypatch.setattr("manifold.api.gateway.outbox._OVERDUE_SECONDS", 1)
    chosen, names, source = fresh(), [fresh(), fresh()], gateway.store.get("crane")

    def send(name):
        body = {"request_id": chosen, "script": {"late": True}}
        headers = {"X-Manifold-Mount": "crane", "X-Manifold-Name": name}
        gateway.client.chat.completions.create(
            model="m", messages=[user(name)], extra_body=body, extra_headers=headers
        )

    for number, name in enumerate(names):
        send(name)
        until(lambda name=name: any(h.turn.text == name for h in gateway.store.search_text(name)))
        heard = len(engine.received)
        with pytest.raises(openai.ConflictError, match="Send a new X-Request-Id") as caught:
            send(fresh())
        assert "x-manifold-receipt" not in caught.value.response.headers
        assert len(engine.received) == heard
        full_id = f"chatcmpl-{chosen}-0000000{number}"
        write_deposit(engine.captures, name, file_name=f"{full_id}.safetensors", request_id=full_id)
        gateway.wait_until_recorded()
    for name in names:
        state = gateway.state(name)
        assert gateway.said(state) == [("user", name), ("assistant", "Yes.")]
        assert gateway.parents(state) == {source.id: "mount"}
        assert [receipt.children for receipt in gateway.store.receipts(state)] == [[state.id]]


def test_a_parent_that_nothing_promises_is_warned_of(gateway, engine):
    just_before = gateway.send(fresh()).parse().id
    for known in (just_before, "crane"):
        assert "x-manifold-warning" not in gateway.send(fresh(), parent=known).headers
    warning = gateway.send(fresh(), parent="crame").headers["x-manifold-warning"]
    assert "X-Manifold-Parent" in warning and "crane" in warning


def test_a_client_that_hangs_up_before_the_reply_leaves_a_receipt(gateway, engine):
    before = len(engine.received)
    body = {"model": "m", "messages": [user("Hi.")], "script": {"hold": True}}
    connection = http.client.HTTPConnection(gateway.url.removeprefix("http://"))
    connection.request(
        "POST", "/v1/chat/completions", json.dumps(body), {"X-Manifold-Mount": "crane"}
    )
    until(lambda: engine.received[before:])
    connection.close()
    gateway.ask(fresh())
    assert [bool(request["mount"]) for request in engine.received[before:]] == [True, False]
    assert "hung up" in gateway.store.receipts()[-1].reason


def test_the_engines_refusal_is_relayed(gateway, engine):
    with pytest.raises(openai.BadRequestError) as caught:
        gateway.send(fresh(), {"status": 400}, mount="crane")
    assert caught.value.body == {"message": "Refused."}
    assert "answered 400" in gateway.receipt(caught.value.response).reason


def test_a_mount_on_an_engine_that_died_is_cleared_when_it_is_back(gateway, engine):
    response = gateway.send(fresh(), {"dies": True}, STREAM, mount="crane")
    with pytest.raises(openai.APIError, match="No answer from the engine"):
        list(response.parse())
    assert engine.mount
    assert not gateway.receipt(response).verified
    receipts = gateway.store.receipts()
    for headers in ({}, {"mount": "crane"}):
        with pytest.raises(openai.InternalServerError):
            gateway.send(fresh(), **headers)
    gateway.wait_until_recorded()
    assert gateway.store.receipts() == receipts
    engine.is_down = False
    until(lambda: engine.mount is None)
    assert gateway.ask(fresh()).ancestry == "root"


def test_a_receipt_is_kept_though_its_exchange_cannot_be(gateway, engine):
    say = "x" * (limits.TEXT_LENGTH + 1)
    response = gateway.send(fresh(), {"say": say}, mount="crane")
    assert response.parse().choices[0].message.content == say
    assert "not recorded" in response.headers["x-manifold-warning"]
    assert gateway.receipt(response).request_ids == [response.parse().id]
    with pytest.raises(manifold.Unavailable, match="lost 1 exchange"):
        gateway.outbox.require_nothing_lost()


def test_under_someone_elses_mount_no_reply_is_a_root(gateway, engine):
    assert gateway.ask(fresh()).ancestry == "root"
    engine.mount = {"source": "/theirs.safetensors"}
    try:
        stream = gateway.send(fresh(), {"hold": True}, STREAM).http_response
    finally:
        engine.mount = None  # It is gone again before the reply ends.
    engine.release.set()
    first_event = stream.read().decode().split("\n\n")[0].removeprefix("data:")
    after = gateway.ask(fresh())
    assert "theirs" in stream.headers["x-manifold-warning"]
    assert gateway.state(json.loads(first_event)["id"]).ancestry == "unknown"
    assert after.ancestry == "root"


@pytest.mark.parametrize("happening", ["used up", "down"])
def test_a_root_needs_the_engines_word_that_nothing_changed(gateway, engine, happening):
    spent = {"source": "/theirs.safetensors", "exhausted": True}
    stream = gateway.send(fresh(), {"hold": True}, STREAM).http_response
    engine.mount, engine.is_down = (None, True) if happening == "down" else (spent, False)
    try:
        engine.release.set()
        *events, comment, _done = stream.read().decode().strip().split("\n\n")
        engine.is_down = False
        assert gateway.ask(fresh()).ancestry == "root"
    finally:
        engine.mount, engine.is_down = None, False
    assert "as a root" in comment
    assert gateway.state(json.loads(events[0].removeprefix("data:"))["id"]).ancestry == "unknown"


def test_a_mount_that_someone_makes_during_a_reply_is_seen(gateway, engine):
    stream = gateway.send(fresh(), {"hold": True}, STREAM).http_response
    engine.mount = {"source": "/theirs.safetensors"}
    try:
        engine.release.set()
        *events, comment, _done = stream.read().decode().strip().split("\n\n")
    finally:
        engine.mount = None
    assert comment.startswith(": x-manifold-warning: The engine has '/theirs.safetensors' mounted")
    assert gateway.state(json.loads(events[0].removeprefix("data:"))["id"]).ancestry == "unknown"


def test_a_timeout_leaves_no_mount(tmp_path):
    with scripted_gateway(tmp_path, timeout=1) as impatient:
        source = impatient.ask(fresh())
        with pytest.raises(openai.InternalServerError, match="in time") as caught:
            impatient.send(fresh(), {"hold": True}, mount=source.id)
        assert (len(impatient.engine.mounts), impatient.engine.mount) == (1, None)
        assert "in time" in impatient.receipt(caught.value.response).reason
