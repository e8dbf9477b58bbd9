"""The gateway between the official client and a real forward pass."""

import httpx
import numpy as np
import pytest
import safetensors.numpy

from tests.api.gateway.support import assistant, client_of, fresh, gateway_to, user
from tests.support import ids
from tests.support.engine_server import MODEL, engine_server
from tests.support.tiny_models import tiny_tokenizer

GREEDY = {"max_tokens": 6, "temperature": 0}

# The client marks /v1/completions so, and vLLM still serves it.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    captures, root = tmp_path_factory.mktemp("captures"), tmp_path_factory.mktemp("store")
    with (
        engine_server(captures) as url,
        gateway_to(url, captures, root, model=MODEL) as gateway,
        client_of(url) as gateway.direct,
    ):
        gateway.captures, gateway.engine_url = captures, url
        yield gateway


def complete(client, kind, text, **options):
    """The reply's documents: one, or a stream's chunks."""
    if kind == "chat":
        reply = client.chat.completions.create(model=MODEL, messages=[user(text)], **options)
    else:
        reply = client.completions.create(model=MODEL, prompt=text, **options)
    return [each.to_dict() for each in (reply if options.get("stream") else [reply])]


def choices_of(documents):
    return [choice for document in documents for choice in document["choices"]]


def text_of(choice):
    return (choice.get("message") or choice.get("delta") or {}).get("content") or choice.get(
        "text", ""
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["chat", "text"])
def test_an_exchange_becomes_turns_tokens_propositions_and_a_state(gateway, kind, stream):
    text, options = "The lighthouse is painted red.", GREEDY | {"stream": stream}
    through = complete(gateway.client, kind, text, **options)
    direct = complete(gateway.direct, kind, text, **options)
    unstamped = {"id": None, "created": None}
    assert [each | unstamped for each in through] == [each | unstamped for each in direct]

    state = gateway.state(through[0]["id"])
    reply = "".join(map(text_of, choices_of(direct)))
    assert gateway.said(state) == [("user", text), ("assistant", reply)]
    assert state.ancestry == "root"
    (deposit,) = gateway.captures.glob(f"*{through[0]['id']}*")
    np.testing.assert_array_equal(state.tensor, safetensors.numpy.load_file(deposit)["residual"])

    (told,) = complete(gateway.direct, kind, text, **GREEDY, extra_body={"return_token_ids": True})
    (choice,) = told["choices"]
    stored = [gateway.store.tokens(state.conversation, turn).token_ids for turn in (1, 2)]
    assert stored == [(told | choice)["prompt_token_ids"], choice["token_ids"]]
    (claim,) = [p for p in gateway.store.propositions(state.conversation) if p.position == 1]
    assert "lighthouse" in claim.text
    assert claim.states == [state.id]


def test_a_client_that_asks_for_token_ids_gets_them(gateway):
    (reply,) = complete(
        gateway.client, "chat", "Hi.", **GREEDY, extra_body={"return_token_ids": True}
    )
    stored = gateway.store.tokens(gateway.state(reply["id"]).conversation, 2)
    assert stored.token_ids == reply["choices"][0]["token_ids"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prefilled_reply_is_a_root_that_reads_whole(gateway, stream):
    question, start = user(f"Which colour, {stream}?"), "The colour is"
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    reply = gateway.client.chat.completions.create(
        model=MODEL,
        messages=[question, assistant(start)],
        stream=stream,
        extra_body=flags,
        **GREEDY,
    )
    documents = [each.to_dict() for each in (reply if stream else [reply])]
    parts = [choice.get("message") or choice["delta"] for choice in choices_of(documents)]
    whole = start + "".join(part.get("content") or "" for part in parts)
    following = gateway.send([question, assistant(whole), user("Sure?")], None, GREEDY)
    first, second = gateway.state(documents[0]["id"]), gateway.state(following.parse().id)
    assert (first.ancestry, gateway.parents(second)) == ("root", {first.id: "turn"})
    assert gateway.said(first)[:2] == [("user", question["content"]), ("assistant", whole)]
    read = tiny_tokenizer().decode(gateway.store.tokens(first.conversation, 1).token_ids)
    assert read.endswith("?\n[assistant]The colour is")


def test_five_turns_then_ten_under_a_mount(gateway):
    history = []

    def turn(**headers):
        history.append(user(str(len(history) // 2)))
        response = gateway.send(
            history, None, GREEDY | {"max_tokens": 3}, conversation="pilot", **headers
        )
        history.append(assistant(response.parse().choices[0].message.content))
        return response

    def control():
        return gateway.state(gateway.send("Control.", options=GREEDY).parse().id).tensor

    before = control()
    responses = [turn() for _ in range(4)] + [turn(name="anchor")]
    settings = {"mode": "add", "positions": "first", "alpha": 0.5}
    responses += [turn(mount="anchor", **settings) for _ in range(10)]

    states = [gateway.state(response.parse().id) for response in responses]
    anchor, children = gateway.store.get("anchor"), states[5:]
    assert anchor.id == states[4].id
    receipts = gateway.store.receipts("anchor")
    assert [(r.verified, r.expected, r.counted) for r in receipts] == [(True, 1, 1)] * 10
    assert {(r.mode, r.positions, r.alpha) for r in receipts} == {tuple(settings.values())}
    assert [r.children for r in receipts] == [[child.id] for child in children]
    lineage = gateway.store.lineage
    assert set(ids(lineage.descendants(anchor, ["mount"]).states)) == set(ids(children))
    walk = lineage.ancestors(states[-1], ["turn"])
    assert ids(walk.states) == ids(states[-2::-1])
    assert walk.complete
    assert len(gateway.store.turns("pilot")) == 30

    assert httpx.get(f"{gateway.engine_url}/signals/injection").json()["enabled"] is False
    assert control().tobytes() == before.tobytes()


@pytest.mark.parametrize("stream", [False, True])
def test_a_mount_on_all_positions_is_counted_and_reaches_the_model(gateway, stream):
    source = gateway.state(gateway.send("Source.", options=GREEDY).parse().id)
    options = GREEDY | {"stream": stream}
    response = gateway.send(
        "Other.", None, options, mount=source.id, positions="all", mode="replace"
    )
    if stream:
        list(response.parse())
    receipt = gateway.receipt(response)
    child = gateway.state(receipt.children[0])
    tokens = gateway.store.tokens(child.conversation, 2).token_ids
    assert (receipt.verified, receipt.counted) == (True, len(tokens))
    np.testing.assert_array_equal(child.tensor, source.tensor)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("kind", "prompt"), [("chat", "A"), ("text", "A"), ("text", ["A", "B"])])
def test_each_choice_is_an_exchange_of_its_own(gateway, kind, prompt, stream):
    source = gateway.state(gateway.send("Source.", options=GREEDY).parse().id)
    name = f"choice {kind} {len(prompt)} {stream}"
    headers = {"X-Manifold-Mount": source.id, "X-Manifold-Name": name}
    options = {"n": 2, "max_tokens": 6, "seed": 1, "stream": stream, "extra_headers": headers}
    choices = choices_of(complete(gateway.client, kind, prompt, **options))
    gateway.wait_until_recorded()

    receipt = gateway.store.receipts(source)[-1]
    assert (receipt.verified, receipt.counted) == (True, 2 * len(prompt))
    assert len(set(receipt.children)) == 2 * len(prompt)
    assert gateway.store.get(name).id == receipt.children[0]
    for index, child in enumerate(map(gateway.store.get, receipt.children)):
        reply = "".join(text_of(choice) for choice in choices if choice["index"] == index)
        assert gateway.said(child) == [("user", prompt[index // 2]), ("assistant", reply)]
        assert gateway.parents(child) == {source.id: "mount"}


@pytest.mark.parametrize("positions", ["first", "all"])
def test_a_hang_up_is_counted_once_the_engine_has_stopped(gateway, positions):
    source = gateway.state(gateway.send("Source.", options=GREEDY).parse().id)
    options = {"max_tokens": 300, "stream": True}
    response = gateway.client.chat.completions.with_raw_response.create(
        model=MODEL,
        messages=[user("Go.")],
        extra_headers={"X-Manifold-Mount": source.id, "X-Manifold-Positions": positions},
        extra_body={"min_tokens": 300},
        **options,
    )
    with response.parse() as stream:
        next(stream)
    gateway.send("Next.", options=GREEDY)  # It waits for the mount's end.
    receipt = gateway.receipt(response)
    assert receipt.verified, receipt.reason
    assert gateway.parents(gateway.state(receipt.children[0])) == {source.id: "mount"}


@pytest.mark.parametrize(("kind", "n"), [("chat", 1), ("text", 1), ("text", 2)])
def test_a_repeated_request_id_costs_no_lineage(gateway, kind, n):
    source = gateway.state(gateway.send("Source.", options=GREEDY).parse().id)
    same, texts = {"X-Request-Id": fresh()}, [fresh() for _ in range(3)]
    for text, wish in zip(texts, ["Mount", "Conversation", "Mount"], strict=True):
        headers = same | {f"X-Manifold-{wish}": source.id, "X-Manifold-Name": text}
        complete(gateway.client, kind, text, **GREEDY, n=n, extra_headers=headers)
    states = [gateway.state(text) for text in texts]
    assert [gateway.said(state)[0][1] for state in states] == texts
    assert [state.ancestry for state in states] == ["recorded", "root", "recorded"]
    receipts = gateway.store.receipts(source)[-2:]
    assert [(r.children[0], len(r.children)) for r in receipts] == [(s.id, n) for s in states[::2]]


def test_a_stream_records_its_sampling_settings(gateway):
    given = {"temperature": 0.7, "top_p": 0.9, "seed": 3, "max_tokens": 2}
    extra = {"min_tokens": 2, "top_k": "many"}
    chunks = complete(
        gateway.client, "chat", "Hi.", stop="??", stream=True, extra_body=extra, **given
    )
    reply = gateway.store.turns(gateway.state(chunks[0]["id"]).conversation)[-1]
    assert reply.sampling.model_dump(exclude_none=True) == given | {"stop": ["??"], "min_tokens": 2}
    assert reply.finish_reason == "length"
