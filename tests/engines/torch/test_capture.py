"""What the in-process engine captures, against plain hooks on one uncached pass."""

import re
import time

import pytest
import torch

from manifold.codecs import sigcap
from manifold.engines.protocol import CaptureParams, Job, SamplingParams
from tests.support.tiny_models import (
    DEPTH,
    FAMILIES,
    WIDTH,
    assert_close,
    captured,
    fed_tokens,
    plain_pass,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)

PROMPTS = ["Hi", "Longer than the sliding window", "In between"]
EVERY_LAYER = tuple(range(-1, DEPTH))
READ, SIX_TOKENS = SamplingParams(max_tokens=0), SamplingParams(max_tokens=6, min_tokens=6)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def drafts(completion):
    return sigcap.drafts(sigcap.decode(completion.deposit), model="?", layer=None, source=None)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_gives_each_prompt_its_own_trace_and_logits(family):
    model = tiny_model(family)
    job = Job(PROMPTS, SIX_TOKENS, CaptureParams(EVERY_LAYER, "all", "both"), keep_logits=True)
    for completion in tiny_engine(model).run(job):
        logits, residuals = plain_pass(model, fed_tokens(completion))
        assert_close(completion.logits, logits[-6:])
        for layer in EVERY_LAYER:
            assert_close(captured(completion, layer), residuals[layer])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["gpt2", "gemma4", "qwen3.5"])
def test_either_padding_side_gives_the_unpadded_last_and_mean(family, side):
    model = tiny_model(family)
    engine = tiny_engine(model, tokenizer=tiny_tokenizer(padding_side=side))
    masks = []
    model.register_forward_pre_hook(
        lambda _, __, inputs: masks.append(inputs.get("attention_mask")), with_kwargs=True
    )
    lasts = engine.run(Job(PROMPTS, READ, CaptureParams(None, "last", "prompt"), keep_logits=True))
    means = engine.run(Job(PROMPTS, READ, CaptureParams(None, "mean", "prompt")))
    assert not masks[0][:, 0 if side == "left" else -1].all()
    for last, mean in zip(lasts, means, strict=True):
        logits, residuals = plain_pass(model, last.prompt_token_ids)
        assert_close(last.logits, logits[-1:])
        assert_close(captured(last)[0], residuals[DEPTH - 1][-1])
        assert_close(captured(mean)[0], residuals[DEPTH - 1].mean(0))


@pytest.mark.parametrize("policy", ["last", "first", "mean", "all"])
@pytest.mark.parametrize(
    ("span", "positions"), [("prompt", range(-2, 1)), ("reply", range(6)), ("both", range(-2, 6))]
)
def test_a_policy_reduces_its_span(model, policy, span, positions):
    completion = tiny_engine(model).run(
        Job(PROMPTS, SIX_TOKENS, CaptureParams((1,), policy, span))
    )[0]
    logits, residuals = plain_pass(model, fed_tokens(completion))
    rows = residuals[1][[2 + position for position in positions]]  # The prompt is BOS, H, i.
    expected, index = {
        "last": (rows[-1:], positions[-1:]),
        "first": (rows[:1], positions[:1]),
        "mean": (rows.mean(0, keepdim=True), positions[:1]),
        "all": (rows, positions),
    }[policy]
    [draft] = drafts(completion)
    assert (draft.layer, draft.policy) == (1, policy)
    assert draft.payload.positions.tolist() == list(index)
    assert draft.payload.metadata["num_captured_positions"] == str(len(positions))
    assert_close(captured(completion), expected)

    sampled = range(6) if policy in ("mean", "all") else [at for at in index if at >= 0]
    if not sampled:
        assert draft.payload.logits is None
        return
    choice = torch.distributions.Categorical(logits=logits[[2 + at for at in sampled]])
    summaries = torch.stack([choice.entropy(), choice.perplexity(), choice.probs.amax(1)], 1)
    assert draft.payload.logit_positions.tolist() == [[at] for at in sampled]
    torch.testing.assert_close(torch.tensor(draft.payload.logits), summaries, rtol=1e-4, atol=0)


def test_the_default_is_the_last_position_before_the_final_norm(model):
    [completion] = tiny_engine(model).run(Job(["Hi"], SIX_TOKENS, keep_logits=True))
    with torch.no_grad():
        assert_close(model.lm_head(model.model.norm(captured(completion))), completion.logits[-1:])
        assert not torch.allclose(model.model.norm(captured(completion)), captured(completion))


def test_bf16_keeps_its_bits_and_its_mean_is_float32():
    model = tiny_model("gemma3", dtype=torch.bfloat16)
    engine = tiny_engine(model)
    [trace] = engine.run(Job(PROMPTS[1:2], READ, CaptureParams((2,), "all", "prompt")))
    [mean] = engine.run(Job(PROMPTS[1:2], READ, CaptureParams((2,), "mean", "prompt")))
    expected = plain_pass(model, trace.prompt_token_ids)[1][2]
    assert drafts(trace)[0].payload.tensor.tobytes() == expected.view(torch.int16).numpy().tobytes()
    assert torch.equal(captured(mean)[0], expected.double().mean(0).float())


def test_a_deposit_says_what_the_patched_vllm_says(model):
    chat = [{"role": "user", "content": "Hi"}]
    text, reply = tiny_engine(model).run(Job(["Hi", chat], SIX_TOKENS, CaptureParams("all")))
    assert re.fullmatch(r"cmpl-[0-9a-f]{16}-[0-9a-f]{8}", text.request_id)
    assert re.fullmatch(r"chatcmpl-[0-9a-f]{16}-[0-9a-f]{8}", reply.request_id)
    assert [(draft.layer, draft.payload.tensor.shape) for draft in drafts(text)] == [
        (layer, (1, WIDTH)) for layer in range(DEPTH)
    ]
    metadata = sigcap.decode(text.deposit).metadata
    assert float(metadata.pop("created_at")) == pytest.approx(time.time(), abs=60)
    assert metadata == {
        "format": sigcap.FORMAT,
        "engine": "transformers",
        "tier": "residual_raw",
        "token_reduce": "last",
        "span": "reply",
        "layer_step": "1",
        "token_step": "1",
        "model": "tiny/model",
        "session": "",
        "request_id": text.request_id,
        "num_captured_positions": "6",
        "dtypes": "float32",
        "truncated": "false",
    }


def test_the_embedding_is_read_back_as_layer_minus_one(model):
    [completion] = tiny_engine(model).run(Job(["Hi"], READ, CaptureParams((2, -1, 2))))
    assert [draft.layer for draft in drafts(completion)] == [-1, 2]
    embedding = model.model.embed_tokens.weight[completion.prompt_token_ids[-1]]
    assert torch.equal(captured(completion, -1)[0], embedding)
    assert (completion.text, completion.token_ids, completion.sampled) == ("", [], 1)


def test_a_job_without_capture_has_no_deposit(model):
    assert tiny_engine(model).run(Job(["Hi"], READ, None))[0].deposit is None
