"""What the in-process engine writes and counts, against plain hooks on one uncached pass."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from manifold import Incompatible, InvalidInput, TooLarge
from manifold.engines.protocol import CaptureParams, Job, MountCount, SamplingParams, Write
from tests.support.tiny_models import (
    CONTEXT,
    DEPTH,
    FAMILIES,
    WIDTH,
    assert_close,
    captured,
    fed_tokens,
    plain_pass,
    tiny_engine,
    tiny_model,
)

PROMPTS = ["Hello", "A rather longer prompt"]
ROWS = np.random.default_rng(0).normal(0, 4, (10, WIDTH)).astype(np.float32)
ROW = ROWS[:1]
READ, NINE_TOKENS = SamplingParams(max_tokens=0), SamplingParams(max_tokens=9, min_tokens=9)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def engine(model):
    return tiny_engine(model)


def edit(write, column, row):
    scaled = write.alpha * torch.tensor(write.rows[row])
    return write.layer, column, lambda old: old + scaled if write.mode == "add" else scaled


def logits_of(engine, *writes):
    return engine.run(Job(PROMPTS[:1], NINE_TOKENS, None, writes, keep_logits=True))[0].logits


@pytest.mark.parametrize(("mode", "layer"), [("add", -1), ("replace", 1), ("add", DEPTH - 1)])
@pytest.mark.parametrize(
    ("rows", "positions", "row_at"),
    [
        (ROW, "first", {0: 0}),
        (ROW, "all", dict.fromkeys(range(9), 0)),
        (ROWS, "ordered", {position: position for position in range(9)}),
        (ROWS[:3], "ordered", {0: 0, 1: 1, 2: 2}),
        (ROW, (-5, 2, 40), {-5: 0, 2: 0}),
        (ROWS[:3], (4, -1, 0), {4: 0, -1: 1, 0: 2}),
    ],
)
def test_a_write_lands_where_it_is_counted(model, engine, mode, layer, rows, positions, row_at):
    write = Write(rows, layer, mode, positions, alpha=0.5)
    job = Job(
        PROMPTS, NINE_TOKENS, CaptureParams((layer,), "all", "both"), [write], keep_logits=True
    )
    for completion in engine.run(job):
        zero = len(completion.prompt_token_ids) - 1
        edits = [edit(write, zero + position, row) for position, row in row_at.items()]
        logits, residuals = plain_pass(model, fed_tokens(completion), edits)
        assert completion.counts == [MountCount(len(row_at))]
        assert_close(completion.logits, logits[zero:])
        assert_close(captured(completion), residuals[layer])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_first_mount_changes_the_first_logits_and_leaves_no_trace(family):
    model = tiny_model(family)
    engine, write = tiny_engine(model), Write(ROW, 1)
    before = logits_of(engine)
    [mounted] = engine.run(Job(PROMPTS[:1], NINE_TOKENS, None, [write], keep_logits=True))
    assert np.abs(mounted.logits[0] - before[0]).max() > 0.1
    assert_close(mounted.logits, plain_pass(model, fed_tokens(mounted), [edit(write, 5, 0)])[0][5:])
    assert logits_of(engine).tobytes() == before.tobytes()


def test_stacked_writes_apply_in_order(engine):
    replace, add = Write(ROWS[:1], 1, "replace"), Write(ROWS[1:2], 1, "add", "all")
    for writes, expected, counts in [
        ([replace, add], ROWS[0] + ROWS[1], [1, 9]),
        ([add, replace], ROWS[0], [9, 1]),
    ]:
        [completion] = engine.run(Job(["Hi"], NINE_TOKENS, CaptureParams((1,), "first"), writes))
        assert captured(completion)[0].tolist() == expected.tolist()
        assert [count.applied for count in completion.counts] == counts


def test_alpha_scales_in_float32_before_the_cast():
    engine = tiny_engine(tiny_model(dtype=torch.bfloat16))
    [completion] = engine.run(
        Job(["Hi"], READ, CaptureParams((1,)), [Write(ROW, 1, "replace", alpha=0.3)])
    )
    assert torch.equal(captured(completion), (torch.tensor(ROW) * 0.3).bfloat16())


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3"])
def test_prefixes_of_embeddings_are_their_text(family):
    engine = tiny_engine(family)
    [source] = engine.run(Job(["Text A. "], READ, CaptureParams((-1,), "all", "prompt")))
    rows = captured(source)[1:].numpy()  # Without the BOS, which the next prompt brings.
    writes = [Write(part, -1, "replace", "prefix") for part in (rows[:3], rows[3:])]
    trace = CaptureParams((2,), "all", "both")
    mounted = engine.run(Job(PROMPTS, NINE_TOKENS, trace, writes, keep_logits=True))
    joined = ["Text A. " + prompt for prompt in PROMPTS]
    spelt_out = engine.run(Job(joined, NINE_TOKENS, trace, keep_logits=True))
    for prompt, actual, expected in zip(PROMPTS, mounted, spelt_out, strict=True):
        assert actual.counts == [MountCount(3), MountCount(5)]
        assert len(actual.prompt_token_ids) == 1 + len(prompt)
        assert_close(actual.logits, expected.logits)
        assert_close(captured(actual), torch.cat([captured(expected)[:1], captured(expected)[9:]]))


def test_a_prefix_that_no_block_reads_is_counted_with_a_warning(engine):
    inner, last = (
        engine.run(Job(["Hi"], READ, None, [Write(ROWS, layer, "replace", "prefix")]))[0]
        for layer in (DEPTH - 2, DEPTH - 1)
    )
    assert inner.counts == last.counts == [MountCount(10)]
    assert not inner.warnings
    assert "cannot change the reply" in last.warnings[0]


def test_a_finished_request_is_no_longer_written_to_or_captured():
    model, write = tiny_model(), Write(ROWS, 1, "add", "ordered")
    job = Job(
        PROMPTS,
        SamplingParams(9),
        CaptureParams((1,), "all"),
        [write, Write(ROW, 2, positions="all")],
    )
    short, long = tiny_engine(model).run(job)
    end = next(token for token in short.token_ids[1:] if token not in long.token_ids)
    length = short.token_ids.index(end) + 1
    model.generation_config.eos_token_id = [2, end]
    ended, unchanged = tiny_engine(model).run(job)
    assert length < 9
    assert (ended.finish_reason, ended.sampled) == ("stop", length)
    assert (ended.counts, unchanged.counts) == ([MountCount(length)] * 2, [MountCount(9)] * 2)
    assert_close(captured(ended), captured(short)[:length])
    assert_close(captured(unchanged), captured(long))


def test_a_block_that_never_runs_counts_nothing():
    model = tiny_model()
    engine = tiny_engine(model)
    model.model.layers = model.model.layers[:2]
    [completion] = engine.run(Job(["Hi"], READ, None, [Write(ROW, 1), Write(ROW, 2)]))
    assert completion.counts == [MountCount(1), MountCount(0)]


def test_a_failure_in_the_model_leaves_no_hook(model, engine):
    def fail(*_):
        raise KeyboardInterrupt

    before = logits_of(engine)
    with model.model.norm.register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        logits_of(engine, Write(ROW, -1), Write(ROW, 1))
    assert logits_of(engine).tobytes() == before.tobytes()


def test_threads_never_see_each_others_mounts(model, engine):
    jobs = [(engine, Write(ROW, 1, positions="all")), (tiny_engine(model),)] * 4
    alone = [logits_of(*job).tobytes() for job in jobs[:2]]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda job: logits_of(*job).tobytes(), jobs)) == alone * 4


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (Write(ROW[:, :8], 1), Incompatible, "8 wide, and tiny/model is 32"),
        (Write(ROW, DEPTH), InvalidInput, "from -1 to 3, not 4"),
        (Write(ROW * np.inf, 1), InvalidInput, "not finite"),
        (Write(ROW, 1, alpha=float("nan")), InvalidInput, "alpha must be a finite number"),
        (Write(ROW, 1, alpha=1e38), InvalidInput, "Lower alpha"),
        (Write(ROW, 1, "state"), InvalidInput, "add, replace"),
        (Write(ROW, 1, positions="zero"), InvalidInput, "first, all, ordered, prefix"),
        (Write(ROWS, 1), InvalidInput, "writes one row, and this has 10"),
        (Write(ROWS, 1, positions=(0, 1)), InvalidInput, "10 rows for 2 positions"),
        (Write(ROW, 1, positions=(1, 1)), InvalidInput, "each only once"),
        (Write(ROW, 1, positions=()), InvalidInput, "at least one"),
        (Write(ROW, 1, positions=(-6,)), InvalidInput, "Prompt 2 of 2: .* starts at -5"),
        (Write(ROW.repeat(CONTEXT - 5, 0), 1, "add", "prefix"), TooLarge, "with its prefix"),
    ],
)
def test_a_bad_write_is_refused_before_anything_runs(model, write, error, message):
    engine, passes = tiny_engine(model, batch_size=1), []
    with (
        model.register_forward_pre_hook(lambda *_: passes.append(1)),
        pytest.raises(error, match=message),
    ):
        engine.run(Job(PROMPTS[::-1], writes=[write]))
    assert not passes


def test_float16_overflow_is_refused_and_never_clipped():
    engine = tiny_engine(tiny_model(dtype=torch.float16))
    large = np.full((1, WIDTH), 60_000.0)
    with pytest.raises(InvalidInput, match=r"reaches 120000, and torch\.float16 ends at 65504"):
        logits_of(engine, Write(large, 1, alpha=2))
    [failed] = engine.run(Job(["Hello"], writes=[Write(large, 1), Write(large, 1)]))
    assert "logits at position 0 are not finite" in str(failed.failure)
    assert [(count.applied, bool(count.doubt)) for count in failed.counts] == [(1, True)] * 2
