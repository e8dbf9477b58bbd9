"""A run's States by their layer, and a trace's tokens by their place in the text."""

import pytest

from tests.support.tiny_models import tiny_engine


@pytest.fixture(scope="module")
def engine():
    return tiny_engine()


def test_states_are_found_by_their_layers_number(local, engine):
    (run,) = local.capture(engine, "Hello", layers=[2, 0])
    assert [state.layer for state in run.states] == [0, 2]
    assert run.by_layer == {0: run.states[0], 2: run.states[1]}


@pytest.mark.parametrize("span", ["prompt", "reply", "both"])
def test_a_hits_token_index_counts_from_the_prompts_first_token(local, engine, cli, span):
    run = local.generate(engine, "Abcde", policy="all", span=span, max_tokens=4, min_tokens=4)
    (trace,) = run.states
    prompt = local.tokens(run.conversation, 1).token_ids
    tokens, query = [*prompt, *run.token_ids], local.derive.reduce(trace, "last")
    local.derive.slice(trace, [-1, 1])
    hits = local.search_positions(query, k=100, include_sinks=True).hits
    assert len(hits) == trace.rows + 2
    for hit in hits:
        assert hit.token_id == tokens[hit.token_index]
        assert hit.position == hit.token_index - len(prompt) + 1
    header, first, *_ = cli("positions", query.id).splitlines()
    assert "token index" in header and first.split()[3] == str(hits[0].token_index)
