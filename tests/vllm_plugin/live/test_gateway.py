"""Memory, resume, receipts and an experiment, on a real model in a real vLLM."""

import json
from contextlib import contextmanager

import pytest

import manifold
from manifold.engines.torch import TorchEngine
from tests.api.gateway.support import assistant, fresh, gateway_to, user
from tests.support.tiny_models import assert_close
from tests.vllm_plugin.live.servers import SMOL, vllm_server, wait_until_nothing_is_held

FACT, QUESTION = "My cat is called Biscuit.", "What is my cat called?"
GREEDY = {"max_tokens": 12, "temperature": 0}
WORDS = ["hamburger", "lantern", "tiger", "window", "garden", "pepper"]
TRIAL = f"""
model = "{SMOL}"
max_tokens = 3
random_seeds = 1
sweep = [{{layer = 2, positions = "prefix"}}]
"""
ITEM = """
[[items]]
source = "Our code word is {0}."
prompt = "The code word is"
target = "{0}"
"""


@contextmanager
def served(folder, **variables):
    with (
        vllm_server(SMOL, "--enforce-eager", "--max-model-len", 2048, **variables) as server,
        gateway_to(str(server.base_url), None, folder, model=SMOL) as gateway,
    ):
        gateway.server = server
        yield gateway


def tell_and_ask(gateway, stream=False):
    """Return the response to the question, in a new chat of the same scope, and its text."""
    options, scope = GREEDY | {"stream": stream}, fresh()
    gateway.send(FACT, None, options, scope=scope).http_response.read()
    response = gateway.send(QUESTION, None, options, scope=scope, recall="auto")
    assert [each["text"] for each in json.loads(response.headers["x-manifold-recalled"])] == [FACT]
    if stream:
        return response, "".join(each.choices[0].delta.content or "" for each in response.parse())
    return response, response.parse().choices[0].message.content


class TestWithThePlugin:
    @pytest.fixture(scope="class")
    @staticmethod
    def gateway(tmp_path_factory):
        with served(tmp_path_factory.mktemp("plugin") / "store") as gateway:
            yield gateway
            wait_until_nothing_is_held(gateway.server)

    @pytest.fixture(scope="class")
    @staticmethod
    def oracle():
        return TorchEngine(SMOL, dtype="float32")

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_fact_comes_back_as_a_state_with_a_receipt(self, gateway, oracle, local, stream):
        response, text = tell_and_ask(gateway, stream)
        assert response.headers["x-manifold-delivered"] == "state" and "Biscuit" in text
        receipt = gateway.receipt(response)
        assert (receipt.verified, receipt.positions) == (True, "prefix")
        [child] = (s for s in map(gateway.store.get, receipt.children) if s.tier != "memory")
        local.generate(oracle, [user(FACT)], **GREEDY)
        run = local.generate(oracle, [user(QUESTION)], recall=True, **GREEDY)
        assert run.text == text
        assert_close(child.tensor, run.states[0].tensor)

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_response_is_recorded_with_its_state(self, gateway, stream):
        asked = {"model": SMOL, "input": "Say hello.", "max_output_tokens": 4, "stream": stream}
        reply = gateway.client.responses.create(**asked)
        reply = list(reply)[-1].response if stream else reply
        assert gateway.said(gateway.state(reply.id))[-1] == ("assistant", reply.output_text)

    def test_resume_goes_on_from_before_a_mistake(self, gateway, oracle, local):
        headers = {"scope": fresh(), "recall": "auto"}
        told, asked = user("My locker number is 42."), user("What is my locker number?")
        before = gateway.send([told], None, GREEDY, **headers).parse()
        gateway.send("My locker number is 99 now.", None, GREEDY, resume=before.id, **headers)
        reply = gateway.send([asked], None, GREEDY, resume=before.id, **headers).parse()
        history = [told, assistant(before.choices[0].message.content), asked]
        run, state = local.generate(oracle, history, **GREEDY), gateway.state(reply.id)
        assert reply.choices[0].message.content == run.text
        assert_close(state.tensor, run.states[0].tensor)
        assert gateway.state(before.id).id in gateway.parents(state)

    def test_an_experiment_finds_that_a_prefix_carries_its_word(self, gateway, local, tmp_path):
        (file := tmp_path / "trial.toml").write_text(TRIAL + "".join(map(ITEM.format, WORDS)))
        with manifold.VllmEngine(str(gateway.server.base_url)) as engine:
            verdicts = manifold.experiments.run(local, file, engine).verdicts
        assert verdicts.applied and verdicts.changed and verdicts.specific


def test_without_the_plugin_a_fact_comes_back_as_text(tmp_path):
    with served(tmp_path / "store", VLLM_PLUGINS="") as gateway:
        response, text = tell_and_ask(gateway)
        assert response.headers["x-manifold-delivered"] == "text" and "Biscuit" in text
        gateway.wait_until_recorded()
        assert len(gateway.store.conversations()) == 2 and not list(gateway.store.states())
