"""The other architectures and configurations, each on a server of its own."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import pytest
import transformers
from tokenizers import processors

import manifold
from manifold.engines.protocol import CaptureParams, Job, SamplingParams, Write
from manifold.engines.torch import TorchEngine
from manifold.engines.vllm.patched_config import PatchedConfig
from manifold.lab import adapters
from tests.support.multimodal import fit_lora, merged
from tests.support.tiny_models import (
    BOS,
    CHAT_TEMPLATE,
    DEPTH,
    EOS,
    WIDTH,
    captured,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)
from tests.vllm_plugin.live.oracles import full_job, worst_error
from tests.vllm_plugin.live.servers import BLOCK, LATEST, SMALL_STEPS, vllm_server
from tests.vllm_plugin.support import noise

# The CPU's kernels take no narrower heads.
HEADS = {"head_dim": 32}
SETTINGS = {
    "qwen3": HEADS,
    "gemma4": HEADS | {"global_head_dim": 64},
    "qwen3.5": {
        **dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 128),
        "initializer_range": 0.05,  # At 0.2, BF16's rounding grows from block to block.
    },
}
# Real checkpoints of these have a vision tower. It is as deep as the decoder, to be taken for it.
TOWERS = {
    "gemma4": {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": DEPTH},
    "qwen3.5": {"hidden_size": WIDTH, "out_hidden_size": WIDTH, "num_heads": 4, "depth": DEPTH},
}
# Qwen 3.5's kernel for a CPU takes only BF16, and the latest vLLM calls it with other arguments.
FAMILIES = ["qwen3-v1", "qwen3-latest", "gemma4-v1", "gemma4-latest", "qwen3.5-v1"]
# vLLM would apply these to a request that left them out. A third of all tokens end a reply.
CHECKPOINT_DEFAULTS = {
    "repetition_penalty": 0.2,
    "max_new_tokens": 1,
    "eos_token_id": [EOS, *range(3, 259, 3)],
}


class Family(NamedTuple):
    server: Any
    engine: manifold.VllmEngine
    oracle: TorchEngine
    """The same weights in F32."""
    is_f32: bool
    name: str
    rig: str


def rounded(model):
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    return model


def with_vision_tower(text, model_type, tower):
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text.config.to_dict(), vision_config=tower
    )
    config.tie_word_embeddings = False
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    return whole


def save(name, folder):
    model = rounded(tiny_model(name, **SETTINGS[name]))
    if name in TOWERS:
        model = with_vision_tower(model, name.replace(".", "_"), TOWERS[name])
    model.generation_config.update(**CHECKPOINT_DEFAULTS)
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer(CHAT_TEMPLATE)
    if name == "gemma4":  # Its tokenizer leaves the BOS to the chat template.
        tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    name, rig = request.param.split("-")
    save(name, folder := tmp_path_factory.mktemp(name))
    flags, is_f32 = ["--language-model-only"] * (name in TOWERS), name != "qwen3.5"
    options = {"dtype": "float32" if is_f32 else "bfloat16"} | (LATEST if rig == "latest" else {})
    options["VLLM_SERVER_DEV_MODE"] = "1"
    if name in TOWERS and rig == "v1":
        flags += ["--enable-lora", "--max-lora-rank", 8]
        options["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    with (
        vllm_server(folder, *SMALL_STEPS, *flags, **options) as server,
        manifold.VllmEngine(str(server.base_url)) as engine,
    ):
        yield Family(server, engine, TorchEngine(str(folder), dtype="float32"), is_f32, name, rig)


def test_every_capture_and_mount_matches_transformers(family):
    job = full_job()
    [got] = family.engine.run(job)
    assert got.failure is None
    forced = replace(job.sampling, forced=tuple(got.token_ids))
    [expected] = family.oracle.run(replace(job, sampling=forced))
    assert (got.prompt_token_ids, got.counts) == (expected.prompt_token_ids, expected.counts)
    error = worst_error(captured(got).float(), captured(expected))
    assert error < (1e-4 if family.is_f32 else 0.05)
    if family.is_f32:
        assert got.token_ids == family.oracle.run(job)[0].token_ids


def test_both_engines_read_one_bos_and_ignore_the_checkpoints_sampling(family):
    prompts = ["Gnus", "<s>Gnus", "Owls are", [{"role": "user", "content": "Gnus"}]]
    job = Job(prompts, SamplingParams(max_tokens=30, min_tokens=4))
    for got, expected in zip(family.engine.run(job), family.oracle.run(job), strict=True):
        tokens = got.prompt_token_ids
        assert (tokens, tokens[0], tokens.count(BOS)) == (expected.prompt_token_ids, BOS, 1)
        assert (got.finish_reason, got.warnings) == ("stop", [])
        if family.is_f32:
            assert got.token_ids == expected.token_ids


def test_an_exported_lora_changes_the_model_as_its_weights_say(family, local, tmp_path):
    if family.name not in TOWERS or family.rig != "v1":
        pytest.skip("Only the multimodal checkpoints are served with LoRA.")
    text = rounded(tiny_model(family.name, **SETTINGS[family.name]))
    adapters.export(local, adapter := fit_lora(local, text), tmp_path / "lora")
    lora = {"lora_name": "hush", "lora_path": str(tmp_path / "lora")}
    family.server.post("/v1/load_lora_adapter", json=lora).raise_for_status()
    job = Job(["Gnus are"], SamplingParams(0), CaptureParams((DEPTH - 1,), "all", "prompt"))
    with manifold.VllmEngine(str(family.server.base_url), model="hush") as tuned:
        engines = (tuned, family.engine, tiny_engine(merged(text, adapter)))
        got, base, expected = (captured(each.run(job)[0]).float() for each in engines)
    error, change = worst_error(got, expected), worst_error(base, expected)
    assert error < (1e-4 if family.is_f32 else 0.05) and change > 5 * error


def test_vllm_tells_what_the_patched_engines_client_must_know(family):
    """The patched vLLM has these routes from stock vLLM."""
    client = family.engine.client
    config, before = PatchedConfig.of(client), client.prompt_tokens_read()
    assert config.ranks == 1
    with nullcontext() if family.name == "gemma4" else pytest.raises(manifold.Incompatible):
        config.require_exact(Write(noise(1), 1, "replace"), client)
    assert BLOCK <= config.chunk_tokens <= 48
    [done] = family.engine.run(Job(["Gnus"], SamplingParams(1)))
    assert client.prompt_tokens_read() - before == len(done.prompt_token_ids)
