"""The other architectures and configurations, each on a server of its own."""

from dataclasses import replace
from typing import Any, NamedTuple

import pytest
import transformers

import manifold
from manifold.engines.torch import TorchEngine
from tests.support.tiny_models import (
    CHAT_TEMPLATE,
    DEPTH,
    WIDTH,
    captured,
    tiny_model,
    tiny_tokenizer,
)
from tests.vllm_plugin.live.oracles import full_job, worst_error
from tests.vllm_plugin.live.servers import LATEST, SMALL_STEPS, vllm_server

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


class Family(NamedTuple):
    server: Any
    engine: manifold.VllmEngine
    oracle: TorchEngine
    """The same weights in F32."""
    is_f32: bool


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
    model = tiny_model(name, **SETTINGS[name])
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    if name in TOWERS:
        model = with_vision_tower(model, name.replace(".", "_"), TOWERS[name])
    model.save_pretrained(folder)
    tiny_tokenizer(CHAT_TEMPLATE).save_pretrained(folder)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    name, rig = request.param.split("-")
    save(name, folder := tmp_path_factory.mktemp(name))
    flags, is_f32 = ["--language-model-only"] * (name in TOWERS), name != "qwen3.5"
    options = {"dtype": "float32" if is_f32 else "bfloat16"} | (LATEST if rig == "latest" else {})
    with (
        vllm_server(folder, *SMALL_STEPS, *flags, **options) as server,
        manifold.VllmEngine(str(server.base_url)) as engine,
    ):
        yield Family(server, engine, TorchEngine(str(folder), dtype="float32"), is_f32)


def test_every_capture_and_mount_matches_transformers(family):
    job = full_job()
    [got] = family.engine.run(job)
    assert got.failure is None
    forced = replace(job.sampling, forced=tuple(got.token_ids))
    [expected] = family.oracle.run(replace(job, sampling=forced))
    assert (got.prompt_token_ids, got.counts) == (expected.prompt_token_ids, expected.counts)
    error = worst_error(captured(got).float(), captured(expected))
    print(f"The worst row is off by {error:.1e}.")
    assert error < (1e-4 if family.is_f32 else 0.05)
    if family.is_f32:
        assert got.token_ids == family.oracle.run(job)[0].token_ids
