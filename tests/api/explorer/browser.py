"""A real Chromium, and pages that note what they ask for and what goes wrong."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

LAPTOP = {"width": 1366, "height": 860}
PHONE = {"width": 390, "height": 844}

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_TIMEOUT_MS = 60_000  # Other tests may have both cores.
# A figure in a column that phones skip is never drawn.
_UNFINISHED = "[aria-busy], .responsive:empty:not(th *), th:visible .responsive:empty"


@contextmanager
def chromium():
    """The one that CHROMIUM names, or one on PATH, or Playwright's own."""
    with sync_playwright() as playwright:
        found = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
        if not (found or Path(playwright.chromium.executable_path).exists()):
            pytest.skip(
                "the explorer's tests need Chromium: `apt-get install chromium`, or "
                "`.venv/bin/playwright install chromium`, or set CHROMIUM to its path"
            )
        expect.set_options(timeout=_TIMEOUT_MS)
        with playwright.chromium.launch(executable_path=found, args=_OFFLINE) as browser:
            yield browser


class Tab:
    def __init__(self, browser):
        self.page = browser.new_page(viewport=LAPTOP)
        self.page.set_default_timeout(_TIMEOUT_MS)
        self.requests, self.faults, self.refusals = [], [], []
        self.page.on("request", lambda request: self.requests.append(request))
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on("console", self._on_console)

    def _on_console(self, message):
        """The browser logs each refused request itself, whatever the page makes of it."""
        if message.text.startswith("Failed to load resource"):
            self.refusals.append(message.location["url"])
        elif message.type in ("error", "warning"):
            self.faults.append(message.text)

    def visit(self, url):
        self.page.goto(url)
        return self.settled()

    def settled(self):
        self.page.evaluate("new Promise((done) => setTimeout(done))")  # For `hashchange`.
        self.page.wait_for_selector("main:not(:has(noscript))")
        expect(self.page.locator(_UNFINISHED)).to_have_count(0)
        return self.page

    def section(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).last.click()


def assert_views_fit_a_phone(tab, views):
    """Each address shows its text as text, with no problem and no sideways scrolling."""
    tab.page.set_viewport_size(PHONE)
    for address, text in views.items():
        page = tab.open(address)
        expect(page.locator("main")).to_contain_text(text)
        assert page.locator("main img, main script, .problem").count() == 0, address
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], address
