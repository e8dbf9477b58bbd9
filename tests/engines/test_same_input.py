"""Every kind of engine reads the same tokens for a prompt, and ends and samples a reply alike."""

import pytest
from tokenizers import processors

import manifold
from manifold.codecs import wire
from manifold.engines.protocol import Job, SamplingParams
from tests.engines.vllm.support import COMPLETE
from tests.engines.vllm.support import server as server
from tests.engines.vllm.support import tap as tap
from tests.support.engine_server import MODEL
from tests.support.tiny_models import (
    BOS,
    CHAT_TEMPLATE,
    EOS,
    VOCABULARY,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)

HI = tiny_tokenizer().encode("Hi", add_special_tokens=False)
NO_BOS_TEMPLATE = CHAT_TEMPLATE.removeprefix("{{ bos_token }}")


def tokenizer_of(template, *, adds_bos=False, bos_token=None):
    tokenizer = tiny_tokenizer(template)
    if not adds_bos:
        tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    if bos_token:
        tokenizer.add_special_tokens({"bos_token": bos_token})
    return tokenizer


CASES = {
    "llama": (tokenizer_of(CHAT_TEMPLATE, adds_bos=True), "Hi", [BOS]),
    "spelled out": (tokenizer_of(CHAT_TEMPLATE, adds_bos=True), "<s>Hi", [BOS]),
    "only the template writes it": (tokenizer_of(CHAT_TEMPLATE), "Hi", [BOS]),
    "gemma base": (tokenizer_of(None, bos_token="<bos>"), "Hi", [VOCABULARY]),
    "gemma spelled out": (tokenizer_of(CHAT_TEMPLATE, bos_token="<bos>"), "<bos>Hi", [VOCABULARY]),
    "qwen": (tokenizer_of(NO_BOS_TEMPLATE), "Hi", []),
    "smollm2": (tokenizer_of(CHAT_TEMPLATE, bos_token="<|im_start|>"), "Hi", []),
}


@pytest.fixture(scope="module")
def model():
    return tiny_model(vocab_size=VOCABULARY + 1)


def play_vllm(tap, tokenizer, kind):
    """Answer /tokenize as vLLM does, and return the list of the tokens that each request reads."""
    read = []

    def tokenize(body, forward):
        if "prompt" in body:
            add = body["add_special_tokens"]
            return 200, {"tokens": tokenizer.encode(body["prompt"], add_special_tokens=add)}
        if tokenizer.chat_template is None:
            return 400, {}
        return 200, {"tokens": tokenizer.apply_chat_template(body["messages"])["input_ids"]}

    def complete(body, forward):
        prompt = body["prompt"]
        read.append(tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)
        return forward(body | {"prompt": "Hi"})

    tap.plays |= {"/tokenize": tokenize, COMPLETE: complete}
    tap.answer(200, {"data": [{"id": MODEL, "owned_by": "vllm"}]}, "/v1/models")
    if kind == "plain":
        tap.answer(404, {}, wire.DESCRIPTION_ROUTE)
    return read


@pytest.mark.parametrize(("tokenizer", "text", "start"), CASES.values(), ids=CASES)
def test_raw_text_has_one_bos_if_the_model_needs_one(tap, model, tokenizer, text, start):
    job = Job([text], SamplingParams(1))
    assert tiny_engine(model, tokenizer=tokenizer).run(job)[0].prompt_token_ids == start + HI
    for kind in ("per-request", "patched", "plain"):
        read = play_vllm(tap, tokenizer, kind)
        with manifold.VllmEngine(tap.url, tap.captures if kind == "patched" else None) as engine:
            engine.run(job)
        assert read == [start + HI], kind


@pytest.mark.parametrize("case", ["llama", "gemma base", "gemma spelled out"])
def test_a_chat_has_one_bos(model, case):
    tokenizer, _, (bos,) = CASES[case]
    job = Job([[{"role": "user", "content": "Hi"}]], SamplingParams(1))
    tokens = tiny_engine(model, tokenizer=tokenizer).run(job)[0].prompt_token_ids
    assert (tokens[0], tokens.count(bos)) == (bos, 1)


def test_capture_can_use_the_chat_template(cli, local, tap):
    cli("capture", "Hi", "--chat", "--policy", "all", "--name", "Chat", "--engine", tap.url)
    expected = tiny_tokenizer().encode("[user]Hi\n[assistant]")
    assert local.get("Chat").token_ids.tolist() == expected


def test_a_turn_records_every_setting_that_a_checkpoint_could_have_set(local, tap):
    with manifold.VllmEngine(tap.url) as engine:
        run = local.generate(engine, "Hi", max_tokens=2)
    neutral = {"temperature": 0, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    neutral |= {"presence_penalty": 0, "frequency_penalty": 0, "max_tokens": 2}
    assert neutral.items() <= tap.posts(COMPLETE)[0].items()
    assert neutral.items() <= dict(local.turns(run.conversation)[-1].sampling).items()


def test_a_vllm_whose_tokens_cannot_be_checked_warns(local, tap):
    tap.answer(200, {"data": [{"id": MODEL, "owned_by": "vllm"}]}, "/v1/models")
    with manifold.VllmEngine(tap.url) as engine:
        assert "may lack a BOS" in local.generate(engine, "Hi", max_tokens=1).warnings[0]


def test_the_torch_engine_ends_at_every_end_token_of_the_checkpoint_and_takes_no_more_from_it():
    model, job = tiny_model(), Job(["Hi"], SamplingParams(6, 6))
    tokens = tiny_engine(model).run(job)[0].token_ids
    model.generation_config.update(
        eos_token_id=[EOS, tokens[3]], repetition_penalty=9.0, max_new_tokens=1
    )
    (done,) = tiny_engine(model).run(Job(["Hi"], SamplingParams(6)))
    assert (done.token_ids, done.finish_reason) == (tokens[: tokens.index(tokens[3]) + 1], "stop")


def test_a_servers_own_limit_on_a_reply_is_said(local, tap):
    tap.plays[COMPLETE] = lambda body, forward: forward(body | {"max_tokens": 2, "min_tokens": 2})
    with manifold.VllmEngine(tap.url) as engine:
        assert "at 2 of 64 tokens" in local.generate(engine, "Hi").warnings[0]
        assert local.generate(engine, "Hi", max_tokens=2).warnings == []
