"""Compact checkpoints in the torch engine, against one plain pass with its own attention."""

import math
import re
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from manifold import Incompatible, InvalidInput, TooLarge
from manifold.codecs import segments
from manifold.engines.protocol import Job, MountCount, SamplingParams, Write
from manifold.engines.torch import compaction, masked_attention, quantization
from manifold.engines.torch.cache_layout import to_torch
from tests.support.tiny_models import (
    CHAT_TEMPLATE,
    DEPTH,
    VOCABULARY,
    WIDTH,
    assert_close,
    fed_tokens,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)

TEXTS = [
    "My PIN is 4821, and I live in Oslo, by the harbour, with two cats and a parrot.",
    "Noted. The ferry leaves at nine, from the second pier, and takes forty minutes.",
    "Is it cold?",
    "Very.",
    "What is my PIN?",
]
CHAT = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(TEXTS)]
FOUR_TOKENS = SamplingParams(4, 4)
WIDE = {"head_dim": 32}
# The window holds part of the compacted past at the question, and none of it a turn later.
GEMMA4 = {**WIDE, "global_head_dim": 64, "sliding_window": 40}
MODELS = {
    "llama": ("llama", WIDE),
    "llama-eager": ("llama", {**WIDE, "_attn_implementation": "eager"}),
    "gemma2-softcap": ("gemma2", {**WIDE, "sliding_window": 99, "attn_logit_softcapping": 2.0}),
    "gemma4-shared": ("gemma4", GEMMA4),
    "gemma4-unshared": ("gemma4", {**GEMMA4, "sliding_window": 70, "num_kv_shared_layers": 0}),
    "qwen3.5": ("qwen3.5", WIDE),
}


class Rig:
    def __init__(self, model, **options):
        self.model = model
        self.engine = tiny_engine(model, tokenizer=tiny_tokenizer(CHAT_TEMPLATE), **options)
        self.checkpoints = self.engine.capabilities.checkpoints

    def compact(self, history, ratio, chain=(), **settings):
        saved = self.checkpoints.compact(Job([history], resume=chain, **settings), ratio)
        assert saved.follows == 0
        return saved.content

    def ask(self, prompt, chain, **settings):
        return self.engine.run(
            Job([prompt], FOUR_TOKENS, resume=chain, keep_logits=True, **settings)
        )[0]


@cache
def rig_of(name):
    family, changes = MODELS[name]
    return Rig(tiny_model(family, **changes))


def stored_layers(content):
    """By layer, the (keys, values, levels) that a compact segment holds."""
    header, tensors = segments.decode(content)
    found = {}
    for index in {int(name.split(".")[1]) for name in tensors if name.startswith("compact.")}:
        names = (f"compact.{index}.{name}" for name in quantization.QuantizedLayer._fields)
        layer = quantization.QuantizedLayer(*(to_torch(tensors[name].copy()) for name in names))
        window = [rows for name, rows in header.kept_rows.items() if f".{index}." in name]
        tokens = min([header.compaction.tokens, *window])
        found[index] = (*quantization.dequantize(layer, tokens), layer.entry_levels(tokens))
    return found


def masked_pass(model, token_ids, content=None, weights=None):
    """The logits of one pass without a cache, in which later tokens see only what is stored."""
    stored = stored_layers(content) if content else {}
    past = segments.decode(content).header.compaction.tokens if content else 0
    at = torch.arange(len(token_ids))

    def attend(module, query, key, value, _, scaling, sliding_window=None, softcap=None, **__):
        def read(keys, values, hidden):
            group = query.shape[1] // len(keys)
            logits = query[0] @ keys.repeat_interleave(group, 0).mT * scaling
            logits = (logits / softcap).tanh() * softcap if softcap else logits
            outside = (at > at[:, None]) | (at <= at[:, None] - (sliding_window or len(at)))
            hidden = outside | hidden.repeat_interleave(group, 0)[:, None]
            attention = logits.masked_fill(hidden, -math.inf).softmax(-1)
            return attention, attention @ values.repeat_interleave(group, 0)

        keys, values = key[0].clone(), value[0].clone()
        hidden = torch.zeros(keys.shape[:2], dtype=torch.bool)
        attention, output = read(keys, values, hidden)
        if weights is not None:
            weights[module.layer_idx] = attention.unflatten(0, (len(keys), -1))
        if stored:
            # The tiny Gemma 4's last two layers read the keys of its first two.
            own_keys, own_values, levels = (
                stored.get(module.layer_idx) or stored[module.layer_idx - 2]
            )
            own = slice(past - levels.shape[1], past)
            keys[:, own], values[:, own], hidden[:, own] = own_keys, own_values, levels == 0
            output[:, past:] = read(keys, values, hidden)[1][:, past:]
        return output.transpose(0, 1)[None], None

    transformers.AttentionInterface.register("oracle", attend)
    before, model.config._attn_implementation = model.config._attn_implementation, "oracle"
    with torch.no_grad():
        logits = model(torch.tensor([token_ids]), use_cache=False).logits[0]
    model.config._attn_implementation = before
    return logits


def assert_reads(rig, done, content):
    assert done.cache_use.kind == "compact"
    assert_close(done.logits, masked_pass(rig.model, fed_tokens(done), content)[-4:], 1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_compact_checkpoint_is_resumed_extended_folded_and_compacted_again(name, monkeypatch):
    monkeypatch.setattr(masked_attention, "_MOST_WEIGHTS", 20_000)
    rig = rig_of(name)
    root = rig.compact(CHAT[:2], 6)
    dropped = {at: levels == 0 for at, (*_, levels) in stored_layers(root).items()}
    assert any((each[0] != each[1]).any() for each in dropped.values())
    assert_reads(rig, rig.ask(CHAT[:3], [root]), root)

    child = rig.checkpoints.save(Job([CHAT[:4]], resume=[root])).content
    joined = segments.join(segments.decode(root), segments.decode(child)).encode()
    for chain in ([root], [root, child], [joined]):
        done = rig.ask(CHAT, chain)
        assert done.cache_use.reused == segments.decode(chain[-1]).header.end
        assert_reads(rig, done, root)
    assert rig.ask(CHAT, [root, child]).cache_use.read < 30

    again = rig.compact(CHAT[:4], 3, [root, child])
    full = max(dropped, key=lambda at: dropped[at].shape[1])
    levels = stored_layers(again)[full][2]
    assert not levels[:, : dropped[full].shape[1]][dropped[full]].any()
    assert levels[:, dropped[full].shape[1] :].any()
    # Recurrent state has by now read a lossy past, which one pass with one past cannot follow.
    if name != "qwen3.5":
        assert_reads(rig, rig.ask(CHAT, [again]), again)


@pytest.mark.parametrize("name", ["llama", "gemma2-softcap", "gemma4-shared", "qwen3.5"])
def test_scores_are_the_squared_attention_of_each_repeated_chunk(name, monkeypatch):
    monkeypatch.setattr(compaction, "_CHUNK_TOKENS", 120)
    monkeypatch.setattr(masked_attention, "_MOST_WEIGHTS", 20_000)
    rig = rig_of(name)
    with rig.checkpoints.compactor(Job([CHAT[:2]])) as (compactor, use):
        scores = compactor.scores()
    request = [*CHAT[:2], {"role": "user", "content": compaction._INSTRUCTION}]
    ids, past = rig.ask(request, []).prompt_token_ids, use.read
    expected = {at: torch.zeros_like(each.entries) for at, each in scores.items()}
    for chunk in (ids[past - 128 : past], ids[1 : past - 120]):
        masked_pass(rig.model, ids + chunk, weights=(weights := {}))
        for at, each in weights.items():
            total = expected[at if at in expected else at - 2]
            total += each[..., past:, past - total.shape[1] : past].square().sum((1, 2))
    for at, each in scores.items():
        assert_close(each.entries, expected[at], 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_ratio_is_of_a_16_bit_cache_and_counts_every_byte(dtype):
    rig = Rig(tiny_model(**WIDE, dtype=dtype))
    for ratio in (4, 8.5):
        content = rig.compact(CHAT[:4], ratio)
        whole = segments.decode(content).header.end * DEPTH * 2 * (32 + 32) * 2
        assert whole / ratio - 1500 < len(content) <= whole / ratio
    assert np.isfinite(rig.ask(CHAT, [content]).logits).all()


def test_more_bytes_come_closer_to_the_whole_cache():
    rig = rig_of("llama")
    whole = rig.ask(CHAT, []).logits[0]
    first, second, third = (
        np.linalg.norm(rig.ask(CHAT, [rig.compact(CHAT[:4], ratio)]).logits[0] - whole)
        for ratio in (2, 4, 12)
    )
    assert first < second < third
    assert first < 0.1 * np.linalg.norm(whole)


def test_each_level_loses_what_its_bits_must_even_with_outlying_channels():
    generator = torch.Generator().manual_seed(0)
    keys, values = (torch.randn((2, 801, width), generator=generator) for width in (60, 36))
    sizes = torch.ones((2, 60)).index_fill(1, torch.tensor([3]), 100)
    keys = keys * sizes[:, None] + 50
    levels = torch.arange(2 * 801).view(2, 801) % 8
    layer = quantization.quantize(keys, values, levels, 1 / sizes)
    new_keys, new_values = quantization.dequantize(layer, 801)
    assert torch.equal(layer.entry_levels(801), levels)
    for level in range(1, 8):
        key_error = ((new_keys - keys) / sizes[:, None])[levels == level].square().mean()
        value_error = (new_values - values)[levels == level].square().mean()
        # No code does better on a normal variable than 4**-bits.
        assert 1 < key_error * 4 ** (level + 1) < 7
        assert 1 < value_error * 4**level < 7


def test_a_ratio_that_recurrent_state_rules_out_is_refused_with_the_one_that_works():
    rig = rig_of("qwen3.5")
    with pytest.raises(InvalidInput, match="recurrent state that cannot shrink") as caught:
        rig.compact(CHAT[:2], 30)
    most = float(re.search(r"ratio of ([\d.]+) or less", str(caught.value))[1])
    with pytest.raises(InvalidInput, match="out of reach"):
        rig.compact(CHAT[:2], most + 0.02)
    content = rig.compact(CHAT[:2], most)
    exact = segments.decode(rig.checkpoints.save(Job([CHAT[:2]])).content).tensors
    header, tensors = segments.decode(content)
    states = [name for name in exact if name.startswith("state.")]
    assert all(np.array_equal(tensors[name], exact[name]) for name in states)
    whole = header.end * 2 * 2 * 64 * 2 + sum(exact[name].nbytes for name in states)
    assert len(content) <= whole / most


@pytest.mark.parametrize("ratio", [1, 0.125, -8, math.nan, math.inf, "8", None, True])
def test_a_malformed_ratio_is_refused(ratio):
    with pytest.raises(InvalidInput, match="number above 1"):
        rig_of("llama").compact(CHAT[:2], ratio)


def test_what_cannot_be_compacted_is_refused_by_its_cause():
    rig = rig_of("llama")
    with pytest.raises(InvalidInput, match="Use an exact checkpoint"):
        rig.compact("Hi!", 2)
    with pytest.raises(TooLarge, match="needs room"):
        rig.compact("x" * 500, 4)
    with pytest.raises(Incompatible, match="the prompt differs"):
        rig.ask(CHAT[2:], [rig.compact(CHAT[:2], 4)])
    overflowing = Rig(tiny_model(**WIDE, dtype=torch.float16))
    overflowing.model.model.layers[0].mlp.down_proj.weight.data.fill_(6e4)
    with pytest.raises(InvalidInput, match="overflowed"):
        overflowing.compact(CHAT[:2], 4)
    config = transformers.BloomConfig(vocab_size=VOCABULARY, hidden_size=64, n_layer=2, n_head=2)
    old = Rig(transformers.BloomForCausalLM(config))
    with pytest.raises(Incompatible, match="BloomForCausalLM does not use"):
        old.compact(CHAT[:2], 2)
    assert old.model.config._attn_implementation == "eager"


def test_text_near_the_end_of_the_context_is_repeated_in_smaller_chunks():
    rig, text = rig_of("llama"), " ".join(TEXTS * 2)
    root = rig.compact(text, 8)
    assert_reads(rig, rig.ask(text + " Well?", [root]), root)


def test_a_mounted_prefix_is_kept_and_must_be_mounted_again():
    rig = rig_of("llama")
    rows = np.random.default_rng(0).normal(0, 4, (3, WIDTH)).astype(np.float32)
    mounts = {"writes": [Write(rows, 0, "replace", "prefix")]}
    root = rig.compact(CHAT[:2], 10, **mounts)
    assert all(levels[:, 1:4].all() for *_, levels in stored_layers(root).values())
    assert rig.ask(CHAT[:3], [root], **mounts).counts == [MountCount(3)]
    with pytest.raises(Incompatible, match="other prefixes"):
        rig.ask(CHAT[:3], [root])


def test_a_compiled_engine_resumes_a_compact_checkpoint():
    rig = Rig(rig_of("llama").model, compile="eager")
    root = rig.compact(CHAT[:2], 6)
    assert_reads(rig, rig.ask(CHAT[:3], [root]), root)
