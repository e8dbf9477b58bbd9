"""The KV persistence study on a tiny random model: what must hold whatever the weights."""

import runpy

import pytest

import manifold
from tests.support import ROOT
from tests.support.tiny_models import DEPTH, save_tiny_model

STUDY = runpy.run_path(str(ROOT / "examples" / "experiments" / "kv_persistence.py"))
LAST = DEPTH - 1


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kv")
    with manifold.open(folder / "store") as store:
        found = STUDY["study"](store, str(save_tiny_model(folder / "model")), STUDY["PAIRS"][:2])
        assert [receipt.counted for receipt in store.receipts()] == [10] * 2 * 3 * 5
    return found


@pytest.mark.parametrize("layer", [1, 2, LAST])
def test_ten_writes_land_on_ten_positions_and_act_only_through_their_entries(results, layer):
    for pair in results[layer]:
        assert pair["1 ten applications, verified"]
        assert pair["2 exactly ten positions written"]
        assert pair["5 KL from clear in the window, millinats"] > 0
        assert not pair["4 with those entries put back, later logits differ"]
        assert pair["a clear run afterwards is bit-identical"]


@pytest.mark.parametrize("layer", [1, 2])
def test_a_write_before_a_projection_persists_with_the_tokens_held(results, layer):
    for pair in results[layer]:
        assert pair["3 keys and values differ at just those"]
        assert not pair["3 whole cache bit-identical"]
        assert 0 < pair["4 later attention on them, %"] < 100
        assert pair["4 later attention on them, %"] != pair["4 the same in the clear run, %"]
        assert pair["5 every later child State differs"]
        assert pair["5 every later logit row differs"]
        assert pair["6 KL from shuffled after it"] > 0


def test_a_write_after_the_last_block_leaves_no_bit_behind(results):
    for pair in results[LAST]:
        assert pair["3 whole cache bit-identical"]
        assert not pair["3 keys and values differ at just those"]
        assert pair["5 later States and logits bit-identical"]
        assert pair["5 KL from clear after it"] == pair["6 KL from shuffled after it"] == 0
        # The confound: without held tokens, this placement too can seem to persist.
        assert (
            pair["6 free: later logits differ from clear"]
            == pair["6 free: tokens differ from clear"]
        )
        assert not pair["6 free: first differ after the window"]


@pytest.mark.parametrize("layer", [1, 2])
def test_a_runs_own_trace_rebuilds_the_cache_above_it(results, layer):
    for pair in results[layer]:
        assert pair["rebuilt step by step: bit-identical"]
        assert pair["rebuilt in one pass: relative error"] < 1e-5
        assert pair["rebuilt from the clear trace: relative error"] > 1e-2


def test_the_table_has_a_column_for_each_layer(results, capsys):
    STUDY["show"](results)
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "3 whole cache bit-identical 0 of 2 0 of 2 2 of 2" in rows
    assert "rebuilt step by step: bit-identical 2 of 2 2 of 2 -" in rows
