"""Attention sinks decide no search, of traces or of their rows."""

import numpy as np
import pytest

import manifold
from tests.support import BF16


def trace_with_norms(norms, seed=0):
    rows = np.random.default_rng(seed).normal(size=(len(norms), 16))
    rows *= (np.array(norms) / np.linalg.norm(rows, axis=1))[:, None]
    return rows.astype(np.float32)


# The first seven are SmolLM2-135M's norms.
@pytest.mark.parametrize(
    ("norms", "sinks"),
    [
        ([19842, 185], [0]),  # "Hi there", layer 15
        ([714, 98], [0]),  # layer 5
        ([325, 797], []),  # layer 29, where the first row is the smallest
        ([19448, 19448, 201], [0, 1]),  # "\n\nHello", layer 15
        ([667, 667, 106], [0, 1]),
        ([523, 101, 778, 102, 127, 71], [0, 2]),  # a chat turn, layer 5
        ([19865, 19865, 200], [0, 1]),
        ([1, 1, 9, 1], []),
        ([1, 1, 11, 1], [2]),
        ([1, 11], [1]),
        ([50, 0, 0, 0, 1], [0]),
        ([50, 0], []),
    ],
)
def test_a_trace_is_compared_by_the_mean_of_its_other_rows(local, norms, sinks):
    rows = trace_with_norms(norms)
    trace = local.add(rows, "m", 0)
    mean = local.add(np.delete(rows, sinks, axis=0).astype(float).mean(axis=0), "m", 0)
    assert trace.sinks == sinks
    assert local.compare(trace, mean).distance == 0


def test_the_projection_of_traces_is_that_of_their_means(local):
    traces = [trace_with_norms([900, 1, 1, 1], seed).astype(BF16) for seed in range(5)]
    for rows in traces:
        local.add(rows, "m", 0), local.add(rows[1:].astype(float).mean(axis=0), "m", 1)
    found, expected = (manifold.geometry.projection(local, layer=layer) for layer in (0, 1))
    assert [(p.x, p.y) for p in found.points] == [(p.x, p.y) for p in expected.points]


def test_positions_leave_out_sinks_unless_asked(store, cli):
    rows = [np.abs(trace_with_norms(norms, len(norms))) for norms in ([99, 1, 1], [99, 1], [99])]
    long, short, single = (store.add(each, "m", 0, policy="all") for each in rows)

    def found(**options):
        result = store.search_positions(long, 1, metric="dot", **options)
        return [(hit.state, hit.row) for hit in result.hits], result.pool, result.sinks

    hits, *counts = found()
    assert (sorted(row for _, row in hits), counts) == ([1, 2], [2, 3])
    hits, *counts = found(include_sinks=True)
    assert ({(state.id, row) for state, row in hits[:3]}, counts) == (
        {(state.id, 0) for state in (long, short, single)},
        [5, 0],
    )
    assert "Left out 3 attention sinks" in cli("positions", long.id)
    assert cli("positions", long.id, "--include-sinks", "--json")["pool"] == 5


def test_positions_say_which_layers_have_traces(local):
    direction = local.add(np.ones(16), "m", 3)
    assert local.search_positions(direction).pool == 0
    local.add(trace_with_norms([1, 1]), "m", 4)
    with pytest.raises(manifold.NotFound, match=r"No traces are in m layer 3.*m layer 4"):
        local.search_positions(direction)
