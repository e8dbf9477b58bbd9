"""What is recorded of an exchange, and where it goes in the lineage."""

import pytest

from tests.api.gateway.support import assistant, fresh, scripted_gateway, user
from tests.support import until, write_deposit


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with scripted_gateway(tmp_path_factory.mktemp("gateway")) as gateway:
        yield gateway


def after(question, reply="Yes.", then="Go on."):
    return [user(question), assistant(reply), user(then)]


def test_a_repeated_history_continues_its_conversation(gateway):
    system, question = {"role": "system", "content": "Be brief."}, fresh()
    root = gateway.ask([system, user(question)])
    child = gateway.ask([system, *after(question)], "Done.")
    assert (root.ancestry, gateway.parents(child)) == ("root", {root.id: "turn"})
    texts = ["Be brief.", question, "Yes.", "Go on.", "Done."]
    assert [text for _, text in gateway.said(root)] == texts


@pytest.mark.parametrize("then", ["Go on.", "Edited."])
def test_a_regenerated_or_edited_message_branches(gateway, then):
    root = gateway.ask(question := fresh())
    first = gateway.ask(after(question), "One.")
    second = gateway.ask(after(question, then=then), "Two.")
    assert gateway.parents(first) == gateway.parents(second) == {root.id: "turn"}
    assert second.conversation == f"{root.conversation}~2"
    third = gateway.ask([*after(question, then=then), assistant("Two."), user("More.")])
    assert gateway.parents(third) == {second.id: "turn"}


def test_where_two_fit_only_a_declared_parent_chooses(gateway):
    question = fresh()
    twins = [gateway.ask(question), gateway.ask(question)]
    unplaced = gateway.ask(after(question))
    assert (unplaced.ancestry, gateway.parents(unplaced)) == ("unknown", {})
    assert len(gateway.said(unplaced)) == 4
    chosen = gateway.ask(after(question), parent=twins[1].id)
    assert gateway.parents(chosen) == {twins[1].id: "turn"}
    assert chosen.conversation == twins[1].conversation


@pytest.mark.parametrize("change", ["reply", "model", "conversation"])
def test_where_none_fits_there_is_no_edge_and_no_root(gateway, change):
    gateway.ask(question := fresh())
    history = after(question, "Yes!" if change == "reply" else "Yes.")
    extra = {"model": {"options": {"model": "other"}}, "conversation": {"conversation": fresh()}}
    state = gateway.ask(history, **extra.get(change, {}))
    assert (state.ancestry, gateway.parents(state)) == ("unknown", {})
    assert state.model.endswith("other" if change == "model" else "m")


def test_a_trimmed_history_under_a_changing_system_prompt_is_one_conversation(gateway):
    label, history, states = fresh(), [], []
    for now in range(4):
        history.append(user(f"Question {now}?"))
        messages = [{"role": "system", "content": f"It is {now}."}, *history[-3:]]
        states.append(gateway.ask(messages, f"Answer {now}.", conversation=label))
        history.append(assistant(f"Answer {now}."))
    assert gateway.store.lineage.ancestors(states[-1]).states == states[-2::-1]
    assert len(gateway.store.turns(label)) == 12


def test_named_conversations_keep_equal_histories_apart(gateway):
    question, labels = fresh(), [fresh(), fresh()]
    roots = [gateway.ask(question, conversation=label) for label in labels]
    for label, root in zip(labels, roots, strict=True):
        child = gateway.ask(after(question), conversation=label)
        assert (child.conversation, gateway.parents(child)) == (label, {root.id: "turn"})
    anew = gateway.ask(fresh(), conversation=labels[0])
    assert (anew.conversation, anew.ancestry) == (f"{labels[0]}~2", "root")


def test_a_declared_parent_needs_no_history_and_may_come_later(gateway):
    name = fresh()
    child = gateway.ask(fresh(), parent=name)
    assert child.ancestry == "broken"
    parent = gateway.ask(fresh(), name=name)
    assert gateway.parents(child) == {parent.id: "turn"}


@pytest.mark.parametrize("shows_its_passes", [False, True])
def test_an_agents_passes_make_one_reply(gateway, shows_its_passes):
    root, key = gateway.ask(question := fresh()), fresh()
    draft = gateway.ask(after(question), "Draft.", reply=key)
    working = [*after(question), assistant("Draft."), user("Check it.")]
    final = gateway.ask(working, "Final.", reply=key)
    assert gateway.parents(draft) == gateway.parents(final) == {root.id: "turn"}
    history = working if shows_its_passes else after(question)
    following = gateway.ask([*history, assistant("Final."), user("Thanks.")])
    assert gateway.parents(following) == {draft.id: "turn", final.id: "turn"}
    texts = [question, "Yes.", "Go on.", "Draft.", "Check it.", "Final.", "Thanks.", "Yes."]
    assert [text for _, text in gateway.said(root)] == texts


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_and_unknown_fields_pass_untouched(gateway, stream):
    function = {"name": "weather", "arguments": '{"city": "Zürich"}'}
    calls = [{"id": f"call{n}", "type": "function", "function": function} for n in (1, 2)]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    script, question = {"say": None, "calls": calls, "novel": [2**70, "é"]}, user(fresh())
    options = {"tools": tools, "stream": stream}
    reply = gateway.send([question], script, options, conversation=fresh()).parse()

    got = [chunk.to_dict() for chunk in reply] if stream else reply.to_dict()
    assert got == gateway.engine.sent
    heard = gateway.engine.received[-1]
    sent = {"model": "m", "messages": [question], "script": script, **options}
    assert heard["body"] == sent | {"return_token_ids": True}
    assert not [name for name in heard["headers"] if name.startswith("x-manifold")]

    caller = gateway.state((got[0] if stream else got)["id"])
    lines = [f'[tool call call{n}: weather({{"city": "Zürich"}})]' for n in (1, 2)]
    assert gateway.said(caller)[1] == ("assistant", "\n".join(lines))
    assert gateway.store.tokens(caller.conversation, 2).token_ids == [7, 8, 2**24 - 1]
    result = {"role": "tool", "tool_call_id": "call1", "content": "Sunny."}
    child = gateway.ask([question, assistant(None) | {"tool_calls": calls}, result])
    assert gateway.parents(child) == {caller.id: "turn"}


def test_reasoning_and_content_parts_do_not_hinder_a_match(gateway):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    question = user([{"type": "text", "text": fresh()}, image])
    root = gateway.state(gateway.send([question], {"reasoning": "Hmm."}).parse().id)
    assert gateway.said(root)[1:] == [("reasoning", "Hmm."), ("assistant", "Yes.")]
    child = gateway.ask([question, assistant([{"type": "text", "text": "Yes."}]), user("More.")])
    assert gateway.parents(child) == {root.id: "turn"}


def test_a_late_deposit_takes_its_name_and_its_place(gateway):
    source = gateway.ask(fresh())
    question, label, name = fresh(), fresh(), fresh()
    headers = {"conversation": label, "name": name, "mount": source.id}
    late = gateway.send(question, {"late": True}, **headers).parse().id
    following = gateway.send(after(question)).parse().id
    until(lambda: any(s.request_id.startswith(following) for s in gateway.store.states()))
    assert len(gateway.store.turns(label)) == 4
    assert gateway.store.get(following).ancestry == "broken"

    write_deposit(gateway.engine.captures, late)
    state = gateway.state(name)
    assert gateway.parents(state) == {source.id: "mount"}
    assert gateway.parents(gateway.state(following)) == {state.id: "turn"}
    assert len(gateway.store.turns(label)) == 4


def test_a_name_may_be_any_text(gateway):
    assert gateway.ask(fresh(), name="caf%C3%A9 %E6%97%A5").name == "café 日"


@pytest.mark.parametrize(("name", "warning"), [("held", "belongs to"), ("a/b", "cannot be a name")])
def test_a_name_that_cannot_be_given_costs_only_the_name(gateway, name, warning):
    gateway.ask(fresh(), name="held")
    holder = gateway.store.get("held")
    response = gateway.send(fresh(), name=name)
    assert warning in response.headers["x-manifold-warning"]
    assert gateway.state(response.parse().id).name is None
    assert gateway.store.get("held").id == holder.id


@pytest.mark.parametrize("is_overdue", [False, True])
def test_of_two_requests_for_one_name_the_first_gets_it(gateway, monkeypatch, is_overdue):
    name = fresh()
    first = gateway.send(fresh(), {"late": True}, name=name).parse().id
    if is_overdue:
        monkeypatch.setattr("manifold.api.gateway.outbox._OVERDUE_SECONDS", 0)
        until(lambda: not gateway.outbox.has_pending_name(name, None))
    second = gateway.send(fresh(), name=name)
    assert "gets no name" in second.headers["x-manifold-warning"]
    write_deposit(gateway.engine.captures, first)
    assert gateway.state(name).id == gateway.state(first).id


@pytest.mark.slow
def test_behind_a_proxy_that_changes_ids_a_deposit_is_found_or_the_client_told(tmp_path, caplog):
    with scripted_gateway(tmp_path) as gateway:
        source, name, engine = gateway.ask(fresh()), fresh(), gateway.engine
        script = {"proxy": "faithful", "late": True}
        late = gateway.send(fresh(), script, name=name, mount=source.id)
        assert "behind a proxy" in late.headers["x-manifold-warning"]
        assert "behind a proxy" in caplog.text
        sent = engine.received[-1]["id"]
        assert sent == late.headers["x-manifold-request-id"] != late.parse().id
        write_deposit(engine.captures, sent)
        state = gateway.state(name)
        assert (state.id, gateway.parents(state)) == (gateway.state(sent).id, {source.id: "mount"})

        following = gateway.send(text := fresh(), {"proxy": "faithful"})
        assert "x-manifold-warning" not in following.headers
        assert engine.received[-1]["id"].endswith(engine.received[-1]["body"]["request_id"])
        state = gateway.state(following.headers["x-manifold-request-id"])
        assert (state.ancestry, gateway.said(state)[0]) == ("root", ("user", text))
