"""The API process's side: what it refuses, and how it shares out memory."""

import asyncio

import numpy as np
import pytest

from manifold.codecs import wire as manifolds_wire
from manifold_vllm import wire
from manifold_vllm.exchange import Budget
from manifold_vllm.prompts import Order, PlannedPrompt
from tests.support import BF16
from tests.support.tiny_models import DEPTH, WIDTH
from tests.vllm_plugin.support import mount, noise, order
from tests.vllm_plugin.toy_vllm import served_model

ROW = noise(1)


def planned(sent, text="Notes:~~~\nA:~\nA:~", dtype="float32"):
    model = served_model(dtype)
    return PlannedPrompt(Order(wire.parse(sent), model), model.text.encode(text), 8, 1)


def with_rows(**changes):
    return mount(ROW) | {"rows": mount(ROW)["rows"] | changes}


def over_notes(rows, follows="Notes:"):
    return mount(noise(rows), positions="prefix", follows=follows)


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (["a list"], "JSON"),
        ("[" * 10_000, "JSON"),
        (order(protocol=2), "protocol"),
        (order(token="short"), "token"),
        (order(adapters=[]), "adapters"),
        (order([{"layers": []}]), "layers"),
        (order([{"layers": [2, 1]}]), "rise"),
        (order([{"layers": [True]}]), "integer"),
        (order([{"layers": [-2]}]), "no layer"),
        (order([{"layers": [0], "tail": 3}]), "tail"),
        (order([{"layers": [0], "max_rows": 0}]), "max_rows"),
        (order(mounts=[mount(ROW, DEPTH)]), "no layer"),
        (order(mounts=[mount(ROW, mode="swap")]), "mode"),
        (order(mounts=[mount(ROW, alpha=float("nan"))]), "finite"),
        (order(mounts=[mount(ROW, alpha=1e39)]), "finite"),
        (order(mounts=[mount(ROW * np.float32("inf"))]), "finite"),
        (order(mounts=[mount(noise(2))]), "one row"),
        (order(mounts=[mount(noise(2), positions=[1, 2, 3])]), "a row for each"),
        (order(mounts=[mount(ROW, positions=[1, 1])]), "twice"),
        (order(mounts=[mount(ROW, positions=[])]), "positions"),
        (order(mounts=[mount(ROW, positions=[2**70])]), "positions"),
        (order(mounts=[mount(ROW, positions=[-18])]), "starts at -17"),
        (order(mounts=[mount(ROW, follows="Notes:")]), "only a prefix"),
        (order(mounts=[with_rows(data="é")]), "base64"),
        (order(mounts=[with_rows(data="")]), "base64"),
        (order(mounts=[with_rows(dtype="int8")]), "dtype"),
        (order(mounts=[with_rows(shape=[2**30, WIDTH]) | {"positions": "prefix"}]), "base64"),
        (order(mounts=[over_notes(2)]), "exactly 2"),
        (order(mounts=[over_notes(4)]), "exactly 4"),
        (order(mounts=[over_notes(1, "A:")]), "exactly once"),
        (order(mounts=[over_notes(3), over_notes(3, "s:")]), "same placeholders"),
    ],
    ids=lambda given: given if len(given) < 20 and isinstance(given, str) else "",
)
def test_a_bad_request_is_refused(sent, words):
    with pytest.raises(wire.BadRequest, match=words):
        planned(sent)


def test_rows_must_fit_in_the_models_dtype():
    sent = order(mounts=[mount(ROW, alpha=1e6)])
    assert planned(sent, dtype="bfloat16").plan.writes
    with pytest.raises(wire.BadRequest, match="float16"):
        planned(sent, dtype="float16")


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32, np.float64])
def test_manifolds_own_request_is_read_bit_for_bit(dtype):
    rows = noise(3).astype(dtype)
    mounts = [manifolds_wire.Mount(rows=rows, layer=0, positions="prefix", follows="Notes:")]
    captures = [manifolds_wire.Capture(layers=[-1], policy="all", span="both", tail=2)]
    sent = manifolds_wire.Request(protocol=1, token="0" * 32, captures=captures, mounts=mounts)
    plan = planned(sent.model_dump_json()).plan
    assert plan.writes[0].rows == rows.astype(np.float32).tobytes()
    assert (plan.writes[0].indices, plan.reads[0].start, plan.cacheable) == ([7, 8, 9], 16, 7)


def test_a_large_share_of_the_budget_is_not_overtaken():
    async def scenario():
        budget, served = Budget(10), []

        async def ask(size):
            await budget.take(size)
            served.append(size)
            await asyncio.sleep(0)
            budget.give_back(size)

        await asyncio.gather(*map(ask, [6, 9, 1, 0]))
        return served, budget.free

    assert asyncio.run(scenario()) == ([6, 0, 9, 1], 10)
