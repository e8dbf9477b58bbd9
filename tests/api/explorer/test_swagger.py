"""The page at /docs in a real browser, on each server that has one."""

import re

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from manifold.api.middleware.guards import ApiKeys
from tests.api.explorer.browser import Tab, chromium
from tests.support import serving
from tests.support.engine_server import MODEL, engine_server

pytestmark = pytest.mark.slow

KEYS = ApiKeys("write", "read")


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(params=["store", "engine"])
def server(request, local, tmp_path):
    local.add(np.ones(4), MODEL, 0)
    is_store = request.param == "store"
    with serving(local, KEYS) if is_store else engine_server(tmp_path, keys=KEYS) as url:
        yield url


def test_docs_run_a_request_with_a_key_and_ask_only_their_own_origin(browser, server):
    # This is checked first, so that a page that names another host never gets to a browser.
    answer = httpx.get(f"{server}/docs")
    assert "//" not in answer.text
    directives = [each.split() for each in answer.headers["Content-Security-Policy"].split(";")]
    assert ["default-src", "'none'"] in directives
    assert {word for _, *words in directives for word in words} == {"'none'", "'self'", "data:"}

    tab = Tab(browser)
    tab.page.goto(f"{server}/docs")
    route = tab.page.locator(".opblock-get:has([data-path='/v1/models'])")
    route.locator(".opblock-summary-control").click()
    tab.press("Try it out")
    tab.press("Execute")
    reply = route.locator(".live-responses-table tbody")
    expect(reply).to_contain_text("This server wants a key")

    tab.page.locator(".auth-wrapper .authorize").click()
    tab.page.locator(".auth-container input").fill("read")
    tab.press("Apply credentials")
    tab.page.locator(".auth-container .btn-done").click()
    tab.press("Execute")
    expect(reply).to_contain_text(MODEL)

    assert (tab.faults, tab.refusals) == ([], [f"{server}/v1/models"])
    assert [each.url for each in tab.requests if not each.url.startswith(f"{server}/")] == []
    assert tab.page.evaluate("localStorage.length + sessionStorage.length") == 0
    (icon,) = re.findall(r'rel="icon" href="([^"]+)"', answer.text)  # Headless, none is fetched.
    assert httpx.get(f"{server}/{icon}").headers["Content-Type"] == "image/png"
