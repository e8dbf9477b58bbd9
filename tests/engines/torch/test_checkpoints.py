"""Exact checkpoints in the torch engine, against a plain pass over the whole conversation."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from manifold import Incompatible, InvalidInput
from manifold.codecs import segments, sigcap, wire
from manifold.engines.protocol import (
    AdapterWrite,
    CaptureParams,
    Job,
    MemoryParams,
    MountCount,
    SamplingParams,
    TracedText,
    Write,
)
from manifold.engines.torch import reprojection
from manifold.schemas.adapters import AdapterWeights
from tests.support.tiny_models import (
    CHAT_TEMPLATE,
    DEPTH,
    VOCABULARY,
    WIDTH,
    assert_close,
    captured,
    fed_tokens,
    plain_pass,
    save_tiny_lora,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)

TEXTS = ["My PIN is 4821.", "Noted.", "I live in Oslo.", "Cold!", "Yes.", "Ok.", "What is my PIN?"]
CHAT = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(TEXTS)]
THINKING_TEMPLATE = CHAT_TEMPLATE.replace("[assistant]", "[assistant]<think></think>")
"""As with Qwen's, a turn that is past loses what stood before its reply."""
FOUR_TOKENS = SamplingParams(4, 4)
ROWS = np.random.default_rng(0).normal(0, 4, (3, WIDTH)).astype(np.float32)
PREFIX = Write(ROWS, 0, "replace", "prefix")
ADAPTER = AdapterWrite(
    "keys",
    "0" * 32,
    AdapterWeights(ROWS / 20, ROWS.T / 20, ROWS[0] / 20),
    1,
    "model.layers.1.self_attn.k_proj",
)
MANY_HEADS = {"num_key_value_heads": 4}
MODELS = {
    "llama": ("llama", {}, {"keys", "values"}),
    "llama-many-heads": ("llama", MANY_HEADS, {"residuals"}),
    "gpt2": ("gpt2", {}, {"residuals"}),
    "gptj": ("gptj", {}, {"residuals"}),
    "gemma3-vision": ("gemma3-vision", {}, {"keys", "values"}),
    "gemma4": ("gemma4", {}, {"keys", "values"}),
    "gemma4-many-heads": ("gemma4", {**MANY_HEADS, "sliding_window": 50}, {"residuals"}),
    # As in Gemma 4 31B, the windows are wider than the residuals, and the full layers are not.
    "gemma4-both": (
        "gemma4",
        {**MANY_HEADS, "global_head_dim": 4, "num_kv_shared_layers": 0},
        {"residuals", "keys", "values"},
    ),
    "qwen3.5": ("qwen3.5", {}, {"keys", "values", "conv", "recurrent"}),
    "qwen3.5-many-heads": ("qwen3.5", MANY_HEADS, {"residuals", "conv", "recurrent"}),
}
THREE_KINDS = ["llama", "gemma4", "qwen3.5"]


class Rig:
    """An engine, with the tokens that its model has really read."""

    def __init__(self, model, template=THINKING_TEMPLATE, **options):
        self.model = model
        self.engine = tiny_engine(model, tokenizer=tiny_tokenizer(template), **options)
        self.checkpoints = self.engine.capabilities.checkpoints

    def save(self, history, chain=(), draft=None, **settings):
        saved = self.checkpoints.save(Job([history], resume=chain, **settings), draft)
        self.use = saved.use
        return [*chain[: saved.follows], saved.content]

    def chain(self, **settings):
        """A checkpoint after each of the three replies."""
        chain = []
        for end in (2, 4, 6):
            chain = self.save(CHAT[:end], chain, **settings)
        return chain

    def run(self, chain, prompt=CHAT, **settings):
        job = Job([prompt], FOUR_TOKENS, resume=chain, keep_logits=True)
        return self.engine.run(replace(job, **settings))[0]

    def resumed(self, chain, prompt=CHAT, **settings):
        """Resume, and check the answer against the plain model's, or under mounts a replay's."""
        done = self.run(chain, prompt, **settings)
        if settings.keys() & {"writes", "adapters"}:
            expected = torch.tensor(self.run((), prompt, **settings).logits)
        else:
            expected = plain_pass(self.model, fed_tokens(done))[0][-4:]
        assert_close(done.logits, expected)
        return done


@cache
def rig_of(name):
    family, changes, _ = MODELS[name]
    return Rig(tiny_model(family, **changes))


@cache
def chain_of(name):
    return rig_of(name).chain()


def ends(chain):
    return [segments.decode(each).header.end for each in chain]


def fold(parent, child):
    return segments.join(segments.decode(parent), segments.decode(child)).encode()


@pytest.mark.parametrize("name", MODELS)
def test_a_resumed_reply_is_the_replays_and_only_new_tokens_are_read(name, monkeypatch):
    monkeypatch.setattr(reprojection, "_TOKENS_AT_ONCE", 40)
    rig, chain, read = rig_of(name), chain_of(name), []
    [*_, last_mlp] = (part for path, part in rig.model.named_modules() if path.endswith(".mlp"))
    with last_mlp.register_forward_hook(lambda _, given, __: read.append(given[0].shape[1])):
        done = rig.run([bytearray(each) for each in chain])

    assert done.token_ids == rig.run(()).token_ids
    assert_close(done.logits, plain_pass(rig.model, fed_tokens(done))[0][-4:])
    use = done.cache_use
    assert (use.kind, use.reason, use.reused) == ("checkpoint", None, ends(chain)[-1])
    assert read == [use.read, 1, 1, 1]
    assert use.read == len("]What is my PIN?\n[assistant]<think></think>")
    kinds = {name.split(".")[-1] for name in segments.decode(chain[0]).tensors}
    assert kinds == MODELS[name][2] | {"tokens"}


@pytest.mark.parametrize("family", THREE_KINDS)
def test_a_few_new_tokens_attend_without_a_copy_of_the_cache_for_each_head(family, monkeypatch):
    rig, chain = rig_of(family), chain_of(family)
    monkeypatch.delattr("transformers.integrations.sdpa_attention.repeat_kv")
    done = rig.run(chain, [*CHAT[:6], {"role": "user", "content": "?"}], sampling=SamplingParams(1))
    monkeypatch.undo()
    assert_close(done.logits, plain_pass(rig.model, fed_tokens(done))[0][-1:])
    assert rig.model.config._attn_implementation == "sdpa"


def test_a_segment_holds_only_its_own_tokens_and_a_window_only_its_last():
    parts = [segments.decode(each) for each in chain_of("gemma4")]
    assert [each.header.start for each in parts] == [0, *ends(chain_of("gemma4"))[:-1]]
    for header, tensors in parts:
        rows = {name: each.shape[-2] for name, each in tensors.items() if name.endswith("keys")}
        assert rows == {"rows.0.keys": 5, "rows.1.keys": header.end - header.start}


@pytest.mark.parametrize("name", [*THREE_KINDS, "gemma4-many-heads"])
def test_a_parent_folds_into_its_child(name):
    rig, (first, second, third) = rig_of(name), chain_of(name)
    whole = fold(first, fold(second, third))
    for chain in ([fold(first, second), third], [whole]):
        assert rig.resumed(chain).cache_use.reused == ends([third])[0]
    assert len(whole) == len(rig.save(CHAT[:6])[0])
    with pytest.raises(InvalidInput, match="its own parent"):
        fold(first, third)


@pytest.mark.parametrize(
    ("name", "is_cut"),
    [("llama", True), ("gemma4-many-heads", True), ("gemma4", False), ("qwen3.5", False)],
)
def test_an_edited_turn_reuses_the_longest_start_to_which_the_cache_can_be_cut(name, is_cut):
    rig, chain = rig_of(name), chain_of(name)
    edited = [*CHAT[:2], {"role": "user", "content": "I live in Rome."}, *CHAT[3:]]
    use = rig.resumed(chain, edited).cache_use
    assert use.reused == ends(chain)[0] + is_cut * len("]I live in ")
    assert "the prompt differs" in use.reason

    branch = rig.save(edited[:6], chain)
    folded = [*branch[:-2], fold(*branch[-2:])]
    assert rig.resumed(folded, edited).cache_use.reused == ends(chain)[-1]
    assert "Oslo" not in rig.engine._decoder.tokenizer.decode(
        segments.decode(folded[-1]).tensors["tokens"]
    )


def test_saving_again_adds_nothing_and_never_rests_on_later_turns():
    rig, chain = rig_of("llama"), chain_of("llama")
    assert rig.save(CHAT[:6], chain) == [*chain, b""]
    assert ends(rig.save(CHAT[:2], [fold(*chain[:2])])) == ends(chain)[:1]


@pytest.mark.parametrize("name", [*THREE_KINDS, "llama-many-heads"])
def test_a_draft_spares_the_prompt_and_keeps_no_mount_or_recalled_text(name):
    rig, chain = rig_of(name), chain_of(name)[:2]
    steering = [Write(ROWS[0], 1, "add", "all")]
    done = rig.resumed(chain, CHAT[:5], writes=steering, checkpoint=True)
    assert done.counts == [MountCount(4)]
    saved = rig.save(CHAT[:6], chain, done.draft, writes=steering)
    assert rig.use.read == len("]Ok.\n[user")
    assert ends(saved) == ends(chain_of(name))
    assert rig.resumed(saved).cache_use.reason is None

    recalled = [*CHAT[:4], {"role": "user", "content": "Yes. Notes: a secret."}]
    saved = rig.save(CHAT[:6], chain, rig.run(chain, recalled, checkpoint=True).draft)
    assert list(map(len, saved)) == list(map(len, chain_of(name)))
    assert rig.resumed(saved).cache_use.reason is None


def test_a_draft_of_a_replay_does_not_repeat_the_parent():
    rig, chain = rig_of("llama"), chain_of("llama")
    capture = CaptureParams(policy="all", span="both")
    draft = rig.run(chain[:2], CHAT[:5], capture=capture, checkpoint=True).draft
    assert draft.header.start == 0
    assert rig.save(CHAT[:6], chain[:2], draft) == chain


def test_a_history_that_ends_in_tool_calls_is_saved_for_their_results():
    rig = rig_of("qwen3.5")
    call = {"id": "1", "type": "function", "function": {"name": "pin", "arguments": "{}"}}
    history = [CHAT[0], {"role": "assistant", "content": None, "tool_calls": [call]}]
    result = {"role": "tool", "tool_call_id": "1", "content": "4821"}
    use = rig.resumed(rig.save(history), [*history, result]).cache_use
    assert (use.kind, use.reason) == ("checkpoint", None)


@pytest.mark.parametrize(
    ("mounts", "others"),
    [
        ({"writes": [PREFIX]}, {"writes": [replace(PREFIX, alpha=2)]}),
        ({"adapters": [ADAPTER]}, {"adapters": [ADAPTER, ADAPTER]}),
    ],
)
def test_mounts_that_act_on_the_history_must_be_identical_and_are_counted(mounts, others):
    rig = rig_of("llama-many-heads")
    chain = rig.chain(**mounts)
    done, replay = rig.resumed(chain, **mounts), rig.run((), **mounts)
    assert done.cache_use.reused == ends(chain)[-1]
    assert (done.counts, done.adapter_counts) == (replay.counts, replay.adapter_counts)
    for given, settings in [(chain, others), (chain, {}), (chain_of("llama-many-heads"), mounts)]:
        use = rig.resumed(given, **settings).cache_use
        assert (use.kind, use.reason) == ("replay", "it was made under other prefixes or adapters")


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_a_mount_inside_the_history_is_read_again_from_there(name):
    rig, chain = rig_of(name), chain_of(name)
    done = rig.resumed(chain, writes=[Write(ROWS[0], 0, "add", (-50,))])
    assert done.counts == [MountCount(1)]
    assert ends(chain)[1] <= done.cache_use.reused <= len(done.prompt_token_ids) - 51

    asked = [*CHAT[:6], {"role": "user", "content": "Notes:~~~ PIN?"}]
    done = rig.resumed(chain, asked, writes=[replace(PREFIX, follows="Notes:")], checkpoint=True)
    assert (done.counts, done.cache_use.reused) == ([MountCount(3)], ends(chain)[-1])


@pytest.mark.parametrize(
    ("policy", "span", "kind"),
    [
        ("all", "reply", "checkpoint"),
        ("last", "prompt", "checkpoint"),
        ("all", "both", "replay"),
        ("mean", "prompt", "replay"),
        ("first", "prompt", "replay"),
    ],
)
def test_captures_are_a_replays(policy, span, kind):
    rig, capture = rig_of("llama"), CaptureParams("all", policy, span)
    done = rig.run(chain_of("llama"), capture=capture, checkpoint=True)
    assert done.cache_use.kind == kind
    assert_close(captured(done), captured(rig.run((), capture=capture)))


@pytest.mark.parametrize(("messages", "segments_used"), [(1, 3), (3, 2)])
def test_a_memory_trace_is_a_replays(messages, segments_used):
    rig, chain = rig_of("qwen3.5"), chain_of("qwen3.5")
    memory = MemoryParams([TracedText(text) for text in TEXTS[-messages:]], 1)
    done, replay = rig.run(chain, memory=memory, checkpoint=True), rig.run((), memory=memory)
    ours, theirs = (sigcap.decode(each.memory_deposit) for each in (done, replay))
    assert done.cache_use.reused == ends(chain)[segments_used - 1]
    assert ours.metadata["text_rows"] == theirs.metadata["text_rows"]
    assert_close(ours.tensors["residual"].copy(), theirs.tensors["residual"].copy())


def test_a_raw_tail_stops_at_a_checkpoint_only_if_the_prompt_goes_on_from_it():
    rig, chain = rig_of("llama"), chain_of("llama")
    tail = [wire.Capture(layers=[0], policy="all", span="both", tail=60)]
    new, again = (rig.run(chain, prompt, raw_captures=tail) for prompt in (CHAT, CHAT[:5]))
    assert "".join(new.raw_captures[0].pieces).startswith("]What is")
    assert again.raw_captures[0].positions[0] == -59


def test_each_prompt_of_a_job_and_a_stream_resume():
    rig, chain = rig_of("gemma4"), chain_of("gemma4")
    job = Job([CHAT[:3], "Unrelated", CHAT], FOUR_TOKENS, resume=chain)
    resumed, replayed = rig.engine.run(job), rig.engine.run(replace(job, resume=()))
    assert [each.token_ids for each in resumed] == [each.token_ids for each in replayed]
    assert [each.cache_use.reused for each in resumed] == [ends(chain)[0], 0, ends(chain)[2]]
    *_, streamed = rig.engine.stream(replace(job, prompts=[CHAT]), "one")
    assert (streamed.token_ids, streamed.cache_use) == (resumed[2].token_ids, resumed[2].cache_use)


def edit_one_weight(model):
    with torch.no_grad():
        model.model.embed_tokens.weight[77, 5] += 1e-3


def scale_through_data(model):
    model.model.layers[0].mlp.up_proj.weight.data.mul_(2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (edit_one_weight, "weights"),
        (scale_through_data, "weights"),
        (torch.nn.Module.double, "dtype"),
    ],
)
def test_a_model_that_changes_under_the_engine_replays(change, reason):
    rig = Rig(tiny_model())
    assert rig.run(chain_of("llama")).cache_use.kind == "checkpoint"
    change(rig.model)
    use = rig.resumed(chain_of("llama")).cache_use
    assert (use.kind, use.reused) == ("replay", 0)
    assert reason in use.reason


def test_other_settings_and_a_disabled_lora_are_other_weights(tmp_path):
    import peft

    other = Rig(tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 50.0}))
    assert "other weights" in other.resumed(chain_of("llama")).cache_use.reason

    lora = save_tiny_lora(tmp_path, **MANY_HEADS)
    rig = Rig(peft.PeftModel.from_pretrained(tiny_model(**MANY_HEADS), lora))
    chain = rig.save(CHAT[:6])
    assert rig.resumed(chain).cache_use.kind == "checkpoint"
    with rig.model.disable_adapter():
        assert rig.resumed(chain).cache_use.kind == "replay"


def test_a_broken_chain_is_used_up_to_the_break():
    rig, (first, second, third) = rig_of("llama"), chain_of("llama")
    for chain, reused in [
        ([first, second[:-9], third], ends([first])[0]),
        ([first, third], ends([first])[0]),
        ([second, third], 0),
        ([b"not a segment"], 0),
    ]:
        use = rig.resumed(chain).cache_use
        assert use.reused == reused
        assert use.reason


def test_long_rope_is_not_reused_across_its_switch():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 60}
    rig = Rig(tiny_model(rope_parameters=rope | factors, **MANY_HEADS))
    short = rig.save(CHAT[:2])
    assert "rotates keys" in rig.resumed(short).cache_use.reason
    assert rig.resumed(rig.save(CHAT[:4], short)).cache_use.kind == "checkpoint"


@pytest.mark.parametrize("name", ["gemma4-both", "qwen3.5"])
def test_bfloat16_keeps_its_bits(name):
    family, changes, _ = MODELS[name]
    rig = Rig(tiny_model(family, dtype=torch.bfloat16, **changes))
    # A draft's pass ends where the checkpoint will, so both runs add in the same order.
    live = rig.run((), CHAT[:3], checkpoint=True)
    done = rig.run([live.draft.encode()], CHAT[:3])
    assert done.cache_use.kind == "checkpoint"
    assert done.logits.tobytes() == live.logits.tobytes()


def test_a_compiled_engine_shares_checkpoints_with_an_eager_one():
    model = tiny_model(num_hidden_layers=2, num_attention_heads=8, **MANY_HEADS)
    eager, compiled = Rig(model), Rig(model, compile="eager")
    done = compiled.run(eager.save(CHAT[:2]), CHAT[:5], sampling=SamplingParams(1), checkpoint=True)
    assert done.cache_use.kind == "checkpoint"
    assert_close(done.logits, plain_pass(model, fed_tokens(done))[0][-1:])
    eager.resumed(eager.save(CHAT[:6], eager.save(CHAT[:2]), done.draft))
    assert eager.use.read == len("]Ok.\n[user")


def test_another_kind_of_cache_is_refused_by_name():
    config = transformers.MambaConfig(
        vocab_size=VOCABULARY, hidden_size=WIDTH, num_hidden_layers=DEPTH
    )
    rig = Rig(transformers.MambaForCausalLM(config).eval())
    for attempt in (lambda: rig.save(CHAT[:2]), lambda: rig.run((), checkpoint=True)):
        with pytest.raises(Incompatible, match=r"MambaForCausalLM \(LinearAttentionLayer\)"):
            attempt()
