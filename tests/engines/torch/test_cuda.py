"""The in-process engine on CUDA. This file needs no download, no conftest and no store."""

import warnings

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from manifold import TooLarge
from manifold.engines.protocol import CaptureParams, Job, MountCount, SamplingParams, Write
from manifold.engines.torch import TorchEngine
from tests.support.tiny_models import (
    DEPTH,
    FAMILIES,
    WIDTH,
    assert_close,
    captured,
    fed_tokens,
    plain_pass,
    save_tiny_lora,
    save_tiny_model,
    tiny_engine,
    tiny_model,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]

DEVICE = "cuda"
PROMPTS = ["Hi", "Longer than the sliding window"]
ROWS = np.random.default_rng(0).normal(0, 4, (10, WIDTH)).astype(np.float32)
READ, SIX_TOKENS = SamplingParams(max_tokens=0), SamplingParams(max_tokens=6, min_tokens=6)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mounted_batch_equals_plain_hooks(family):
    model = tiny_model(family)
    engine = tiny_engine(model, device=DEVICE)
    write = Write(ROWS, 1, "replace", "ordered")
    job = Job(PROMPTS, SIX_TOKENS, CaptureParams("all", "all", "both"), [write], keep_logits=True)
    rows = torch.tensor(ROWS, device=DEVICE)
    for completion in engine.run(job):
        edits = [(1, at - 6, lambda _, at=at: rows[at]) for at in range(6)]
        logits, residuals = plain_pass(model, fed_tokens(completion), edits)
        assert completion.counts == [MountCount(6)]
        assert_close(completion.logits, logits[-6:], 1e-3)
        for layer in range(DEPTH):
            assert_close(captured(completion, layer), residuals[layer], 1e-3)


@pytest.mark.parametrize("policy", ["last", "first", "mean"])
def test_cuda_gives_what_the_cpu_gives(policy):
    writes = [Write(ROWS[:3], -1, "replace", "prefix"), Write(ROWS[3], 2, "add", "all")]
    job = Job(PROMPTS, SIX_TOKENS, CaptureParams("all", policy, "both"), writes)
    on_cpu, on_cuda = tiny_engine().run(job), tiny_engine(device=DEVICE).run(job)
    for expected, actual in zip(on_cpu, on_cuda, strict=True):
        assert (actual.token_ids, actual.counts) == (
            expected.token_ids,
            [MountCount(3), MountCount(6)],
        )
        assert_close(captured(actual), captured(expected), 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_checkpoint_runs_on_cuda_in_its_own_dtype_with_its_bits_kept(tmp_path, dtype):
    engine = TorchEngine(save_tiny_model(tmp_path, "gemma3", dtype=dtype))
    [completion] = engine.run(Job(PROMPTS[1:], READ, CaptureParams((2,), "all", "prompt")))
    model = tiny_model("gemma3", dtype=dtype).to(DEVICE)
    assert "on cuda" in repr(engine)
    assert captured(completion).dtype == dtype
    assert torch.equal(captured(completion), plain_pass(model, fed_tokens(completion))[1][2])


def test_an_adapter_runs_on_cuda(tmp_path):
    folder, lora = save_tiny_model(tmp_path / "base"), save_tiny_lora(tmp_path / "lora")
    expected, actual = (
        TorchEngine(folder, adapter=lora, device=device).run(Job(PROMPTS, SIX_TOKENS))[0]
        for device in ("cpu", DEVICE)
    )
    assert_close(captured(actual), captured(expected), 1e-3)


def test_a_reset_restores_every_bit_of_a_seeded_reply():
    engine = tiny_engine(tiny_model(dtype=torch.bfloat16), device=DEVICE)
    sampling = SamplingParams(6, 6, temperature=0.8, top_p=0.9, seed=1)
    before, mounted, after = (
        engine.run(Job(PROMPTS, sampling, None, writes, keep_logits=True))[0]
        for writes in ([], [Write(ROWS[0], 1)], [])
    )
    assert np.abs(mounted.logits[0] - before.logits[0]).max() > 0.1
    assert after.logits.tobytes() == before.logits.tobytes()


@pytest.mark.parametrize("policy", ["last", "mean", "all"])
def test_more_layers_add_no_wait_for_the_device_per_step(policy):
    engine = tiny_engine(device=DEVICE)

    def waits(layers, tokens):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                engine.run(
                    Job(PROMPTS, SamplingParams(tokens, tokens), CaptureParams(layers, policy))
                )
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(each.message) for each in seen)

    waits("all", 2)  # The first run also waits for CUDA's start.
    assert waits("all", 8) - waits("all", 4) == waits(None, 8) - waits(None, 4) > 0


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_engine_changes_mounts_without_compiling(backend):
    model = tiny_model(attn_implementation="eager").to(DEVICE)
    eager, compiled = tiny_engine(model), tiny_engine(model, compile=backend)
    sampling = SamplingParams(6, 6, forced=(5, 6, 7, 8, 9, 10))
    graphs, logits = [counters["stats"]["unique_graphs"]], []
    for writes, counts in [
        ([], []),
        ([Write(ROWS, 1, "replace", "ordered")], [6]),
        ([Write(ROWS[:3], -1, "replace", "prefix"), Write(ROWS[3], 3, "add", "all", 0.3)], [3, 6]),
        ([], []),
    ]:
        job = Job(PROMPTS, sampling, CaptureParams("all", "all", "both"), writes, keep_logits=True)
        for ours, theirs in zip(compiled.run(job), eager.run(job), strict=True):
            tolerance = 1e-4 if backend == "inductor" else 0
            assert ours.counts == list(map(MountCount, counts))
            assert_close(ours.logits, theirs.logits, tolerance)
            assert_close(captured(ours), captured(theirs), tolerance)
        graphs.append(counters["stats"]["unique_graphs"])
        logits.append(ours.logits.tobytes())
    assert graphs[0] < graphs[1] == graphs[-1]
    assert logits[0] == logits[-1]


@pytest.mark.parametrize("key_heads", [2, 4], ids=["keys and values", "residuals"])
@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3.5"])
def test_a_checkpoint_of_either_device_resumes_on_cuda(family, key_heads):
    engine, on_cpu = (
        tiny_engine(tiny_model(family, num_key_value_heads=key_heads), device=device)
        for device in (DEVICE, "cpu")
    )
    first = on_cpu.capabilities.checkpoints.save(Job(["Longer than"])).content
    second = engine.capabilities.checkpoints.save(Job(["Longer than the sliding"], resume=[first]))
    job = Job(PROMPTS[1:], SIX_TOKENS, resume=[first, second.content], keep_logits=True)
    [completion] = engine.run(job)
    logits, _ = plain_pass(
        tiny_model(family, num_key_value_heads=key_heads), fed_tokens(completion)
    )
    assert (second.follows, completion.cache_use.read) == (1, len("g window"))
    assert_close(completion.logits, logits[-6:], 1e-3)


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3.5"])
def test_a_checkpoint_keeps_the_bits_of_a_bfloat16_cache(family):
    engine = tiny_engine(tiny_model(family, dtype=torch.bfloat16), device=DEVICE)
    [live] = engine.run(Job(PROMPTS[1:], SIX_TOKENS, keep_logits=True, checkpoint=True))
    job = Job(PROMPTS[1:], SIX_TOKENS, keep_logits=True, resume=[live.draft.encode()])
    [resumed] = engine.run(job)
    assert resumed.cache_use.read == 1
    assert resumed.logits.tobytes() == live.logits.tobytes()


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3.5"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_a_checkpoint_compacted_on_cuda_resumes_alike_on_either_device(family, dtype, tolerance):
    engine, on_cpu = (
        tiny_engine(tiny_model(family, dtype=dtype, head_dim=32), device=device)
        for device in (DEVICE, "cpu")
    )
    history = PROMPTS[1] * 10
    root = engine.capabilities.checkpoints.compact(Job([history]), 3).content
    job = Job([history + "?"], SIX_TOKENS, resume=[root], keep_logits=True)
    [actual], [expected] = engine.run(job), on_cpu.run(job)
    assert actual.cache_use.kind == "compact"
    assert_close(actual.logits[0], expected.logits[0], tolerance)


def test_running_out_of_memory_names_the_cure():
    model = tiny_model()
    engine = tiny_engine(model, device=DEVICE)
    model.model.norm.register_forward_hook(lambda *_: torch.empty(2**42, device=DEVICE))
    with pytest.raises(TooLarge, match="Lower batch_size"):
        engine.run(Job(PROMPTS))
