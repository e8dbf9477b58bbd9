"""The guide to labelled data runs as it is written, on a real model and a public data set."""

import numpy as np
import pytest

from tests.docs.manual import blocks, guide


@pytest.mark.slow
def test_the_guide_goes_from_a_table_to_a_merged_store(tmp_path, monkeypatch):
    pytest.importorskip("vaderSentiment")
    monkeypatch.chdir(tmp_path)
    exec(blocks(guide("labels").read_text(), "py")[0], names := {})
    table, shared = names["table"], names["shared"]

    words = shared.select("metadata/test=*")
    assert [
        {"prompt": state.text} | {key: state.metadata[key] for key in ("score", "happy", "test")}
        for state in words
    ] == table
    assert names["hit"].state.metadata["score"] >= 2.5

    held_out = np.mean([row["happy"] for row in table if row["test"]])
    assert names["accuracy"] > max(held_out, 1 - held_out) + 0.1

    vectors = np.concatenate([state.tensor for state in words]).astype(np.float64)
    is_happy = np.array([row["happy"] for row in table])
    expected = vectors[is_happy].mean(0) - vectors[~is_happy].mean(0)
    np.testing.assert_allclose(shared.get("Joy").tensor[0], expected, atol=1e-4)
    assert [receipt.verified for receipt in shared.receipts("Joy")] == [True]
