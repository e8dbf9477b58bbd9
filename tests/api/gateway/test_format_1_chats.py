"""Conversations that an earlier release rendered in another way still continue."""

import shutil
from pathlib import Path

import pytest

import manifold
from manifold.engines.protocol import Completion, ModelCard
from tests.api.gateway.format_1_chats import CHATS, history
from tests.api.gateway.support import fresh, scripted_gateway, user

ARCHIVE = Path(__file__).with_name("format-1-chats.tar.xz")
LATER = {"role": "system", "content": "It is dusk."}
FORMS = {
    "verbatim": lambda messages: messages,
    "under another system prompt": lambda messages: [LATER, *messages[1:]],
    "with a line break after each reply": lambda messages: [
        each | {"content": f"{each['content']}\n"}
        if each["role"] == "assistant" and isinstance(each["content"], str)
        else each
        for each in messages
    ],
    "trimmed": lambda messages: [LATER, *messages[-2:]],
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    shutil.unpack_archive(ARCHIVE, folder := tmp_path_factory.mktemp("chats"), filter="data")
    with scripted_gateway(folder) as gateway:
        yield gateway


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CHATS)
def test_it_continues_through_the_gateway(gateway, name, form):
    messages = [*FORMS[form](history(name)), user(f"And {form}?")]
    state = gateway.ask(messages, conversation=name)
    assert gateway.store.get(f"{name} {len(CHATS[name])}").id in gateway.parents(state)
    following = [*messages, {"role": "assistant", "content": "Yes."}, user("More.")]
    assert gateway.parents(gateway.ask(following)) == {state.id: "turn"}


def test_its_passes_are_bound_to_what_they_saw(gateway):
    draft, final = (gateway.store.get(f"passes {number}").id for number in (1, 2))
    for word, states in [("rough", {draft, final}), ("smooth", {final})]:
        assert {state.id for state in gateway.store.search_text(word)[0].states} == states


class Engine:
    """Takes any message, as an engine that can see images would."""

    def describe(self):
        return ModelCard("org/m", "toy")

    def run(self, job):
        (self.prompt,) = job.prompts
        return [Completion(fresh(), "Fine.")]


def test_it_continues_through_generate(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    with manifold.open(tmp_path / "store") as store:
        for name in CHATS:
            run = store.generate(engine := Engine(), [LATER, *history(name)[1:], user("And?")])
            assert run.conversation == name
            store.generate(engine, "More?", conversation=name)
            roles = [message["role"] for message in engine.prompt]
            assert (engine.prompt[0], roles.count("system")) == (LATER, 1)
            assert len(roles) == len(history(name)) + 3
        assert store.verify().is_sound
