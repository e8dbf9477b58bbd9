"""What engines declare that they can do, and what a declaration rules out."""

from dataclasses import replace

import numpy as np
import pytest

import manifold
from manifold.codecs import wire
from manifold.engines.protocol import (
    Capabilities,
    CaptureParams,
    ChatOptions,
    Job,
    MemoryParams,
    SamplingParams,
    Write,
    capabilities_of,
)
from tests.support.tiny_models import WIDTH, tiny_engine

ROW = np.ones((1, WIDTH), np.float32)
PLAIN = Job(["Hi"])
READ = replace(PLAIN, sampling=SamplingParams(max_tokens=0))


@pytest.fixture(scope="module")
def engine():
    return tiny_engine()


@pytest.mark.parametrize(
    ("job", "needed"),
    [
        (replace(PLAIN, writes=[Write(ROW, 1)] * 2), {"stacked_mounts": True}),
        (replace(PLAIN, writes=[Write(ROW, 1, positions="prefix")]), {"placements": ("prefix",)}),
        (replace(PLAIN, writes=[Write(ROW, 1, positions=(0,))]), {"chosen_positions": True}),
        (replace(PLAIN, writes=[Write(ROW, -1)]), {"embedding": True}),
        (replace(PLAIN, capture=CaptureParams(layers=(-1,))), {"embedding": True}),
        (replace(PLAIN, capture=CaptureParams(span="both")), {"whole_prompt": True}),
        (replace(READ, capture=CaptureParams(policy="mean")), {"whole_prompt": True}),
        (replace(PLAIN, memory=MemoryParams([])), {"memory": True}),
        (replace(PLAIN, raw_captures=[wire.Capture(layers=[0])]), {"raw_captures": True}),
        (replace(PLAIN, chat=ChatOptions()), {"chat_options": True}),
        (
            replace(PLAIN, writes=[Write(ROW, 1, positions="prefix", follows="Hi")]),
            {"placements": ("prefix",), "placeholder": "~"},
        ),
        (replace(PLAIN, resume=[b""]), {"checkpoints": object()}),
        (replace(PLAIN, checkpoint=True), {"checkpoints": object()}),
        (replace(PLAIN, keep_logits=True), {"logits": True}),
        (replace(PLAIN, sampling=SamplingParams(forced=(1,))), {"forced_tokens": True}),
    ],
)
def test_each_capability_admits_its_own_job(engine, job, needed):
    assert len(list(Capabilities().missing_for(job))) == 1
    assert list(Capabilities(**needed).missing_for(job)) == []
    assert list(engine.capabilities.missing_for(job)) == []


def test_an_engine_can_mount_prefixes_without_giving_logits():
    declared = Capabilities(placements=("first", "all", "prefix"))
    assert declared.can_mount("prefix", 2) and not declared.logits
    assert not (declared.can_mount("prefix", -1) or declared.can_mount([0, 1], 2))


def test_what_declares_nothing_has_the_least(engine):
    for other in (None, "org/model", manifold.TorchEngine):
        assert capabilities_of(other) == Capabilities()
    assert capabilities_of(engine).internals.card == engine.describe()
