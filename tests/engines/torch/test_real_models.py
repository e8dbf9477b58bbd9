"""The in-process engine on real checkpoints, against transformers' own results."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from manifold.engines.protocol import CaptureParams, Job, MountCount, SamplingParams, Write
from manifold.engines.torch import TorchEngine
from tests.support.tiny_models import assert_close, captured, fed_tokens, plain_pass

PROMPTS = ["The capital of France is", "One, two,"]
READ = SamplingParams(max_tokens=0)


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
def real(request):
    """An engine that loaded the model by its hub id, and the model and tokenizer inside it."""
    engine = TorchEngine(request.param, device="cpu")
    assert engine.describe().model == engine.describe().tokenizer == request.param
    return SimpleNamespace(
        engine=engine,
        model=engine._decoder._network,
        tokenizer=engine._decoder.tokenizer,
        last=engine.describe().blocks - 1,
    )


def test_a_batch_gives_what_generate_and_plain_hooks_give(real):
    layers = (-1, 2, real.last)
    completions = real.engine.run(
        Job(PROMPTS, SamplingParams(4), CaptureParams(layers, "all", "both"))
    )
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        inputs = real.tokenizer(prompt, return_tensors="pt")
        settings = transformers.GenerationConfig(max_new_tokens=4, do_sample=False)
        [expected] = real.model.generate(**inputs, generation_config=settings).tolist()
        assert completion.prompt_token_ids + completion.token_ids == expected
        assert prompt + completion.text == real.tokenizer.decode(expected)
        _, residuals = plain_pass(real.model, fed_tokens(completion))
        for layer in layers:
            for actual, row in zip(captured(completion, layer), residuals[layer], strict=True):
                assert_close(actual, row)


def test_the_last_layer_is_taken_before_the_final_norm(real):
    [completion] = real.engine.run(Job(PROMPTS[:1], READ))
    body = real.model.base_model
    with torch.no_grad():
        normed = body(torch.tensor([completion.prompt_token_ids])).last_hidden_state[:, -1]
        assert_close((getattr(body, "norm", None) or body.ln_f)(captured(completion)), normed)
    assert (captured(completion) - normed).norm() > 10


@pytest.mark.parametrize("policy", ["last", "mean"])
def test_left_and_right_padding_give_the_unpadded_result(real, policy, monkeypatch):
    capture = CaptureParams(None, policy, "prompt")
    [alone] = real.engine.run(Job(PROMPTS[1:], READ, capture))
    for side in ("left", "right"):
        monkeypatch.setattr(real.tokenizer, "padding_side", side)
        assert_close(captured(real.engine.run(Job(PROMPTS, READ, capture))[1]), captured(alone))


def test_a_mount_changes_the_first_logits_and_a_reset_restores_every_bit(real):
    def run(*writes):
        return real.engine.run(Job(PROMPTS[:1], SamplingParams(2), None, writes, keep_logits=True))[
            0
        ]

    state = captured(real.engine.run(Job(PROMPTS[1:], READ, CaptureParams((3,))))[0]).numpy()
    before, mounted, after = run(), run(Write(state, 3, alpha=0.5)), run()
    assert mounted.counts == [MountCount(1)]
    assert np.abs(mounted.logits[0] - before.logits[0]).max() > 0.5
    assert after.logits.tobytes() == before.logits.tobytes()


def test_a_prefix_of_embeddings_is_its_text(real):
    text, prompt = "The code word is tangerine.", " The code word is"
    [source] = real.engine.run(Job([text], READ, CaptureParams((-1,), "all", "prompt")))
    prefix = Write(captured(source).numpy(), -1, "replace", "prefix")
    [mounted] = real.engine.run(Job([prompt], READ, None, [prefix], keep_logits=True))
    assert mounted.counts == [MountCount(len(source.prompt_token_ids))]
    assert_close(
        mounted.logits[0], plain_pass(real.model, real.tokenizer.encode(text + prompt))[0][-1]
    )


def test_short_traces_lose_their_sinks_and_a_mean_that_has_one_says_so(real, local):
    middle, texts = real.last // 2, ["Hi there", "Stars collapse into black holes."]
    for run in local.capture(real.engine, texts, [middle, real.last], "all"):
        assert (run.by_layer[middle].sinks, run.by_layer[real.last].sinks) == ([0], [])
    for run in local.capture(real.engine, texts, [middle, real.last], "mean"):
        assert [f"At layer {middle} the mean includes" in each for each in run.warnings] == [True]
    assert local.capture(real.engine, texts[1], real.last, "mean")[0].warnings == []
