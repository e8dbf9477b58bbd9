"""`search_prompt` makes its query as `capture` made the stored States, and stores nothing."""

import pytest

import manifold
from manifold import InvalidInput
from tests.support import ids
from tests.support.engine_server import MODEL, engine_server
from tests.support.tiny_models import CHAT_TEMPLATE, save_tiny_model, tiny_engine, tiny_tokenizer

TEXTS = ["The soup was cold.", "A fine meal.", "We left early, and hungry."]
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def engine():
    return tiny_engine(name=MODEL, tokenizer=tiny_tokenizer(CHAT_TEMPLATE))


def assert_same(hits, expected):
    assert ids(hit.state for hit in hits) == ids(hit.state for hit in expected)
    assert [hit.score for hit in hits] == pytest.approx([hit.score for hit in expected], abs=1e-6)


@pytest.mark.parametrize(
    ("policy", "wrap"),
    [
        ("last", str),
        ("all", str),
        ("mean", lambda text: [{"role": "user", "content": text}]),
        ("last", lambda text: [SYSTEM, {"role": "user", "content": text}]),
    ],
)
def test_the_hits_are_those_of_the_same_text_once_captured(store, local, engine, policy, wrap):
    store.capture(engine, list(map(wrap, TEXTS)), 2, policy)
    before = local.storage.db.all("SELECT * FROM checksums")
    hits = store.search_prompt(engine, "Never again.")
    assert local.storage.db.all("SELECT * FROM checksums") == before
    (run,) = store.capture(engine, [wrap("Never again.")], 2, policy)
    assert_same(hits, store.neighbors(run.states[0]))


def test_a_mixed_pool_is_refused_until_an_option_or_a_filter_chooses(local, engine):
    rows = [{"text": text, "set": "raw"} for text in TEXTS]
    local.capture(engine, rows, [1, 2])
    local.capture(engine, TEXTS, 2, "mean")
    local.capture(engine, TEXTS, 2, chat=True)
    for options, message in [
        ({}, "Several spaces"),
        ({"layer": 2}, "policies last and mean"),
        ({"layer": 2, "policy": "last"}, "some as raw text"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            local.search_prompt(engine, TEXTS[1], **options)
    for options in ({"policy": "mean"}, {"policy": "last", "chat": True}, {"where": "set=raw"}):
        best, *_ = local.search_prompt(engine, TEXTS[1], 2, **options)
        assert (best.state.text, best.score) == (TEXTS[1], pytest.approx(1))


@pytest.mark.slow
def test_an_engine_on_a_server_shows_the_template_too(local, engine, inbox):
    local.capture(engine, TEXTS, 2, chat=True)
    with engine_server(inbox, engine=engine) as url:
        hits = local.search_prompt(manifold.VllmEngine(url), "Never again.")
    assert_same(hits, local.search_prompt(engine, "Never again.", chat=True))


def test_the_shell_takes_text_in_place_of_a_ref(cli, tmp_path):
    model = ("--model", save_tiny_model(tmp_path / "org" / "tiny"))
    cli("capture", *TEXTS, *model, "--policy", "mean")
    lines = cli("neighbors", "--text", TEXTS[1], *model, "-k", 1).splitlines()
    assert "1.000000" in lines[1] and TEXTS[1] in lines[1] and "pool of 3" in lines[2]
    assert "Give a REF" in cli("neighbors", "a", "--text", "b", status=2)
