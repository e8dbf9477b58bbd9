"""The page and the terminal state the same findings, with the same caveats."""

from urllib.parse import urlencode

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.api.explorer.browser import PHONE, Tab, chromium
from tests.support.tiny_reports import add_reports

SHOWN, NOT_SHOWN, UNTESTED = "shown", "not shown", "could not be tested"
ANALYSES = [
    ("divergence", {"model": "few", "against": "base"}, [UNTESTED]),
    ("divergence", {"model": "wide", "against": "base"}, [SHOWN, NOT_SHOWN]),
    ("divergence", {"model": "same", "against": "base"}, [UNTESTED]),
    ("trajectories", {"model": "three", "layer": 0}, [UNTESTED]),
    ("trajectories", {"model": "split", "layer": 0}, [SHOWN]),
    ("dimension", {"model": "few", "layer": 0}, [UNTESTED]),
    ("health", {"model": "same", "layer": 0}, [UNTESTED, SHOWN, SHOWN, SHOWN]),
    ("health", {"model": "zero", "layer": 0}, [UNTESTED, UNTESTED, UNTESTED, SHOWN]),
]


def fill(store, folder):
    random = np.random.default_rng(0)
    rows = random.normal(size=(12, 16))
    for layer in (0, 1):
        store.add_many(5 + rows, "base", layer)
        store.add_many(5 + rows * (4 - 3 * layer), "wide", layer)
    for model, tensor in {"few": rows[:4], "same": rows[[0] * 6], "zero": 0 * rows}.items():
        store.add_many(tensor, model, 0)
    for model, count in {"three": 3, "split": 10}.items():
        for number in range(count):
            store.add(random.normal(size=(4, 16)) + 9 * (number % 2), model, 0)
    add_reports(store, folder, title="Two", settings="max_tokens = 1", prompts="hi\nhello\n")


def assert_says_the_same(page, printed):
    """Each sentence is a whole line in the terminal, where code is set in backticks."""
    lines = {" ".join(line.replace("`", "").split()) for line in printed.splitlines()}
    # What is folded away, such as a study's lens, is only in the page.
    said = page.locator(":is(.finding, .warning):not(details *)").all_text_contents()
    assert set(said) <= lines
    assert {line for line in lines if line.startswith(("Shown", "Not shown", "Could"))} <= set(said)
    return said


@pytest.mark.slow
def test_the_page_says_what_the_terminal_says(local, url, cli, tmp_path):
    fill(local, tmp_path)
    with chromium() as browser:
        tab = Tab(browser)
        tab.page.set_viewport_size(PHONE)
        for name, query, answers in ANALYSES:
            page = tab.visit(f"{url}/#/geometry/{name}?{urlencode(query)}")
            words = ["geometry", name, *(f"--{key}={value}" for key, value in query.items())]
            result = cli(*words, "--json")
            sentences = [each["sentence"] for each in result["findings"]] + result["caveats"]
            expect(page.locator(".finding, .warning")).to_have_text(sentences)
            assert [each["answer"] for each in result["findings"]] == answers
            assert_says_the_same(page, cli(*words))
            expect(page.locator(".glossary dd")).to_have_text(list(result["glossary"].values()))
            assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

        for view, group, ref in (("experiment", "experiment", "Two"), ("study", "geometry", "Hi")):
            report = tab.visit(f"{url}/#/{view}/{ref}").frame_locator("iframe")
            expect(report.locator("h1")).to_have_text(ref)
            said = assert_says_the_same(report, cli(group, "report", ref))
            assert any(sentence.startswith("Could not be tested") for sentence in said)
        assert tab.faults == []
