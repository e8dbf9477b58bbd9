"""Reprs, and the tables that a notebook shows."""

from xml.etree import ElementTree

import numpy as np

import manifold
from tests.support.tiny_models import tiny_engine

ODD = '<script>$x$ & "y"</script>\x1b[31m\u202e'
ESCAPED = '<script>$x$ & "y"</script>\\x1b[31m\\u202e'


def rows_of(shown):
    """Parse a table, so that text which had become markup would show."""
    header, *body = (
        [c.text for c in row] for row in ElementTree.fromstring(shown._repr_html_()).iter("tr")
    )
    return [dict(zip(header, row, strict=True)) for row in body]


def test_hits_are_a_list_that_shows_as_a_table_of_text(store):
    rows = np.float32([[1, n] for n in range(30)])
    labels = [{ODD: n, "score": "own"} for n in range(30)]
    added = store.add_many(rows, "m", 0, texts=[ODD] * 30, metadata=labels)
    hits = store.search([1, 0], "m", 0, k=25)
    assert isinstance(hits, list) and hits == list(hits) and hits.pool == 30
    assert repr(hits).startswith(f"[<Hit 1.0000 {added[0][:8]}>,\n <Hit 0.7071")
    assert repr(hits).endswith("... and 5 more]")
    table = rows_of(hits)
    assert [row[ESCAPED] for row in table] == list(map(str, range(20)))
    second = [table[1][key] for key in ("score", "metadata.score", "State", "text")]
    assert second == ["0.7071", "own", added[1][:8], ESCAPED]
    assert "25 of 30 States by cosine; the first 20" in hits._repr_html_()
    assert rows_of(store.states())[3] == rows_of(store.get(added[3]))[0]
    assert rows_of(store) == [{"model": "m", "width": "2", "layers": "0", "States": "30"}]


def test_a_scopes_words_are_in_no_repr_and_no_table(store):
    engine = tiny_engine()
    store.remember("My PIN is swordfish.", scope="ana")
    run = store.generate(engine, "Is my PIN swordfish?", recall=True, scope="ana", max_tokens=3)
    store.annotate(run.states, {"note": "swordfish"})
    runs = store.capture(engine, [{"text": "A public line.", "label": 1}])
    hits, found = store.neighbors(runs[0].states[-1]), store.search_text("swordfish")
    assert run.recalled.passages and hits and found
    for shown in (run, runs, run.states[-1], store.states(), hits, found):
        html = shown._repr_html_() if hasattr(shown, "_repr_html_") else ""
        assert "swordfish" not in f"{shown!r} {shown} {html}"
    assert "text" not in rows_of(run)[0]
    assert repr(run).startswith(f"<Run {run.request_id}: 3 tokens") and "recalled" in repr(run)
    assert (rows_of(runs)[0]["text"], rows_of(runs)[0]["label"]) == ("A public line.", "1")


def test_what_has_lost_its_store_still_shows(tmp_path):
    with manifold.open(tmp_path / "a\u202eb") as store:
        assert store._repr_html_() is None and store.states()._repr_html_() is None
        state = store.add([1.0, 2.0], "m", 0, "Ghost", text="Boo.")
        assert repr(store) == f"<Store {tmp_path}/a\\u202eb: 1 State>"
        store.remove(state)
        for each in (state, state.model_copy()):
            assert rows_of(each)[0]["State"] == str(state) and "Boo" not in each._repr_html_()
