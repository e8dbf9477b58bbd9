"""Prompts, sampling, stopping and streaming in the in-process engine."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from manifold import InvalidInput, TooLarge
from manifold.engines.protocol import CaptureParams, Job, MountCount, SamplingParams, Write
from tests.support.tiny_models import (
    BOS,
    CHAT_TEMPLATE,
    CONTEXT,
    EOS,
    VOCABULARY,
    WIDTH,
    assert_close,
    captured,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)

TOKENIZER = tiny_tokenizer()
READ = SamplingParams(max_tokens=0)
CHAT = [
    {"role": "system", "content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]},
    {"role": "assistant", "content": None},
    {"role": "user", "content": "Hi"},
]


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def engine(model):
    return tiny_engine(model)


@contextmanager
def saying(model, script):
    """Have the model favour these tokens, one a pass, and then EOS."""
    is_text = isinstance(script, str)
    tokens = iter(TOKENIZER.encode(script, add_special_tokens=False) if is_text else script)

    def favour(_, __, logits):
        logits[..., next(tokens, EOS)] += 100

    with model.lm_head.register_forward_hook(favour):
        yield


@pytest.mark.parametrize(
    ("script", "sampling", "pieces", "reason", "sampled"),
    [
        ("a€😀", SamplingParams(), ["a", "€", "😀"], "stop", 9),
        ("a€", SamplingParams(3), ["a", "\ufffd"], "length", 3),
        ("a<b<e>c", SamplingParams(stop=("<e>",)), ["a", "<b"], "stop", 6),
        ("aaab", SamplingParams(stop=("aab",)), ["a"], "stop", 4),
        ("xabc", SamplingParams(stop=("bc", "abc")), ["x"], "stop", 4),
        ("a<e", SamplingParams(stop=("<e>",)), ["a", "<e"], "stop", 4),
        ("ab", SamplingParams(2, stop=("b",)), ["a"], "stop", 2),
        (".a.b", SamplingParams(min_tokens=2, stop=(".",)), [".a"], "stop", 3),
        ("a", READ, [], "length", 1),
    ],
)
def test_a_stream_holds_back_half_characters_and_stops(
    model, engine, script, sampling, pieces, reason, sampled
):
    with saying(model, script):
        *streamed, last = engine.stream(Job(["Hi"], sampling), "mine")
    with saying(model, script):
        [whole] = engine.run(Job(["Hi"], sampling))
    assert (streamed, last.request_id) == (pieces, "mine")
    for each in (last, whole):
        assert (each.text, each.finish_reason, each.sampled) == ("".join(pieces), reason, sampled)


def test_a_reply_keeps_the_spaces_that_sentencepiece_drops_at_a_start(model):
    core = Tokenizer(models.WordLevel({"?": 0, "<s>": 1, "</s>": 2, "▁a": 3, "▁b": 4}, "?"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    engine = tiny_engine(model, tokenizer=tokenizer)
    with saying(model, [4, BOS, 3]):
        assert engine.run(Job(["a"]))[0].text == " b a"


def test_min_tokens_holds_off_the_end(model, engine):
    with saying(model, ""):
        [completion] = engine.run(Job(["Hi"], SamplingParams(min_tokens=3), keep_logits=True))
    assert completion.token_ids.index(EOS) == 3
    assert completion.logits.argmax(1).tolist() == [EOS] * 4


def test_a_cancelled_stream_still_gives_its_deposit_and_counts(model, engine):
    job = Job(
        ["Hi"], capture=CaptureParams(policy="all"), writes=[Write(np.ones(WIDTH), 1, "add", "all")]
    )
    with saying(model, "abcdef"):
        *pieces, last = engine.stream(job, "mine", cancelled=iter([False, False, True]).__next__)
    assert (pieces, last.text, last.finish_reason) == (["a", "b", "c"], "abc", "abort")
    assert (last.counts, len(captured(last))) == ([MountCount(3)], 3)


def test_a_closed_stream_frees_the_engine(engine):
    job = Job(["Hi"], SamplingParams(8))
    [before] = engine.run(job)
    stream = engine.stream(Job(["Hi"], writes=[Write(np.ones(WIDTH), 1, "add", "all")]), "mine")
    next(stream)
    stream.close()
    assert torch.equal(captured(engine.run(job)[0]), captured(before))


def test_a_seed_fixes_a_reply_whatever_its_batch(engine):
    def reply(prompts, seed):
        job = Job(prompts, SamplingParams(8, 8, temperature=1, seed=seed), None)
        return engine.run(job)[-1].token_ids

    assert reply(["Hi"], 1) == reply(["Some other prompt", "Hi"], 1) != reply(["Hi"], 2)
    assert reply(["Hi"], None) != reply(["Hi"], None)


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.5, 0.3, 0.2]), (1, 0.7, [0.625, 0.375, 0]), (0.5, 1, [0.658, 0.237, 0.105])],
)
def test_samples_follow_temperature_and_top_p(model, temperature, top_p, expected):
    chances = torch.zeros(VOCABULARY)
    chances[[30, 10, 20]] = torch.tensor([0.5, 0.3, 0.2])
    engine = tiny_engine(model, batch_size=500)
    job = Job(["a"] * 500, SamplingParams(8, temperature=temperature, top_p=top_p), None)
    with model.lm_head.register_forward_hook(lambda _, __, out: chances.log().expand_as(out)):
        tokens = np.array([completion.token_ids for completion in engine.run(job)])
    shares = [np.mean(tokens == token) for token in (30, 10, 20)]
    assert shares == pytest.approx(expected, abs=0.045)  # Over five standard deviations.
    assert len(np.unique(tokens)) == np.count_nonzero(expected)


def test_completions_come_in_the_order_of_their_prompts(model):
    prompts = ["b" * length for length in (2, 9, 1, 5, 7)]
    completions = tiny_engine(model, batch_size=2).run(Job(prompts, READ))
    assert [each.prompt_token_ids for each in completions] == TOKENIZER(prompts).input_ids
    assert tiny_engine(model).run(Job([])) == []


def test_a_reply_ends_with_the_context_while_its_batch_goes_on():
    engine, sampling = tiny_engine(tiny_model("gpt2", n_positions=16)), SamplingParams(8, 8)
    full, free = engine.run(Job(["a" * 13, "Hi"], sampling))
    assert (full.sampled, full.finish_reason, free.sampled, free.warnings) == (3, "length", 8, [])
    assert "context of 16 tokens" in full.warnings[0]
    assert_close(captured(free), captured(engine.run(Job(["Hi"], sampling))[0]))


def test_a_chat_uses_the_template_and_has_one_bos(model):
    engine = tiny_engine(model, tokenizer=tiny_tokenizer(CHAT_TEMPLATE))
    prompt = TOKENIZER.decode(engine.run(Job([CHAT], READ))[0].prompt_token_ids)
    assert prompt == "<s>[system]A\nB\n[assistant]\n[user]Hi\n[assistant]"


def test_a_chat_without_a_template_stops_at_the_next_user(model, engine):
    with saying(model, " Yes\nUser: No"):
        chat, text = engine.run(Job([CHAT, "Hi"]))
    prompt = TOKENIZER.decode(chat.prompt_token_ids)
    assert prompt == "<s>System: A\nB\nAssistant: \nUser: Hi\nAssistant:"
    assert (chat.text, text.text) == (" Yes", " Yes\nUser: No")


def test_a_templates_refusal_is_passed_on(model):
    tokenizer = tiny_tokenizer("{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(InvalidInput, match="Roles must alternate"):
        tiny_engine(model, tokenizer=tokenizer).run(Job([CHAT]))


@pytest.mark.parametrize(
    ("job", "error", "message"),
    [
        (Job([""]), InvalidInput, "The prompt is empty"),
        (Job(["a" * CONTEXT]), TooLarge, "513 tokens, and tiny/model reads at most 512"),
        (Job(["\ud800"]), InvalidInput, "broken character"),
        (Job("Hi"), InvalidInput, "a list of prompts"),
        (Job(["Hi", "Ho"]), InvalidInput, "one prompt, and this job has 2"),
        (Job([[]]), InvalidInput, "text or a list of chat messages"),
        (Job([["Hi"]]), InvalidInput, "Message 1 is 'Hi'"),
        (Job([[{"content": "Hi"}]]), InvalidInput, "Message 1's role"),
        (Job([[{"role": "user", "content": [{"type": "image_url"}]}]]), InvalidInput, "only text"),
        (Job(["Hi"], SamplingParams(-1)), InvalidInput, "max_tokens"),
        (Job(["Hi"], SamplingParams(2, 3)), InvalidInput, "min_tokens .* 0 to 2"),
        (Job(["Hi"], SamplingParams(temperature=-1)), InvalidInput, "temperature"),
        (Job(["Hi"], SamplingParams(top_p=0)), InvalidInput, "top_p"),
        (Job(["Hi"], SamplingParams(seed=0.5)), InvalidInput, "seed"),
        (Job(["Hi"], SamplingParams(stop=("",))), InvalidInput, "none of them empty"),
        (Job(["Hi"], capture=CaptureParams((4,))), InvalidInput, "from -1 to 3, not 4"),
        (Job(["Hi"], capture=CaptureParams(())), InvalidInput, "'all' or some numbers"),
        (Job(["Hi"], capture=CaptureParams(policy="max")), InvalidInput, "last, first, mean, all"),
        (Job(["Hi"], capture=CaptureParams(span="all")), InvalidInput, "prompt, reply, both"),
    ],
)
def test_a_bad_job_is_refused_before_its_stream_starts(engine, job, error, message):
    with pytest.raises(error, match=message):
        engine.stream(job, "mine")


def test_a_trace_that_no_store_would_read_is_refused():
    engine = tiny_engine(tiny_model(max_position_embeddings=10**8))
    with pytest.raises(TooLarge, match="could take 6,400,065,536 bytes"):
        engine.stream(Job(["Hi"], SamplingParams(10**7), CaptureParams("all", "all")), "mine")
