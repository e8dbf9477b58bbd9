"""The Conversations and Recall pages in a real browser, on the demo's chats and awkward ones."""

import re
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

import manifold
from manifold import operations
from manifold.cli import demo
from manifold.schemas.exchanges import Recording
from tests.api.explorer.browser import assert_views_fit_a_phone, chromium
from tests.api.explorer.sample_store import MARKUP, REVERSING
from tests.support import dialogue, serving, write_transcript

pytestmark = pytest.mark.slow

CITY = "Which city do I live in?"
ODD = f"{MARKUP} /%&#1?" + "w" * 90
ODD_WORDS = f"😀 {MARKUP} {REVERSING} I live in Bath. " + "x" * 300


def fill(store, folder):
    demo.add_chats(store)
    turns = [
        *(turn for n in range(55) for turn in dialogue(f"note {n}", f"Note {n}.", scope="many")),
        *dialogue("long", *(f"Line {n}." for n in range(1, 121))),
        *dialogue(ODD, ODD_WORDS, "Noted.", scope=ODD, time=MARKUP),
        *dialogue("secret", "My PIN is 4711, so keep it safe.", "I will.", scope="cy"),
    ]
    store.ingest(write_transcript(folder / "t.jsonl", turns))
    trace = store.search_text("Porto", scope="ana", speaker="user")[0].states[0]
    recall_by_hand(store, "asks", "cy", "secret#1", [])
    mount = {"source": trace.id, "model": trace.model, "engine": "e", "alpha": 1, "counted": 0}
    recall_by_hand(store, "unproven", "ana", "news#1", [mount])
    store.erase_conversation("secret")


def recall_by_hand(store, name, scope, source, mounts):
    """Record a reply that was given the start of a turn, as an engine elsewhere would."""
    key = store.backend.call(operations.get_history, source).key
    exchange = {
        "model": "org/m",
        "request_id": name,
        "conversation": name,
        "scope": scope,
        "messages": [{"speaker": "user", "text": "Go on."}],
        "reply": "Very well.",
        "recalled": {"spans": [(key, 0, 14)], "receipts": [name] * len(mounts)},
    }
    reports = [each | {"id": name, "request_ids": [name]} for each in mounts]
    store.backend.call(operations.record_exchanges, Recording(exchanges=[exchange], mounts=reports))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    with chromium() as browser, manifold.open(folder / "store") as store:
        fill(store, folder)
        with serving(store) as url:
            yield SimpleNamespace(browser=browser, store=store, url=url)


def turn(page, position):
    return page.get_by_role("article", name=f"Turn {position}", exact=True)


def link(within, name):
    return within.get_by_role("link", name=name, exact=True)


def test_the_list_is_by_scope_newest_first_and_paged(site, tab):
    page = tab.open("conversations")
    names = page.locator("tbody [data-item]")
    everything = [each.name for each in site.store.conversations()]
    expect(names).to_have_text(everything[:50])
    expect(page.get_by_role("row").filter(has=link(page, "secret"))).to_contain_text("Erased")
    link(page, "Next page").click()
    expect(names).to_have_text(everything[50:])

    link(page, "ana 5").click()
    expect(names).to_have_text(["unproven", "geography", "weekend", "news", "about-me"])
    link(page, "No scope 1").click()
    expect(names).to_have_text(["long"])


def test_a_reply_shows_its_recall_receipt_checkpoint_and_branch(site, tab):
    page = tab.open("conversation/weekend")
    reply = turn(page, 2)
    (receipt,) = site.store.receipts(site.store.select("conversation/weekend")[0].request_id)
    expect(reply).to_contain_text("1 passage, delivered as a State")
    expect(reply.get_by_role("blockquote")).to_have_text("I live in Porto now.")
    reply.get_by_text("Verified", exact=True).click()
    expect(reply.get_by_text(f"{receipt.counted} of {receipt.expected} expected")).to_be_visible()
    expect(reply).to_contain_text(re.compile(r"Weekend notes \w{8} · compact, lossy"))
    expect(turn(page, 4)).to_contain_text("delivered as text")
    expect(turn(page, 4).locator(".receipt")).to_have_count(0)

    link(reply, "geography").click()
    expect(tab.section("Branches from")).to_contain_text(site.store.turns("weekend")[1].text)
    link(tab.section("Branches from"), "turn 2 of weekend").click()
    expect(link(reply, "2")).to_be_focused()

    reply.locator(".captured a").first.click()
    expect(tab.section("Turn")).to_contain_text("delivered as a State")
    link(tab.section("Turn"), "turn 2 of weekend").click()
    expect(reply).to_have_attribute("aria-current", "location")


def test_no_mount_is_claimed_without_proof_and_erased_words_show_as_erased(tab):
    page = tab.open("conversation/unproven")
    expect(turn(page, 2)).to_contain_text("no receipt proves the mount")
    expect(turn(page, 2)).to_contain_text("Not verified")
    expect(turn(page, 2)).not_to_contain_text("delivered")

    expect(tab.open("conversation/secret").locator(".said")).to_have_text(["Erased", "Erased"])
    expect(turn(tab.open("conversation/asks"), 2).get_by_role("blockquote")).to_have_text("Erased")


def test_a_search_leads_to_its_turn_in_a_long_conversation_by_keyboard(tab):
    page = tab.open("search?q=98")
    page.keyboard.press("ArrowDown")
    expect(link(page, "turn 98 of long")).to_be_focused()
    page.keyboard.press("Enter")
    expect(link(page, "98")).to_be_focused()
    expect(turn(page, 98)).to_be_in_viewport()
    expect(page.locator("article .said")).to_have_text([f"Line {n}." for n in range(51, 101)])
    page.keyboard.press("ArrowDown")
    expect(link(page, "99")).to_be_focused()

    pages = page.get_by_role("navigation", name="Pages", exact=True)
    link(pages, "Later").click()
    expect(page.get_by_role("article")).to_have_count(20)
    pages.get_by_label("Go to turn").fill("7")
    page.keyboard.press("Enter")
    expect(link(page, "7")).to_be_focused()
    expect(tab.open("conversation/long?turn=500").get_by_text("last turn is 120")).to_be_visible()
    expect(tab.open("conversation/nobody").locator("h1")).to_have_text("No such conversation")


def test_recall_keeps_to_one_scope_and_shows_what_superseded_what(tab):
    page = tab.open("recall")
    expect(page.get_by_label("Question")).to_be_focused()
    page.keyboard.type(CITY)
    page.keyboard.press("Enter")
    expect(tab.section("No offer")).to_have_text(re.compile("Nothing said without a scope has"))

    given = tab.section("What a new chat would be given").get_by_role("blockquote")
    page.get_by_label("Scope", exact=True).select_option("ana")
    expect(given).to_have_text(["I live in Porto now."])
    stale = page.locator(".superseded")
    expect(stale.locator("mark")).to_have_text(["I live in Lisbon.", "I live in Porto now."])
    expect(page.locator("main")).not_to_contain_text("Oslo")

    page.get_by_label("Scope", exact=True).select_option("ben")
    expect(given).to_have_text(["I live in Oslo."])
    expect(page.locator("main")).not_to_contain_text("Porto")


def test_a_scope_can_be_typed_where_there_are_too_many_to_list(tab):
    page = tab.page
    with page.route("**/v1/scopes", lambda r: r.continue_(url=f"{r.request.url}?limit=1")):
        expect(tab.open("conversations").get_by_text("and 4 smaller scopes")).to_be_visible()
        page.get_by_label("Scope", exact=True).fill("ben")
        page.keyboard.press("Enter")
        expect(page.locator("tbody [data-item]")).to_have_text(["home", "hello"])


def test_each_page_fits_a_phone_and_keeps_text_as_text(tab):
    odd = quote(ODD, safe="")
    views = {
        "conversations": MARKUP,
        f"conversations?scope={odd}": ODD,
        f"conversation/{odd}": ODD_WORDS,
        "conversation/unproven": "Not verified",
        "conversation/long": "Page 1 of 3",
        f"recall?scope={odd}&q={quote(CITY)}": f"😀 {MARKUP}",
        f"recall?scope={odd}&q=zebra": "has those words",
        f"recall?scope=ana&q={quote(CITY)}": "Superseded by",
    }
    assert_views_fit_a_phone(tab, views)
