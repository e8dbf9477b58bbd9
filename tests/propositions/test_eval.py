"""`manifold eval`: its metric, its file and its refusals."""

import json
import sys

import numpy as np
import pytest

from manifold.errors import InvalidInput
from manifold.propositions.evaluation import (
    LABELS,
    LabelledSentence,
    Prediction,
    evaluate,
    read_rows,
)

ROWS = [
    {"text": "The run did not end.", "kind": "fact", "negated": True, "origin": "log:1"},
    {"text": "Thanks!", "kind": "none", "negated": False, "origin": "written"},
    {"text": "Why did it stop?", "kind": "fact", "negated": False, "origin": "written"},
]


@pytest.fixture
def labelled(tmp_path):
    path = tmp_path / "labelled.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return path


def f1_from_confusion(given, predicted, classes):
    confusion = np.zeros((classes, classes))
    np.add.at(confusion, (given, predicted), 1)
    precision, recall = (confusion.diagonal() / confusion.sum(axis) for axis in (0, 1))
    return 2 * precision * recall / (precision + recall)


def test_the_metric_agrees_with_a_confusion_matrix():
    random = np.random.default_rng(0)
    kinds = random.integers(len(LABELS), size=(2, 2000))
    negated = random.integers(2, size=(2, 2000))
    rows = [
        LabelledSentence(n, str(n), LABELS[kinds[0, n]], bool(negated[0, n]), None)
        for n in range(2000)
    ]

    def extract(text):
        return [Prediction(LABELS[kinds[1, int(text)]], negated[1, int(text)])]

    scores = evaluate(extract, rows).all
    expected = f1_from_confusion(*kinds, len(LABELS))
    assert list(scores.f1.values()) == pytest.approx(expected)
    assert scores.macro_f1 == pytest.approx(expected.mean())
    assert scores.negation_f1 == pytest.approx(f1_from_confusion(*negated, 2)[1])


def test_real_and_written_rows_are_scored_apart(cli, labelled):
    result = cli("eval", labelled, "--json")
    assert result["all"]["macro_f1"] == pytest.approx((2 / 3 + 1 + 0) / 3)
    assert result["all"]["f1"]["concept"] is None
    assert (result["real"]["rows"], result["real"]["negation_f1"]) == (1, 1)
    assert (result["written"]["rows"], result["written"]["negation_f1"]) == (2, None)
    assert "macro-F1 0.556 1.000 0.333" in " ".join(cli("eval", labelled).split())


def test_an_extractor_in_the_working_folder(cli, labelled, monkeypatch):
    monkeypatch.chdir(labelled.parent)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    labelled.with_name("silent_extractor.py").write_text("def extract(text): return None")
    result = cli("eval", labelled, "--extractor", "silent_extractor:extract", "--json")
    assert result["all"]["macro_f1"] == pytest.approx((0 + 1 / 2) / 2)


@pytest.mark.parametrize(
    ("extractor", "message"),
    [
        ("no_such_module:extract", "cannot be loaded"),
        ("json:no_such_function", "cannot be loaded"),
        ("json", "is not a function"),
        ("json:loads", "failed on line 1"),
        ("shlex:split", "objects with .kind and .negated"),
    ],
)
def test_a_bad_extractor_is_explained(cli, labelled, extractor, message):
    assert message in cli("eval", labelled, "--extractor", extractor, status=1)


@pytest.mark.parametrize(
    "line",
    [
        "not json",
        "7",
        '{"kind": "fact", "negated": false}',
        '{"text": 7, "kind": "fact", "negated": false}',
        '{"text": "It ran.", "kind": "opinion", "negated": false}',
        '{"text": "It ran.", "kind": "fact", "negated": "maybe"}',
    ],
)
def test_a_bad_line_is_named(labelled, line):
    labelled.write_text(f"{labelled.read_text()}\n{line}\n")
    with pytest.raises(InvalidInput, match="Line 5"):
        read_rows(labelled)


def test_labels_typed_by_hand_are_read(labelled):
    row = {"Text": "Why?", "Kind": "Unresolved question. ", "Negated": "FALSE", "origin": None}
    labelled.write_text(json.dumps(row) + "\r\n", encoding="utf-16")
    assert read_rows(labelled) == [LabelledSentence(1, "Why?", "unresolved_question", False, None)]


def test_a_missing_or_empty_file_is_explained(cli, labelled):
    labelled.write_text("\n")
    assert "holds no rows" in cli("eval", labelled, status=1)
    assert "There is no file" in cli("eval", labelled.with_name("other"), status=1)
    assert "cannot be read" in cli("eval", labelled.parent, status=1)
