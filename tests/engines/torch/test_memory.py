"""Memory traces, and prefixes over placeholders inside a message, against a plain pass."""

import json
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import manifold
from manifold import limits
from manifold.codecs import chat, sigcap, text_rows
from manifold.engines.protocol import Job, MemoryParams, SamplingParams, TracedText, Write
from tests.support.tiny_models import (
    CHAT_TEMPLATE,
    WIDTH,
    assert_close,
    fed_tokens,
    plain_pass,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)

LAYER = 1
FACT = "My café is 🦊 Fox 東京. The PIN is 4821."
ROWS = np.random.default_rng(0).normal(size=(5, WIDTH)).astype(np.float32)


class Rig:
    """A tiny model under a given tokenizer."""

    def __init__(self, tokenizer):
        self.tokenizer, self.template = tokenizer, tokenizer.chat_template
        self.model = tiny_model(vocab_size=len(tokenizer))
        self.engine = tiny_engine(self.model, tokenizer=tokenizer)

    def job(self, prompt, texts, reply="Noted.", *, ends=True, **sampling):
        forced = (*self.engine.tokenize(reply), *[self.tokenizer.eos_token_id] * ends)
        texts = [TracedText(each) if isinstance(each, str) else each for each in texts]
        settings = SamplingParams(len(forced), forced=forced, **sampling)
        return Job([prompt], settings, memory=MemoryParams(texts, LAYER))

    def trace(self, *arguments, **options):
        return Trace(self, *self.engine.run(self.job(*arguments, **options)))


class Trace:
    def __init__(self, rig, done):
        deposit = sigcap.decode(done.memory_deposit)
        self.metadata, self.tokenizer = deposit.metadata, rig.tokenizer
        self.tokens, positions = fed_tokens(done), deposit.tensors["residual.index"][:, 0]
        self.columns = positions.astype(int) + len(done.prompt_token_ids) - 1
        expected = plain_pass(rig.model, self.tokens)[1][LAYER][self.columns]
        assert_close(deposit.tensors["residual"].copy(), expected)

    def spelled(self, rows=slice(None)):
        return self.tokenizer.decode([self.tokens[at] for at in self.columns[rows]])

    def says(self, text, part=None):
        start = text.index(part or text)
        rows = text_rows.rows_of(self.metadata, text, start, start + len(part or text))
        return rows and self.spelled(rows).strip()

    def before(self):
        """The prompt up to the trace's first row."""
        return self.tokenizer.decode(self.tokens[: self.columns[0]])


@pytest.fixture(scope="module")
def rigs():
    smol = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return {"bytes": Rig(tiny_tokenizer(CHAT_TEMPLATE)), "smol": Rig(smol)}


@pytest.fixture(params=["bytes", "smol"])
def rig(request, rigs):
    chosen = rigs[request.param]
    yield chosen
    chosen.tokenizer.chat_template = chosen.template


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


# The trace


def test_it_holds_the_new_message_and_the_reply_and_a_span_gives_its_rows(rig):
    trace = rig.trace([user("Earlier."), assistant("Yes."), user(FACT)], [FACT], "Got it. Bye.")
    assert trace.spelled() == f"{FACT}Got it. Bye."
    for part in ("My café is 🦊 Fox 東京.", "The PIN is 4821.", "🦊", "東京"):
        assert trace.says(FACT, part) == part
    assert trace.says("Got it. Bye.", "Bye.") == "Bye."
    assert trace.says("Earlier.") is None
    assert not any(word in json.dumps(trace.metadata) for word in ("Fox", "PIN", "Bye"))


@pytest.mark.parametrize("text", ["Yes.", "assistant", "a", "user"])
def test_a_copy_in_the_history_the_frame_or_the_template_is_not_taken(rig, text):
    before, after = f"Recalled: {text}\n\n", f"\n\nAlso: {text}"
    for sent in (TracedText(text), TracedText(text, before), TracedText(text, before, after)):
        earlier = [user(text), assistant(text)]
        trace = rig.trace([*earlier, user(sent.before + text + sent.after)], [sent])
        opened = rig.tokenizer.apply_chat_template(
            [*earlier, user(f"{sent.before}|||")], tokenize=False
        )
        assert trace.before() == opened.partition("|||")[0]
        assert trace.spelled() == f"{text}Noted."


@pytest.mark.parametrize("change", ["trim", "tojson", "tojson(ensure_ascii=True)", "e"])
def test_a_template_may_trim_or_escape(rig, change):
    rig.tokenizer.chat_template = CHAT_TEMPLATE.replace(".content", f".content | {change}")
    text = '  Say "Zoë" & <go>.\n\tIn C:\\new 🦊.\nThe PIN is 4821.\n'
    trace = rig.trace([user(text)], [text])
    # A token may hold half of an escaped line break too.
    assert trace.says(text, "The PIN is 4821.").strip("\\n") == "The PIN is 4821."
    shown = {"trim": "Zoë", "tojson": "Zoë", "e": "Zoë"}.get(change, r"Zo\u00eb")
    assert shown in trace.says(text, "Zoë")
    assert "[" not in trace.says(text)


def test_a_tokenizer_may_compose_accents(rig):
    text = unicodedata.normalize("NFD", "Zoë sat. Café.")
    trace = rig.trace([user(unicodedata.normalize("NFC", text))], [text])
    assert trace.says(text, text.split()[-1]) == "Café."


def test_tool_results_are_found_as_their_turns_have_them(rig):
    calls = [{"id": i, "function": {"name": "f", "arguments": "{}"}} for i in "ab"]
    results = [
        {"role": "tool", "tool_call_id": "a", "content": json.dumps({"city": "Zürich"})},
        {"role": "tool", "tool_call_id": "b", "content": "Sunny."},
    ]
    first, second = (message.text for message in chat.parse_messages(results))
    trace = rig.trace([user("?"), assistant("", tool_calls=calls), *results], [first, second])
    assert trace.says(first, "Zürich") == r"Z\u00fcrich"
    assert (trace.says(second, "Sunny."), trace.says(second)) == ("Sunny.", None)


def test_reasoning_is_left_out_and_a_prefill_shares_a_turn_with_its_reply(rig):
    assert rig.trace([user("Sum?")], [], "<think>It is 4.</think>\n\n4.").spelled() == "4."
    prompt = [user("Sum?"), assistant("It is", prefix=True)]
    trace = rig.trace(prompt, ["Sum?", "It is"], " four. Yes.")
    found = [trace.says("It is four. Yes.", part) for part in ("It is", "Yes.", "It is four.")]
    assert found == ["It is", "Yes.", None]


def test_a_sentence_without_its_last_token_has_no_rows(rig):
    reply = "Sure. Take the fox 🦊"
    trace = rig.trace([user("Which?")], [], reply, ends=False)
    assert (trace.says(reply, "Sure."), trace.says(reply, "Take the fox 🦊")) == ("Sure.", None)
    assert trace.spelled().strip() == "Sure. Take the fox"
    stopped = rig.trace([user("Which?")], [], "Sure. END more", stop=(" END",))
    assert stopped.spelled() == stopped.says("Sure.") == "Sure."


def test_a_cut_stream_keeps_what_was_read(rig):
    job = rig.job([user(FACT)], [FACT], "Sure. It is so, and more")
    steps = iter([False] * (len(rig.engine.tokenize("Sure. It is")) - 1) + [True])
    *_, done = rig.engine.stream(job, "cut", cancelled=lambda: next(steps))
    trace, said = Trace(rig, done), done.text
    assert (done.finish_reason, said) == ("abort", "Sure. It is")
    assert [trace.says(FACT), trace.says(said, "Sure."), trace.says(said)] == [FACT, "Sure.", None]


def test_the_first_token_of_raw_text_is_the_sink(rigs):
    assert rigs["bytes"].trace(FACT, [FACT]).says(FACT) == FACT  # Its BOS is the sink.
    trace = rigs["smol"].trace(FACT, [FACT])
    assert (trace.before(), trace.says(FACT)) == ("My", None)
    assert trace.says(FACT, "The PIN is 4821.") == "The PIN is 4821."


def test_past_the_limit_there_is_no_trace(rig, monkeypatch):
    monkeypatch.setattr(limits, "MEMORY_ROWS", 20)
    (done,) = rig.engine.run(rig.job([user(FACT)], [FACT]))
    assert (done.memory_deposit, done.text, len(done.deposits())) == (None, "Noted.", 1)


def test_a_trace_needs_one_prompt_with_as_many_messages(rigs):
    rig = rigs["bytes"]
    for job in (rig.job("Hi", ["A", "Hi"]), replace(rig.job("Hi", ["Hi"]), prompts=["Hi"] * 2)):
        with pytest.raises(manifold.InvalidInput, match="memory trace"):
            rig.engine.run(job)


@pytest.mark.parametrize("layer", [None, 0, LAYER])
def test_the_usual_state_keeps_the_name_and_the_id(store, rigs, layer):
    engine = rigs["bytes"].engine

    class Remembering:
        describe = engine.describe

        def run(self, job):
            return engine.run(replace(job, memory=MemoryParams([TracedText(FACT)], LAYER)))

    run = store.generate(Remembering(), [user(FACT)], name="Told", layers=layer, max_tokens=3)
    (usual,) = run.states
    assert (usual.policy, store.get("Told").id) == ("last", usual.id)
    assert store.get(run.request_id).id == store.get(f"Told@{usual.layer}").id == usual.id
    (trace,) = [state for state in store.states() if state.id != usual.id]
    assert (trace.request_id, trace.conversation) == (usual.request_id, run.conversation)
    rows = text_rows.rows_of(trace.metadata, FACT, FACT.index("The"), len(FACT))
    assert rigs["bytes"].tokenizer.decode(trace.token_ids[rows]) == "The PIN is 4821."


# Placeholders inside a message


def over(follows, rows=ROWS, layer=LAYER):
    return Write(rows, layer, "replace", "prefix", follows=follows)


def test_each_write_goes_over_its_own_run(rig):
    mark = rig.engine.capabilities.placeholder
    message = user(f"Notes é:{mark * 3}\nAnd:{mark * 2}\nIs{mark * 3} mine?")
    prompts = [[user(mark * 5), assistant("Hm."), message], [message]]
    writes = [over("Notes é:", ROWS[:3]), over("And:", ROWS[3:])]
    job = Job(prompts, SamplingParams(3, 3), None, writes, keep_logits=True)
    for done in rig.engine.run(job):
        tokens, (token,) = fed_tokens(done), rig.engine.tokenize(mark)
        marks = [at for at, each in enumerate(done.prompt_token_ids) if each == token][-8:-3]
        edits = [
            (LAYER, at, lambda _, r=r: torch.tensor(r)) for at, r in zip(marks, ROWS, strict=True)
        ]
        assert_close(done.logits, plain_pass(rig.model, tokens, edits)[0][-3:])
        assert [count.applied for count in done.counts] == [3, 2]


def test_embeddings_over_a_run_equal_their_text_beside_a_prefix_before_the_prompt(rig):
    text = " a red fox"
    rows = rig.model.get_input_embeddings().weight[rig.engine.tokenize(text)].detach().numpy()
    run = rig.engine.capabilities.placeholder * len(rows)
    first = Write(ROWS, LAYER, "replace", "prefix")
    job = Job([[user(f"Notes:{run}\nWhat?")]], SamplingParams(2, 2), None, keep_logits=True)
    (mounted,) = rig.engine.run(replace(job, writes=[over("Notes:", rows, -1), first]))
    (pasted,) = rig.engine.run(
        replace(job, prompts=[[user(f"Notes:{text}\nWhat?")]], writes=[first])
    )
    assert_close(mounted.logits, pasted.logits)


@pytest.mark.parametrize(
    ("text", "writes", "said"),
    [
        ("Notes:#####\nI wrote Notes:#####.", [over("Notes:")], "more than once"),
        ("Notes:#####\nI wrote Notes:######.", [over("Notes:")], "more than once"),
        ("Notes:####\n", [over("Notes:")], "exactly 5"),
        ("Notes:######\n", [over("Notes:")], "exactly 5"),
        ("Mine:#####\n", [over("Notes:")], "exactly 5"),
        ("Notes:#####\n", [over("Notes:"), over("s:")], "same placeholders"),
        ("Notes:#####\n", [over("")], "follows"),
        ("Notes:#####\n", [replace(over("Notes:"), positions="ordered")], "follows"),
    ],
)
def test_a_run_that_is_not_certain_is_refused(rig, text, writes, said):
    prompt = [user(text.replace("#", rig.engine.capabilities.placeholder))]
    with pytest.raises(manifold.InvalidInput, match=said):
        rig.engine.run(Job([prompt], writes=writes))
