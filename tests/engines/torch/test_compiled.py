"""The compiled lane, on dynamo's `eager` backend, which is exact and needs no C++ compiler."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from manifold import Incompatible, InvalidInput, TooLarge
from manifold.engines.protocol import CaptureParams, Job, MountCount, SamplingParams, Write
from tests.support.tiny_models import (
    WIDTH,
    assert_close,
    captured,
    fed_tokens,
    plain_pass,
    tiny_engine,
    tiny_model,
)

PROMPTS = ["Hi", "Longer than the sliding window"]
ROWS = np.random.default_rng(0).normal(0, 4, (10, WIDTH)).astype(np.float32)
FOUR_MOUNTS = [
    Write(ROWS[:3], -1, "replace", "prefix"),
    Write(ROWS[3], 1, "replace", (-1, 2)),
    Write(ROWS[4], 1, "add", "all", 0.3),
    Write(ROWS[5:], 3, "add", "ordered"),
]


def job(*writes, prompts=PROMPTS):
    return Job(
        prompts, SamplingParams(4, 4), CaptureParams((-1, 1, 3), "all", "both"), writes, True
    )


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def engine(model):
    return tiny_engine(model, compile="eager")


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama", torch.bfloat16), ("gptj", torch.float32), ("gemma4", torch.float32)],
)
def test_a_batch_has_the_eager_lanes_bits_and_counts_and_mounts_compile_nothing(family, dtype):
    # With SDPA, transformers itself groups a padded batch's heads otherwise when it is compiled.
    model = tiny_model(family, dtype=dtype, attn_implementation="eager")
    eager, compiled = tiny_engine(model), tiny_engine(model, compile="eager")
    compiled.run(job())
    before = graphs()
    for writes in (FOUR_MOUNTS, FOUR_MOUNTS[::-1], FOUR_MOUNTS[2:3], []):
        for ours, theirs in zip(compiled.run(job(*writes)), eager.run(job(*writes)), strict=True):
            assert ours.counts == theirs.counts
            assert ours.logits.tobytes() == theirs.logits.tobytes()
            assert torch.equal(captured(ours), captured(theirs))
    assert graphs() == before


def test_a_mounted_batch_equals_plain_hooks(model, engine):
    edits = [(1, at - 4, lambda _, at=at: torch.tensor(ROWS[at])) for at in range(4)]
    for completion in engine.run(job(Write(ROWS, 1, "replace", "ordered"))):
        assert completion.counts == [MountCount(4)]
        assert_close(completion.logits, plain_pass(model, fed_tokens(completion), edits)[0][-4:])


def test_a_request_that_ends_early_is_counted_for_itself(engine):
    first, second = engine.run(
        Job(PROMPTS, SamplingParams(6, 6), None, [Write(ROWS[0], 1, "add", "all")])
    )
    stop = next(letter for letter in first.text if letter not in second.text)
    sampling = SamplingParams(6, stop=(stop,))
    ended = engine.run(Job(PROMPTS, sampling, None, [Write(ROWS[0], 1, "add", "all")]))
    assert [each.counts for each in ended] == [[MountCount(len(each.token_ids))] for each in ended]
    assert len(ended[0].token_ids) < len(ended[1].token_ids)


def test_the_writes_and_the_counter_are_inside_graphs_that_blocks_share():
    seen = []

    @torch._dynamo.register_backend(name="manifold_test_spy")
    def spy(graph, inputs):
        seen.append(graph.code)
        return graph

    engine = tiny_engine(tiny_model(num_hidden_layers=12), compile="manifold_test_spy")
    [completion] = engine.run(Job(["Hi"], SamplingParams(0), None, [Write(ROWS[0], 9)]))
    assert completion.counts == [MountCount(1)]
    _, block = seen
    assert all(part in block for part in ("scaled_dot_product_attention", "where", "counts"))


def test_a_block_that_skips_its_graph_is_not_counted(model, engine, monkeypatch):
    monkeypatch.setattr(model.model.layers[1], "_call_impl", lambda hidden, **_: hidden)
    writes = [Write(ROWS[0], 1), Write(ROWS[0], 2)]
    assert engine.run(Job(PROMPTS, SamplingParams(1), None, writes))[0].counts == [
        MountCount(0),
        MountCount(1),
    ]


def test_a_stream_keeps_its_counts_while_another_job_takes_the_buffers(engine):
    stream = engine.stream(job(Write(ROWS[0], 1, "add", "all"), prompts=PROMPTS[:1]), "cmpl-1")
    engine.run(job(Write(ROWS[1], 2)))
    assert list(stream)[-1].counts == [MountCount(4)]


def test_the_model_is_left_as_it_was(model, engine):
    before = plain_pass(model, [5, 6, 7])[0]
    engine.run(job(*FOUR_MOUNTS))
    assert torch.equal(plain_pass(model, [5, 6, 7])[0], before)
    assert not any("forward" in vars(block) for block in model.model.layers)
    assert engine.versions() == tiny_engine(model).versions() | {"compile": "eager"}


@pytest.mark.parametrize(
    "writes", [[Write(ROWS[0], 1)] * 5, [Write(np.ones((2049, WIDTH), "f4"), 1, "add", "ordered")]]
)
def test_more_than_the_buffers_hold_is_refused(engine, writes):
    with pytest.raises(TooLarge, match="4 mounts and 2,048 rows"):
        engine.run(job(*writes))


@pytest.mark.parametrize("asked", ["fast", "", 1, None])
def test_an_unknown_backend_is_refused(asked):
    with pytest.raises(InvalidInput, match="compile is True, False or a backend"):
        tiny_engine(compile=asked)


def test_a_model_with_recurrent_state_is_refused_at_loading():
    with pytest.raises(Incompatible, match="caches more than keys and values"):
        tiny_engine("qwen3.5", compile="eager")


def test_a_block_that_cannot_be_one_graph_is_refused_and_not_run_eagerly():
    model = tiny_model()
    engine = tiny_engine(model, compile="eager")
    model.model.layers[2].mlp.act_fn.forward = torch.compiler.disable(lambda x: x)
    with pytest.raises(Incompatible, match="cannot make one graph"):
        engine.run(job())
    [failed, _] = engine.run(job(Write(ROWS[0], 1)))
    assert "cannot make one graph" in failed.counts[0].doubt


def test_a_block_whose_forward_was_replaced_is_refused():
    model = tiny_model()
    block = model.model.layers[2]
    block.forward = own = block.forward
    with pytest.raises(Incompatible, match="replaced a block's forward"):
        tiny_engine(model, compile="eager").run(job())
    assert [vars(each).get("forward") for each in model.model.layers] == [None, None, own, None]
