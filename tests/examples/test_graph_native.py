"""The graph-native study on a tiny random model: what must hold whatever the weights."""

import runpy

import pytest
import torch

import manifold
from tests.support import ROOT
from tests.support.tiny_models import save_tiny_model

STUDY = runpy.run_path(str(ROOT / "examples" / "experiments" / "graph_native.py"))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    torch.compiler.reset()
    with manifold.open(folder / "store") as store:
        return STUDY["study"](store, str(save_tiny_model(folder / "model")), ["eager"])


def test_only_the_first_run_compiles_and_every_mount_gives_the_eager_bits(results):
    rows, resets = results[0]["eager"]
    first, *others = rows.values()
    assert first.new_graphs > 0
    assert [row.new_graphs for row in others] == [0] * 11
    assert all(row.identical and row.logit_error == 0 for row in rows.values())
    assert all((row.effect > 0) == bool(row.counted) for row in rows.values())
    assert (rows["ordered"].counted, rows["two stacked"].counted) == ([5], [8, 1])
    assert resets


def test_the_counter_catches_a_hook_that_a_graph_passed_by(results):
    _, hooks, receipt = results
    found = [(own.counted, own.expected, own.verified, changed) for own, changed in hooks.values()]
    assert found == [(1, 1, True, True), (0, 1, False, False)]
    assert (receipt.counted, receipt.verified, receipt.children) == (0, False, [])
    assert "compile=True" in receipt.reason


def test_the_table_is_printed(results, capsys):
    STUDY["show"](*results)
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "unmount - 0 True True 0 0 0" in rows
    assert "after compiling: counted 0 of 1, verified: False" in rows[-2]
