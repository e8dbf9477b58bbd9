"""The worker's side, under what a GPU's scheduler does and a CPU's never does."""

import numpy as np
import pytest
import torch

from manifold_vllm.plan import WINDOW, Plan, Read, Write
from tests.support.tiny_models import DEPTH, WIDTH
from tests.vllm_plugin.toy_vllm import Block, Compiled, Model, Worker


def write(value, indices, mode="add", **options):
    rows = np.full(WIDTH, value, np.float32).tobytes()
    return Write(layer=1, mode=mode, rows=rows, indices=indices, **options)


def admit(worker, name, *writes, reads=()):
    plan = Plan(key=name, writes=list(writes), reads=list(reads), cacheable=0)
    worker.hooks.admit(name, plan.model_dump())


def finish(worker, name, computed):
    [report] = worker.hooks.finish(name, [computed])
    rows = [np.frombuffer(data, np.float32)[::WIDTH].tolist() for data in report["rows"]]
    return report["failure"] or (report["counts"], rows)


def reads(start=0, stop=10_000):
    return [Read(layers=[1], start=start, stop=stop, keep=keep) for keep in ("all", "last", "mean")]


def test_a_mount_changes_no_other_row_of_the_batch_and_no_padding():
    worker = Worker()
    admit(worker, "a", write(100, [6], goes_on=True))
    admit(worker, "b", write(-7, [0, 2], "replace"))
    batch = ("plain", 5, [10, 20]), ("b", 1, [30, 40]), ("a", 5, [50, 60, 70])
    assert worker.step(*batch, padding=2) == [14, 24, 34, -5, 54, 164, 174, 4, 4]
    assert worker.step(("plain", 7, [10])) == [14]
    assert not any(module._forward_hooks for module in worker.model.modules())


def test_rejected_drafts_a_preemption_and_a_spare_step_leave_no_trace():
    worker = Worker()
    admit(worker, "a", write(100, [1], goes_on=True), reads=reads(1))
    worker.step(("a", 0, [10, 20]))
    worker.step(("a", 2, [30, 99, 99]))
    worker.step(("a", 3, [40]))
    admit(worker, "a")  # Runner V2 gets a preempted request as a new one.
    worker.step(("a", 0, [10, 20, 30]))
    worker.step(("a", 3, [40, 50]))
    worker.step(("a", 5, [99]))
    assert finish(worker, "a", 5) == ([4], [[122, 132, 142, 152], [152], [137]])
    assert worker.hooks.held() == 0


@pytest.mark.parametrize("spare", [0, WINDOW - 1, WINDOW])
def test_a_reduced_capture_of_a_long_reply_is_exact_or_fails(spare):
    worker, length = Worker(), 3 * WINDOW
    admit(worker, "a", reads=reads()[1:])
    for start in [*range(0, length, 64), 0, 64]:  # The last two follow a preemption.
        worker.step(("a", start, list(range(start, start + 64))))
    last = length - spare - 1
    exact = [], [[last + 2], [last / 2 + 2]]
    lost = "a capture lacks some of its rows"
    assert finish(worker, "a", last + 1) == (exact if spare < WINDOW else lost)


def test_rows_that_a_cache_hit_skipped_are_a_failure():
    worker = Worker()
    admit(worker, "a", reads=reads()[:1])
    worker.step(("a", 2, [30, 40]))
    assert "lacks" in finish(worker, "a", 4)


class Broadcasting(Block):
    """Its rows share their memory, so a write to them raises."""

    def forward(self, *args, **kwargs):
        hidden, residual = super().forward(*args, **kwargs)
        return hidden, residual[:1].expand(len(hidden), -1)


class Sharding(Block):
    def forward(self, *args, **kwargs):
        return tuple(part[:1] for part in super().forward(*args, **kwargs))


@pytest.mark.parametrize(
    ("model", "words"),
    [(Compiled(), "did not fire"), (Model(Broadcasting), "raised"), (Model(Sharding), "stream")],
)
def test_a_hook_that_cannot_work_fails_its_request_and_not_the_step(model, words):
    worker = Worker(model)
    admit(worker, "a", write(1, [1]), reads=reads())
    worker.step(("a", 0, [10, 20]))
    assert words in finish(worker, "a", 2)


def test_a_released_or_malformed_plan_is_not_taken_on():
    worker = Worker()
    worker.hooks.release("a")
    admit(worker, "a", write(1, [0]))
    worker.hooks.admit("b", "what a client wrote")
    assert worker.hooks.held() == 0
    assert "never saw" in finish(worker, "b", 1)


def test_rows_are_written_in_a_residual_of_a_wider_dtype():
    worker = Worker()
    admit(worker, "a", write(0.5, [0]), reads=reads()[:1])
    worker.hooks.begin_step([("a", 0, range(1))])
    assert worker.model(torch.ones(1, dtype=torch.float64))[0, 0] == 1.5 + DEPTH
    worker.hooks.end_step()
    assert finish(worker, "a", 1) == ([1], [[3.5]])
