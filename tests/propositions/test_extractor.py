"""The rule extractor: kinds, negation, spans, keys and Markdown."""

import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manifold import limits
from manifold.errors import InvalidInput, TooLarge
from manifold.propositions.evaluation import evaluate, read_rows
from manifold.propositions.extractor import NAME, VERSION, extract_propositions

REPLY = """\
Great question! Here are the results:

## Findings

1. **Layer 12** drifts by 0.5, e.g. on `a.b(). c`.
2. Check [the log. It is long](https://example.com/run_(1).log).
   - [x] The cache was
     stale

---

```python
x = 1. Never run this.
```

| Layer | Loss |
| --- | ---: |
| 12 | 0.31 |

> The run took nine minutes.

    indented = "code"

Hope that helps!
"""


def texts(source):
    return [proposition.text for proposition in extract_propositions(source)]


def test_a_code_word_is_one_relationship():
    (found,) = extract_propositions("Hamburger is our code word")
    assert (found.kind, found.binds) == ("relationship", ("hamburger", "code word"))
    assert {"hamburger", "code word"} <= set(found.keys)
    assert (found.extractor, found.extractor_version) == (NAME, VERSION)


@pytest.mark.parametrize(
    ("sentence", "binds"),
    [
        ("Thanks, our code word is **hamburger**.", ("code word", "hamburger")),
        ("Mia is Tom's sister.", ("mia", "tom sister")),
        ("The probe depends on `torch`.", ("probe", "torch")),
        ("It belongs to Ana.", None),
    ],
)
def test_the_sides_of_a_relationship(sentence, binds):
    (found,) = extract_propositions(sentence)
    assert (found.kind, found.binds) == ("relationship", binds)


@pytest.mark.parametrize("between", [" ", "\n", "\r\n\r\n", "\n- "])
def test_a_statement_and_its_denial_stay_apart(between):
    sentences = [
        "Deployment is allowed.",
        "Deployment is not allowed.",
        "No need to retry.",
        "Whenever it fails, check the log.",
    ]
    together = extract_propositions(between.join(sentences))
    apart = [found for sentence in sentences for found in extract_propositions(sentence)]
    for found in (together, apart):
        assert [each.text for each in found] == sentences
        assert [each.negated for each in found] == [False, True, True, False]
        assert ["deployment" in each.keys for each in found] == [True, True, False, False]


@pytest.mark.parametrize(
    ("sentence", "kind"),
    [
        ("I can't work out why the loss jumps.", "unresolved_question"),
        ("Can you explain why it fails?", "unresolved_question"),
        ("Could you rerun it with seed 3?", "obligation"),
        ("Marco, rerun the sweep.", "obligation"),
        ("It hit me that we must rerun the sweep.", "realization"),
        ("We agreed that Lee should check the plots.", "decision"),
        ("We\u2019ll use Postgres.", "decision"),
        ("Overfitting is when a model memorises noise.", "concept"),
        ("A cache trades memory for speed.", "insight"),
        ("Sorry, the build failed on ARM.", "fact"),
        ("Thanks to the cache, it takes two seconds.", "fact"),
        ("Hamburger.", "fact"),
        ("Blue cheese.", "fact"),
    ],
)
def test_kinds(sentence, kind):
    assert [found.kind for found in extract_propositions(sentence)] == [kind]


@pytest.mark.parametrize(
    "filler", ["", " \n", "...", "🎉", "Hey Mel!", "Mm-hmm, yeah.", "Who cares?", "https://a.org/b"]
)
def test_filler_is_dropped(filler):
    assert texts(filler) == []


@pytest.mark.parametrize(
    ("sentence", "negated"),
    [
        ("If it fails, don't retry.", True),
        ("I realized that the hook wasn't attached.", True),
        ("Nothing changed, but the loss fell.", True),
        ("If it doesn't fail, ship the build.", False),
        ("The loss fell, but nothing else changed.", False),
        ("We use cosine, not dot.", False),
        ("I didn't know that Lee had left.", False),
        ("I don't know whether it scales.", False),
        ("A root is a State that has no parent.", False),
        ("The index is not only small but quick.", False),
    ],
)
def test_only_the_main_clause_can_be_negated(sentence, negated):
    assert [found.negated for found in extract_propositions(sentence)] == [negated]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Lee and J. Ito ran v2.1 in the U.S. on approx. 3.5 GB.", "It failed."],
        ["We tried norms, means, etc.", "The loss fell."],
        ["The page is https://example.com/a.B?c=1.", '"Quiet Harbor" failed.'],
        ["**The run failed.**", "*Seed 3* passed."],
        ['Lee asked "why?" and left.', "the run went on... and on."],
    ],
)
def test_sentence_boundaries(sentences):
    assert texts(" ".join(sentences)) == sentences


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_markdown_reply(line_end):
    assert [text.replace(line_end, "\n") for text in texts(REPLY.replace("\n", line_end))] == [
        "**Layer 12** drifts by 0.5, e.g. on `a.b(). c`.",
        "Check [the log. It is long](https://example.com/run_(1).log).",
        "The cache was\n     stale",
        "12 | 0.31",
        "The run took nine minutes.",
    ]


@pytest.mark.parametrize(
    ("reply", "sentences"),
    [
        ("> [!NOTE]\n> Never share it.", ["Never share it."]),
        ("\\[\nx = 1\n\\]\nThe loss fell.", ["The loss fell."]),
        ("Steps:\n\n1. Run this:\n\n```\nmake\n```\n**Pros:**\n- It is fast.", ["It is fast."]),
        ("**Our code word is hamburger**", ["**Our code word is hamburger**"]),
        (
            f"Server: {'the big host ' * 5}here\nOwner: Ana",
            [f"Server: {'the big host ' * 5}here", "Owner: Ana"],
        ),
    ],
)
def test_labels_and_mathematics_are_not_statements(reply, sentences):
    assert [found.text for found in extract_propositions(reply)] == sentences


def test_lacking_something_is_not_a_denial():
    assert not extract_propositions("We shipped it with no tests.")[0].negated


def test_keys_hold_no_markup_or_urls():
    (found,) = extract_propositions("Use _mean_ <b>[pool](http://a.org/x)</b> at www.b.org/y.")
    assert found.keys == ["use", "mean", "pool", "use mean", "mean pool"]


def test_other_scripts_are_split_on_their_own_stops():
    found = extract_propositions("暗号是汉堡。你记得吗\uff1fयह सही है। Это не работает. هل نجح؟")
    assert [(each.text, each.kind) for each in found] == [
        ("暗号是汉堡。", "fact"),
        ("你记得吗\uff1f", "unresolved_question"),
        ("यह सही है।", "fact"),
        ("Это не работает.", "fact"),
        ("هل نجح؟", "unresolved_question"),
    ]


PIECES = [*"\n\r\t .?*_`|>#-:,[]()。\ufeff\u2028İ", "```", "---", "1. ", "is ", "not ", "our name"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=40).map("".join))
def test_spans_are_verbatim_and_in_order(source):
    reached = 0
    for found in extract_propositions(source):
        start, end = found.span
        assert reached <= start < end
        assert found.text == source[start:end] == found.text.strip()
        reached = end


@pytest.mark.parametrize(
    "unit", [*"a .(`*_[|>-\n汉", "[a](", "<b ", "- ", "www.", "a.", "not ", "a\n", "?) ", "|-"]
)
def test_repetitive_text_takes_linear_time(unit):
    extract_propositions("Loading is not timed. This does it.")
    start = time.process_time()
    extract_propositions(f"It ran. So {unit * (50_000 // len(unit))}x\n{unit * 50_000}x")
    assert time.process_time() - start < 5


def test_the_longest_text_is_read_and_a_longer_one_refused():
    longest = "It ran. The end is here.".rjust(limits.TEXT_LENGTH, "x")
    assert texts(longest)[-1] == "The end is here."
    with pytest.raises(TooLarge):
        extract_propositions(longest + "x")


@pytest.mark.parametrize("value", [None, b"It ran.", 7, ["It ran."], "\ud800"])
def test_only_text_is_taken(value):
    with pytest.raises(InvalidInput):
        extract_propositions(value)


def test_importing_does_not_load_spacy():
    code = "import sys, manifold.propositions.extractor; sys.exit('spacy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_rules_keep_their_scores(shared_data):
    rows = read_rows(shared_data / "propositions" / "dev.jsonl")
    scores = evaluate(extract_propositions, rows).all
    assert scores.macro_f1 >= 0.60
    assert scores.negation_f1 >= 0.80


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("I'm glad that the code word is walnut.", [("relationship", False)]),
        ("So glad we decided to use Postgres!", [("decision", False)]),
        ("Sorry to say the build did not pass.", [("fact", True)]),
        ("Thanks for telling me that Lee moved to Lisbon.", [("fact", False)]),
        ("Great to hear that the loss fell.", [("fact", False)]),
        ("I'm glad that you liked it!", []),
        ("Glad I could help.", []),
        ("Sorry that happened to you.", []),
        ("Thanks for that lovely picture!", []),
    ],
)
def test_a_statement_inside_a_courtesy_is_kept(sentence, expected):
    assert [(each.kind, each.negated) for each in extract_propositions(sentence)] == expected
