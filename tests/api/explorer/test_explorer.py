"""The explorer in a real browser."""

import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import get_args
from urllib.parse import quote, urlsplit

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

import manifold
from manifold.api import explorer
from manifold.api.middleware.guards import ApiKeys
from manifold.schemas.literals import Ancestry, EdgeKind, ExportFormat, Metric, PropositionKind
from tests.api.explorer.browser import PHONE, assert_views_fit_a_phone, chromium
from tests.api.explorer.sample_store import (
    CHAT,
    DEMO,
    LONG_NAME,
    MARKUP,
    ODD_MODEL,
    ODD_NAME,
    ODD_TEXT,
    REVERSING,
    fill,
)
from tests.support import serving

KEYS = ApiKeys("wríte", "read")


REVIEWS = "model=org/reviews"
LABELS = [
    {
        "mood": "glad" if n % 3 else "sad",
        "score": n / 10,
        "votes": 2**n if n < 40 else "unknown",
        "author": f"user {min(n, 45)}",
        "mixed": [1, "1", True, None][n % 4],
    }
    for n in range(60)
]
AWKWARD = {MARKUP: MARKUP, "note": REVERSING, "w" * 150: "w" * 5000}


def add_reviews(store):
    rows = np.random.default_rng(8).normal(size=(len(LABELS), 8))
    texts = [f"Review {n}." for n in range(len(LABELS))]
    store.name(store.add_many(rows, "org/reviews", 0, texts=texts, metadata=LABELS)[0], "Review")
    for n in range(2):
        store.add(rows[n], "org/awkward", 0, f"Awkward {n}", text=ODD_TEXT, metadata=AWKWARD)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explorer")
    with chromium() as browser, manifold.open(folder / "store") as store:
        fill(store, folder)
        add_reviews(store)
        with serving(store) as url, serving(store, KEYS) as locked:
            yield SimpleNamespace(browser=browser, store=store, url=url, locked=locked)


def fresh_state(site, seed):
    return site.store.add(np.random.default_rng(seed).normal(size=8), "org/spare", 0)


def test_every_view_fits_a_phone_keeps_text_as_text_and_asks_only_public_routes(site, tab):
    odd = f"model={quote(ODD_MODEL, safe='')}"
    views = {
        "states": "newest first",
        f"states?{odd}": ODD_NAME,
        "search?q=kiln": ODD_TEXT,
        f"search?q={quote(MARKUP)}": ODD_NAME,
        f"state/{quote(ODD_NAME, safe='')}": "Not verified",
        "state/Trace": "Norms by position",
        f"projection?{odd}&state={site.store.get(ODD_NAME).id}": MARKUP,
        f"geometry/health?model={DEMO}": "6 of 576",
        f"geometry/divergence?model={DEMO}": "Mean cosine distance",
        f"geometry/trajectories?{odd}": "Each line is one trace",
        f"geometry/dimension?model={DEMO}": "Distinct points",
        "reports": MARKUP,
        f"states?model={CHAT}": LONG_NAME,
        "states?model=org/awkward&where=note>A": ODD_TEXT,
        "state/Awkward 0": "w" * 5000,
        f"projection?model=org/awkward&colour={quote(MARKUP)}": MARKUP,
        f"projection?model=org/awkward&colour={'w' * 150}": "w" * 5000,
        "nowhere": "No such page",
    }
    assert_views_fit_a_phone(tab, views)

    assert tab.refusals == []
    documented = httpx.get(f"{site.url}/openapi.json", timeout=120).json()["paths"]
    routes = re.compile("|".join(re.sub(r"{\w+}", "[^/]+", path) for path in documented))
    for request in tab.requests:
        path = urlsplit(request.url).path
        assert request.url.startswith(f"{site.url}/")
        assert path in explorer.PAGE.paths() or routes.fullmatch(path), path


def test_a_states_page_shows_what_the_store_holds(site, tab):
    page = tab.open("state/Manifold Ghost")
    state = site.store.get("Manifold Ghost")
    expect(tab.section("Provenance")).to_contain_text(state.hash)
    assert page.locator(".graph a").count() == 5
    assert page.locator(".edge-label").all_text_contents() == ["turn"] * 4

    page.get_by_label("Metric").select_option("dot")
    page.get_by_label("Show").select_option("5")
    page.reload()
    hits = site.store.neighbors(state, k=5, metric="dot")
    rows = tab.settled().locator(".neighbors tbody")
    assert rows.locator(".id").all_text_contents() == [hit.state.id[:8] for hit in hits]
    assert rows.locator("svg").count() == 0  # No line that could pass for an edge.

    # The dots stand on the histogram's own axis.
    ticks = page.locator(".neighbors [aria-label='x-axis tick label'] text").all()
    values = [float(tick.text_content().replace(",", "")) for tick in ticks]
    expected = np.polyval(np.polyfit(values, centres(ticks), 1), [hit.score for hit in hits])
    np.testing.assert_allclose(centres(rows.locator(".score").all()), expected, atol=2)


def centres(elements):
    return [box["x"] + box["width"] / 2 for box in (each.bounding_box() for each in elements)]


def test_propositions_are_marked_by_code_point_even_where_they_overlap(tab):
    said = tab.open(f"state/{quote(ODD_NAME, safe='')}").locator(".said").last
    assert said.text_content() == ODD_TEXT
    assert said.locator("mark").all_text_contents() == ["The kiln ", "is hot", "."]
    labels = [mark.get_attribute("data-label") for mark in said.locator("mark").all()]
    assert labels == [None, "insight", "fact"]


def test_gaps_sinks_and_unknown_ancestry_are_shown(site, tab):
    page = tab.open("state/Trace")
    parent = page.locator(".node.gap", has_text="has not arrived")
    child = page.locator(".node.gap", has_text="was removed")
    left, middle, right = centres([parent, page.locator(".node[aria-current]"), child])
    assert left < middle < right
    expect(tab.section("Lineage")).to_contain_text("Its parent ffffffff has not arrived")
    expect(tab.section("Norms by position")).to_contain_text(
        "that search leaves out: this trace has 1."
    )
    expect(tab.section("Neighbours")).to_contain_text("A trace is scored by the mean of its rows")
    tab.open(f"state/{fresh_state(site, 1).id}")
    expect(page.locator(".node.unknown")).to_have_count(1)
    expect(tab.section("Text")).to_contain_text("No turn")


def test_a_traces_positions_are_explained(tab):
    norms = {"norms": [1, 2, 3], "positions": [-1, 0, 1], "sinks": []}
    tab.page.route("**/norms", lambda route: route.fulfill(json=norms))
    tab.open("state/Trace")
    expect(tab.section("Norms by position")).to_contain_text("0 is the prompt's last token")


def test_the_list_pages_and_filters(site, tab):
    page = tab.open("states?model=org/plain")
    ids = [state.id[:8] for state in site.store.states("org/plain")][::-1]
    expect(page.locator("tbody .id")).to_have_text(ids[:100])
    fresh = site.store.add(np.ones(8), "org/plain", 3)
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("tbody .id")).to_have_text(ids[100:200])
    page.get_by_role("link", name="First page").click()
    expect(page.locator("tbody .id")).to_have_text([fresh.id[:8], *ids[:99]])
    page.get_by_role("link", name=DEMO).click()
    tab.settled().get_by_label("Layer").select_option("29 residual")
    expect(page.locator("tbody tr")).to_have_count(41)
    page.get_by_label("Named only").check()
    expect(page.locator("tbody tr")).to_have_count(4)
    expect(page.get_by_label("Named only")).to_be_focused()
    expect(page).to_have_url(re.compile("named_only=true"))


def test_lists_say_what_a_state_is_about_and_a_long_name_squeezes_nothing(tab):
    page = tab.open(f"states?model={CHAT}")
    about = page.locator("td.about")
    expect(about).to_have_text(["teaMilk?", "teaHot?", REVERSING, "Why is the sky blue?"])
    assert about.first.bounding_box()["width"] > 250

    tab.open("state/tea1")
    expect(tab.section("Neighbours")).to_contain_text("Why is the sky blue?")
    expect(tab.section("Neighbours")).not_to_contain_text("cmpl-")

    tab.open(f"projection?model={CHAT}")
    expect(page.locator(".groups > *")).to_have_text(["tea2", "Other States2"])
    assert page.locator(".point[style*=series]").count() == 2


def reviews(keep):
    """The texts of the reviews whose labels pass a test, newest first."""
    return [f"Review {n}." for n, labels in enumerate(LABELS) if keep(labels)][::-1]


def test_the_list_is_filtered_by_keyboard_from_suggestions_and_the_address_holds_it(tab):
    page = tab.open(f"states?{REVIEWS}")
    field, offers = page.get_by_label("Where"), page.locator(".offer")
    texts = page.locator("td.about > div:first-child")
    expect(offers).to_have_text(sorted(LABELS[0]))
    expect(page.locator(".tags").first).to_contain_text("mood glad score 5.9")

    field.fill("oo")
    for shown, keys in ((["mood"], 1), (["mood=glad 40", "mood=sad 20"], 2)):
        expect(offers).to_have_text(shown)
        for key in [*["ArrowDown"] * keys, "Enter"]:
            page.keyboard.press(key)
    expect(texts).to_have_text(reviews(lambda each: each["mood"] == "sad"))
    expect(field).to_be_focused()
    page.keyboard.type("score >= 3\n")
    both = reviews(lambda each: each["mood"] == "sad" and each["score"] >= 3)
    expect(texts).to_have_text(both)
    page.reload()
    expect(texts).to_have_text(both)

    field.fill("moods=sad")
    field.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean 'mood'?")
    expect(field).to_have_value("moods=sad")
    tab.press("Remove mood=sad")
    expect(texts).to_have_text(reviews(lambda each: each["score"] >= 3))

    tab.open(f"states?{REVIEWS}&where=score")
    expect(page.get_by_role("alert")).to_contain_text("is not a filter")
    tab.press("Remove score")
    expect(texts).to_have_count(len(LABELS))
    assert tab.open("states?model=org/plain").locator(".filter").count() == 0


def test_a_states_page_shows_its_labels_and_filters_its_neighbours(site, tab):
    page = tab.open("state/Review")
    expect(tab.section("Text")).to_contain_text("Review 0.")
    page.get_by_label("Where").fill("mixed=true")
    page.keyboard.press("Enter")
    hits = site.store.neighbors("Review", where={"mixed": True})
    for _ in range(2):
        expect(page.locator(".neighbors .id")).to_have_text([hit.state.id[:8] for hit in hits])
        page.reload()
    tab.section("Labels").get_by_role("link", name="sad").click()
    expect(page.locator(".subtitle")).to_have_text("20 States, newest first")


def test_the_projection_is_marked_by_categories_and_by_numbers(site, tab):
    def marks():
        styles = "(all) => all.map((e) => [getComputedStyle(e).fill, e.getAttribute('d')])"
        return Counter(map(tuple, tab.settled().locator(".point").evaluate_all(styles)))

    page = tab.open(f"projection?{REVIEWS}&colour=mixed")
    legend, choice = page.locator(".groups > *"), page.get_by_label("Colour by")
    expect(legend).to_have_text(["true15", "115", '"1"15', "No value15"])
    assert list(marks().values()) == [15] * 4 and len({shape for _, shape in marks()}) == 4

    choice.select_option("author")
    expect(legend.first).to_have_text("user 4515")
    expect(legend.last).to_have_text("6 other values6")
    assert len({shape for _, shape in marks()}) == 11

    choice.select_option("votes")  # Equal steps would put nearly all of these in the lowest.
    expect(legend.last).to_have_text("unknown20")
    assert sorted(marks().values())[:-1] == pytest.approx([40 / 6] * 6, abs=2)

    choice.select_option("score")
    steps = ["5 and over", *(f"{n} to {n + 1}" for n in (4, 3, 2, 1)), "under 1"]
    expect(legend).to_have_text([f"{step}10" for step in steps])
    tab.press("2 to 3 10")
    page.reload()
    picked = tab.settled().locator(".point:not(.faded)")
    picked.nth(int(np.argmax(centres(picked.all())))).click(force=True)
    expect(tab.section("Chosen State")).to_contain_text(re.compile(r"Review (2\d)\..*score 2"))
    assert picked.count() == 10

    page.get_by_label("Where").fill("mood=sad")
    page.keyboard.press("Enter")
    expect(page.locator(".point")).to_have_count(20)
    page.keyboard.type("score>9\n")
    expect(page.locator(".empty")).to_have_text("No State fits the filter.")


def test_a_phone_keeps_the_percentile(tab):
    tab.page.set_viewport_size(PHONE)
    titles = tab.open("state/Manifold Ghost").locator(".neighbors th:visible")
    expect(titles).to_have_text(["State", "About", "Percentile"])


def test_a_direction_control_reorders_nothing(tab):
    for address, place in (
        (f"states?model={CHAT}", "td.about"),
        ("state/chatcmpl-b1", ".said"),
        ("state/Awkward 0", ".labels dd"),
    ):
        text = tab.open(address).locator(place, has_text="evil")
        assert text.text_content() == REVERSING
        lefts = text.evaluate(LEFTS_OF_LETTERS)
        assert len(lefts) > 10 and lefts == sorted(lefts), address


LEFTS_OF_LETTERS = """(element) => {
  const [walker, lefts] = [document.createTreeWalker(element, NodeFilter.SHOW_TEXT), []];
  while (walker.nextNode()) {
    for (const { index } of walker.currentNode.data.matchAll(/\\w/g)) {
      const range = new Range();
      range.setStart(walker.currentNode, index);
      range.setEnd(walker.currentNode, index + 1);
      lefts.push(range.getBoundingClientRect().left);
    }
  }
  return lefts;
}"""


def test_search_by_keyboard_alone(tab):
    page = tab.open("states")
    page.keyboard.press("/")
    page.keyboard.type("manifold gh")
    expect(page.locator("h1")).to_contain_text("manifold gh")
    for key in ("ArrowDown", "ArrowDown", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("h1")).to_have_text("Manifold Ghost")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("manifold gh")


def test_the_projection_draws_only_recorded_edges_and_takes_keys_and_clicks(site, tab):
    page = tab.open(f"projection?model={DEMO}")
    plane = manifold.geometry.projection(site.store, DEMO, 29)
    assert page.locator(".point").count() == 41
    assert page.locator(".plane .edge").count() == len(plane.edges) > 0
    expect(page.locator("main")).to_contain_text(f"{sum(plane.explained):.1%} of the variance")
    expect(page.locator("main")).to_contain_text("not kinship")

    dots = page.locator(".point").all()
    dots[np.argmax(centres(dots))].click(force=True)
    rightmost = max(plane.points, key=lambda point: point.x)
    expect(page).to_have_url(re.compile(f"state={rightmost.state}"))
    page.get_by_role("button", name="ghost").click()
    page.reload()
    assert tab.settled().locator(".point:not(.faded)").count() == 5

    page.locator(".plane").focus()
    for key in ("Escape", "ArrowRight", "PageDown", "+", "Enter"):
        page.keyboard.press(key)
    second = sorted(plane.points, key=lambda point: point.x)[1]
    expect(page).to_have_url(f"{site.url}/#/state/{second.state}")


def test_arrows_step_to_the_nearest_point_that_way_and_labels_keep_off_the_axes(site, tab):
    places = {"Start": (0, 0), "Above": (1, 4), "Far": (60, 1), "Left": (-30, 0), "Low": (0, -9)}
    places["Just out of view once zoomed"] = (-23.5, 5)
    for n, name in enumerate(places):
        site.store.add(np.eye(8)[n], "org/grid", 0, name=name)
    plane = manifold.geometry.projection(site.store, "org/grid", 0).model_dump(mode="json")
    for point in plane["points"]:
        point["x"], point["y"] = places[point["name"]]
    tab.page.route("**/geometry/projection?*", lambda route: route.fulfill(json=plane))
    page = tab.open(f"projection?model=org/grid&state={site.store.get('Start').id}")
    page.locator(".plane").focus()
    for key, name in (("ArrowUp", "Above"), ("ArrowUp", "Above"), ("ArrowDown", "Start")):
        page.keyboard.press(key)
        assert page.url.endswith(site.store.get(name).id), key

    for _ in range(3):
        page.keyboard.press("+")
        title = page.locator(".axis").last.bounding_box()
        lefts = [label.bounding_box()["x"] for label in page.locator(".label").all()]
        assert min(lefts) >= title["x"] + title["width"] - 2


def test_a_space_with_too_little_to_draw_is_no_error(site, tab):
    site.store.add(np.ones(8), "org/lone", 0)
    for view, text in (
        ("projection", "There is one State here"),
        ("geometry/trajectories", "No traces fit"),
        ("geometry/dimension", "a dimension needs"),
    ):
        page = tab.open(f"{view}?model=org/lone")
        expect(page.locator("main")).to_contain_text(text)
        expect(page.locator("main")).not_to_contain_text("0.0%")
        assert page.locator(".problem").count() == 0, view
    expect(tab.open("geometry/trajectories?model=org/absent").locator(".problem")).to_be_visible()


def test_two_models_divergence_is_drawn_with_its_ratio(site, tab):
    rows = np.random.default_rng(5).normal(size=(2, 10, 8))
    for model, each in zip(("org/a", "org/b"), rows, strict=True):
        site.store.add_many(each, model, 1)
    tab.open("geometry/divergence?model=org/a").get_by_label("Against").select_option("org/b")
    [layer] = manifold.geometry.divergence(site.store, "org/a", "org/b").layers
    expect(tab.section("By layer")).to_contain_text(f"{layer.ratio:#.4g}")
    expect(tab.section("Ratio").locator("circle")).to_have_count(1)


def test_reports_are_framed_without_scripts_in_the_theme_and_legible_on_a_phone(tab):
    tab.page.set_viewport_size(PHONE)
    tab.page.emulate_media(color_scheme="null")  # Or Playwright holds every frame to light.
    tab.open("reports")
    tab.press("Dark")
    for link, title in ((MARKUP, MARKUP), ("Hi", "Hi")):
        page = tab.open("reports")
        page.get_by_role("link", name=link, exact=True).click()
        expect(page.frame_locator("iframe").locator("h1")).to_contain_text(title)
        assert page.locator("iframe").get_attribute("sandbox") == ""
        report = page.frame_locator("iframe")
        expect(report.locator("body")).to_have_css("background-color", "rgb(20, 21, 23)")
        figure = report.locator("figure").first
        box, drawing = figure.bounding_box(), figure.locator("svg").bounding_box()
        assert box["width"] < PHONE["width"] < drawing["width"]


def test_a_ref_that_fits_nothing_gets_a_heading_and_links(tab):
    page = tab.open("state/Manifold Ghots")
    expect(page.locator("h1")).to_have_text("No such State")
    page.get_by_role("link", name="Manifold Ghost").click()
    expect(page.locator("h1")).to_have_text("Manifold Ghost")
    for view in ("experiment", "study"):
        expect(tab.open(f"{view}/zz").locator("h1")).to_have_text(f"No such {view}")
        assert page.locator("main button").count() == 0


def test_naming(site, tab):
    child = fresh_state(site, 3)
    page = tab.open(f"state/{child.id}")
    tab.press("Name")
    page.keyboard.type("a/b\n")
    expect(page.locator("dialog .problem")).to_contain_text("have a meaning in refs")
    page.get_by_role("textbox", name="Name").fill("Heir")
    tab.press("Save")
    expect(page.locator("h1")).to_have_text("Heir")

    tab.open("state/Heir")
    tab.press("Rename")
    page.keyboard.type("Scion\n")
    expect(page.locator("h1")).to_have_text("Scion")

    tab.press("Rename")
    page.get_by_role("textbox", name="Name").fill("")
    tab.press("Save")
    expect(page.locator("h1")).to_have_text(child.id[:8])
    assert site.store.get(child).name is None


def test_an_edge_is_declared_by_a_suggested_name_and_removed_once_confirmed(site, tab):
    parent, child = site.store.name(fresh_state(site, 2), "Forebear"), fresh_state(site, 6)
    page = tab.open(f"state/{child.id}")
    tab.press("Add lineage edge")
    page.keyboard.type("foreb")
    # Other names are offered for the first letters, until the answer to the last one comes.
    expect(page.locator("datalist option:only-child")).to_have_attribute("value", "Forebear")
    page.keyboard.type("ear\n")
    expect(page.locator(".edge-label")).to_have_text("declared")

    tab.press("Remove edge")
    page.keyboard.press("Enter")  # Cancel has the focus.
    expect(page.locator("dialog")).to_have_count(0)
    assert [state.id for state in site.store.lineage.descendants(parent).states] == [child.id]
    tab.press("Remove edge")
    tab.press("Remove")
    expect(page.locator(".node.unknown")).to_have_count(1)
    expect(page.locator(".edge-label")).to_have_count(0)
    assert site.store.get(child).ancestry == "unknown"


def test_a_link_to_an_id_that_is_not_stored_asks_first_and_a_typo_is_refused(site, tab):
    parent, child = fresh_state(site, 8).id, fresh_state(site, 9)
    page = tab.open(f"state/{child.id}")
    tab.press("Add lineage edge")
    page.keyboard.type(f"{'1' if parent[0] == '0' else '0'}{parent[1:]}\n")
    expect(page.get_by_role("alert")).to_contain_text(f"Did you mean '{parent}'?")

    page.get_by_label("The other State").fill("e" * 32)
    page.keyboard.press("Enter")
    question = page.get_by_role("dialog", name="Link to a State that is not here?")
    expect(question).to_contain_text("broken")
    page.keyboard.press("Enter")  # Cancel has the focus.
    expect(question).to_have_count(0)
    expect(page.get_by_label("The other State")).to_have_value("e" * 32)
    assert site.store.get(child).ancestry == "unknown"
    tab.press("Add edge")
    tab.press("Link anyway")
    expect(tab.section("Lineage")).to_contain_text("Its parent eeeeeeee has not arrived")
    expect(page.locator("dialog")).to_have_count(0)


def test_downloads_offer_the_formats_that_fit_under_the_states_name(site, tab):
    for state in (fresh_state(site, 7), site.store.get(LONG_NAME), site.store.get("Trace")):
        page = tab.open(f"state/{state.id}")
        tab.press("Download")
        with httpx.Client(base_url=f"{site.url}/v1/states/{state.id}") as http:
            served = [
                f for f in get_args(ExportFormat) if http.get(f"/tensor?format={f}").is_success
            ]
        assert sorted(page.locator("dialog option").all_text_contents()) == sorted(served)
        tab.press("Cancel")
    tab.press("Download")
    page.get_by_label("Format").select_option("npy")
    expect(page.locator("dialog .note")).to_contain_text("NumPy")
    with page.expect_download() as saved:
        tab.press("Download")
    assert saved.value.suggested_filename == "Trace.npy"


def test_a_key_is_asked_for_and_a_read_key_downloads_but_cannot_write(site, tab):
    state = fresh_state(site, 4)
    page = tab.visit(f"{site.locked}/#/state/{state.id}")
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")
    page.keyboard.type(f"{KEYS.read}\n")

    tab.press("Download")
    page.get_by_label("Format").select_option("npy")
    with page.expect_download() as saved:
        tab.press("Download")
    assert saved.value.suggested_filename == f"{state.id}.npy"
    assert np.load(saved.value.path()).tobytes() == state.tensor.tobytes()
    tab.press("Name")
    page.keyboard.type("Mine\n")
    expect(page.locator("dialog .problem")).to_contain_text("That key may only read")
    tab.press("Cancel")

    tab.press("Forget key")
    page.get_by_label("Key").fill(KEYS.write)
    tab.press("Continue")
    tab.press("Name")
    page.keyboard.type("Mine\n")
    expect(page.locator("h1")).to_have_text("Mine")
    assert not any(KEYS.read in request.url for request in tab.requests)
    assert page.evaluate("[localStorage.length, sessionStorage.length]") == [0, 1]


def test_a_slow_answer_shows_as_loading_and_never_replaces_a_later_one(site, tab):
    held = []
    page = tab.open("state/Manifold Ghost")
    page.route("**/neighbors?metric=dot*", lambda route: held.append(route))
    with page.expect_request("**/neighbors?metric=dot*"):
        page.get_by_label("Metric").select_option("dot")
    expect(page.locator(".neighbors")).to_have_attribute("aria-busy", "true")
    page.get_by_label("Metric").select_option("standardized")
    shown = tab.settled().locator(".neighbors tbody").text_content()
    with page.expect_event("requestfinished", lambda request: "neighbors" in request.url):
        held.pop().continue_()
    assert tab.settled().locator(".neighbors tbody").text_content() == shown

    page.route("**/v1/studies", lambda route: held.append(route))
    with page.expect_request("**/v1/studies"):
        page.get_by_role("link", name="Reports").click()
    with page.expect_event("requestfailed", lambda request: "studies" in request.url):
        page.get_by_role("link", name="States", exact=True).click()
    expect(tab.settled().locator("h1")).to_have_text("States")


def test_leaving_a_view_that_is_loading_shows_no_error(site, tab):
    page = tab.open("states")
    page.route(re.compile("/v1/(geometry/health|studies)"), lambda route: None)
    with page.expect_request("**/geometry/health*"):
        page.get_by_role("link", name="Geometry").click()
    with page.expect_event("requestfailed", lambda request: "health" in request.url):
        page.get_by_role("link", name="Reports").click()
    expect(page.locator("h1")).to_have_text("Geometry")
    assert page.get_by_role("alert").count() == 0


def test_an_empty_store_a_refusal_and_a_dead_server_each_say_so(local, tab):
    with serving(local) as url:
        for view in ("states", "projection", "geometry"):
            expect(tab.visit(f"{url}/#/{view}").locator(".empty")).to_contain_text("no States yet")
        said = httpx.get(f"{url}/v1/states/absent").json()["error"]["message"]
        page = tab.visit(f"{url}/#/state/absent")
        expect(page.get_by_role("alert")).to_have_text(said.replace("`", ""))
    page.get_by_role("link", name="Reports").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


def test_the_theme_follows_the_system_until_it_is_chosen(tab):
    dark, light = "rgb(20, 21, 23)", "rgb(253, 253, 252)"
    tab.page.emulate_media(color_scheme="dark")
    root = tab.open("reports").locator("html")
    expect(root).to_have_css("background-color", dark)
    tab.press("Light")
    tab.page.reload()
    expect(root).to_have_css("background-color", light)


def test_only_the_explorers_own_files_load_without_a_key(local):
    with serving(local, KEYS) as url, httpx.Client(base_url=url) as http:
        for path in explorer.PAGE.paths():
            reply = http.get(path)
            assert reply.status_code == 200, path
            assert (
                "default-src 'none'; script-src 'self';" in reply.headers["content-security-policy"]
            )
        for path in ("/v1/models", "/metrics", "/explorer/", "/explorer/%2e%2e/__init__.py"):
            assert http.get(path).status_code == 401, path
        keyed = {"Authorization": f"Bearer {KEYS.read}"}
        assert http.get("/explorer/%2e%2e/__init__.py", headers=keyed).status_code == 404


def test_the_pages_lists_of_words_are_the_stores():
    static = Path(explorer.__file__).with_name("static")
    for words, file in (
        (EdgeKind, "edges.js"),
        (Ancestry, "components.js"),
        (PropositionKind, "styles/turns.css"),
        (Metric, "state/neighbors.js"),
        (ExportFormat, "state/download.js"),
    ):
        source = (static / file).read_text("utf-8")
        assert [
            w for w in get_args(words) if f'"{w}"' not in source and f"{w}:" not in source
        ] == []
