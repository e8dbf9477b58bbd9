"""What a server's answers are compared with: transformers, alone or in the torch engine."""

import numpy as np
import safetensors.torch
import torch

from manifold.engines.protocol import CaptureParams, Job, SamplingParams, Write
from tests.support.tiny_models import DEPTH, assert_close
from tests.vllm_plugin.support import noise

LAYERS = tuple(range(-1, DEPTH))
LONG = "The harbour light was moved to the north pier in the spring, and nobody minded it much."
"""Two steps long, at a token for each byte."""
STACKED = (
    Write(noise(50, 1), 0, "replace", "prefix"),
    Write(noise(3, 2), 2, "add", "prefix", 0.5),
    Write(noise(1, 3), -1, "add", "first"),
    Write(noise(1, 4), 1, "add", "all", 0.25),
    Write(noise(3, 5), 1, "replace", "ordered"),
    Write(noise(3, 6), DEPTH - 1, "replace", (2, -40, -1), 2.0),
    Write(noise(1, 7), -1, "replace", (-3, 1)),
)
"""Every mode and kind of position, with a prefix that is longer than a step."""


def full_job(prompts=(LONG,), writes=STACKED, tokens=5):
    """A job that captures every position at every layer."""
    sampling = SamplingParams(max_tokens=tokens, min_tokens=tokens)
    return Job(list(prompts), sampling, CaptureParams(LAYERS, "all", "both"), writes)


def assert_runs_alike(engine, oracle, job):
    """Both engines must give the same tokens, counts and deposits."""
    for got, expected in zip(engine.run(job), oracle.run(job), strict=True):
        assert got.failure is None
        assert got.prompt_token_ids == expected.prompt_token_ids
        assert got.counts == expected.counts
        assert (got.token_ids or []) == (expected.token_ids or [])
        assert len(got.deposits()) == len(expected.deposits()) == 1 + bool(job.memory)
        for deposit in ("deposit", "memory_deposit")[: len(got.deposits())]:
            ours, theirs = (safetensors.torch.load(getattr(c, deposit)) for c in (got, expected))
            assert_close(ours.pop("residual"), theirs["residual"])
            assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def worst_error(rows, expected):
    """Return the largest relative distance of a row."""
    rows, expected = np.asarray(rows, np.float64), np.asarray(expected, np.float64)
    return (np.linalg.norm(rows - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
