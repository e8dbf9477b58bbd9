"""Configurations that need the operator's leave."""

import json

import pytest

import manifold
from manifold.engines.torch import TorchEngine
from tests.support.tiny_models import save_tiny_model
from tests.vllm_plugin.live.oracles import assert_runs_alike, full_job
from tests.vllm_plugin.live.servers import SMALL_STEPS, DidNotStart, counter, status, vllm_server


def test_another_architecture_is_refused(tmp_path):
    folder = save_tiny_model(tmp_path, "qwen2", head_dim=32)
    with pytest.raises(DidNotStart, match="not tested with Qwen2ForCausalLM"), vllm_server(folder):
        pass


def test_once_allowed_every_rank_writes_and_rejected_drafts_leave_nothing(tmp_path):
    folder = str(save_tiny_model(tmp_path, head_dim=32))
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    drafts["prompt_lookup_max"] = 2
    flags = (*SMALL_STEPS, "--tensor-parallel-size", 2, "--speculative-config", json.dumps(drafts))
    with (
        vllm_server(folder, *flags, MANIFOLD_VLLM_ALLOW_UNTESTED="1") as server,
        manifold.VllmEngine(str(server.base_url)) as engine,
    ):
        assert status(server)["untested"] == ["tensor parallelism", "speculative decoding"]
        assert_runs_alike(engine, TorchEngine(folder), full_job(tokens=40))
        drafted = counter(server, "spec_decode_num_draft_tokens_total")
        assert drafted > counter(server, "spec_decode_num_accepted_tokens_total")
