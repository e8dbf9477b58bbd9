"""A short pass through the explorer in Firefox. The other tests go into detail, in Chromium."""

import os
import re
import shutil
from urllib.parse import quote

import numpy as np
import pytest
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

import manifold
from manifold.api import explorer
from manifold.cli.demo import add_chats
from tests.api.explorer.sample_store import DEMO, MARKUP, ODD_MODEL, fill
from tests.support import ROOT, serving

pytestmark = pytest.mark.slow

# geckodriver switches off updates and telemetry. These stop the rest of Firefox's own traffic.
_OFFLINE = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
}
_NOTE_FAULTS = """() => {
  window.faults = [];
  const note = (fault) => faults.push(String(fault));
  addEventListener("error", (event) => note(event.message ?? event.target.outerHTML), true);
  addEventListener("unhandledrejection", (event) => note(event.reason));
  addEventListener("securitypolicyviolation", (event) => note(event.violatedDirective));
  console.error = console.warn = note;
}"""


class Firefox:
    def __init__(self, driver, url):
        self.driver, self.url = driver, url
        self.until = WebDriverWait(driver, 60, 0.02, [StaleElementReferenceException]).until

    def open(self, address, text):
        self.driver.get(f"{self.url}/#/{address}")
        self.shows(text)

    def shows(self, text):
        """Wait until the page has loaded and holds some text, and fail at the first fault."""

        def is_shown(driver):
            faults, is_done, shown = driver.execute_script(
                "return [window.faults, !document.querySelector(arguments[0]), "
                "document.querySelector('main').textContent]",
                "[aria-busy], .responsive:empty:not(th *)",
            )
            assert faults == [], driver.current_url
            return is_done and text in shown

        self.until(is_shown, f"The page never showed {text!r}.")
        assert [each.text for each in self.all("main :is(.problem, img, script)")] == []

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        (found,) = self.until(lambda _: self.all(selector), f"Nothing fits {selector}.")
        return found

    def type(self, *keys):
        self.driver.switch_to.active_element.send_keys(*keys)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("firefox")
    with manifold.open(folder / "store") as store:
        fill(store, folder)
        add_chats(store)
        yield store


@pytest.fixture(scope="module")
def driver():
    """The programs that FIREFOX and GECKODRIVER name, or else those that are installed."""
    names = os.environ.get("FIREFOX"), "firefox-esr", "firefox"
    drivers = os.environ.get("GECKODRIVER"), ROOT / ".venv/geckodriver/bin/geckodriver"
    browser, geckodriver = (
        next(filter(None, map(shutil.which, filter(None, each))), None)
        for each in (names, (*drivers, "geckodriver"))
    )
    if not (browser and geckodriver):
        pytest.skip(
            "this pass needs Firefox and geckodriver: `apt-get install firefox-esr` and "
            "`micromamba create -p .venv/geckodriver -c conda-forge geckodriver`, or set FIREFOX "
            "and GECKODRIVER to their paths"
        )
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = browser, True
    for argument in ("--headless", "--width=1366", "--height=860"):
        options.add_argument(argument)
    options.preferences.update(_OFFLINE)
    with pytest.MonkeyPatch.context() as patch:
        # Given a driver's path, Selenium does not start its manager, which downloads and reports.
        patch.setenv("SE_OFFLINE", "true")
        patch.setenv("SE_AVOID_STATS", "true")
        # Without this, Firefox ignores geckodriver's request to fetch no remote settings.
        patch.setenv("MOZ_REMOTE_SETTINGS_DEVTOOLS", "1")
        service = webdriver.FirefoxService(os.fspath(geckodriver))
        with webdriver.Firefox(options, service) as driver:
            driver.script.add_preload_script(function_declaration=_NOTE_FAULTS)
            yield driver


@pytest.fixture(scope="module")
def firefox(driver, store):
    with serving(store) as url:
        yield Firefox(driver, url)
        driver.get("about:blank")


def test_every_page_draws_without_a_script_error(firefox, store):
    (experiment,) = manifold.experiments.ls(store)
    (study,) = manifold.geometry.ls(store)
    pages = {
        "states": "newest first",
        "state/Manifold Ghost": "Similarity is not lineage",
        "state/Trace": "Norms by position",
        "search?q=kiln": "The kiln is hot",
        f"projection?model={DEMO}": "of the variance",
        f"geometry/health?model={DEMO}": "6 of 576",
        f"geometry/divergence?model={DEMO}": "Mean cosine distance",
        f"geometry/trajectories?model={quote(ODD_MODEL, safe='')}": "Each line is one trace",
        f"geometry/dimension?model={DEMO}": "Distinct points",
        "conversations": "weekend",
        "conversation/weekend?turn=2": "delivered as a State",
        "recall?scope=ana&q=Which+city+do+I+live+in%3F": "Superseded by",
        "reports": MARKUP,
        f"experiment/{experiment.hash}": f"Experiment {experiment.hash[:8]}",
        f"study/{study.id}": f"Study {study.id[:8]}",
    }
    for address, text in pages.items():
        firefox.open(address, text)

    main = (explorer.PAGE.folder / "static/main.js").read_text()
    imported = ",".join(re.findall(r'import {(.*)} from "./views/', main))
    assert {re.match(r"\w+", address)[0] for address in pages} == set(re.findall(r"\w+", imported))


def test_filtering_naming_linking_and_colouring(firefox, store):
    labels = [{"mood": "glad" if n % 3 else "sad", "score": n / 4} for n in range(12)]
    ids = store.add_many(np.eye(12), "org/moods", 0, metadata=labels)
    firefox.open("states?model=org/moods", "12 States")
    firefox.one("#where").send_keys("mood=sad", Keys.ENTER)
    firefox.shows("4 States, newest")
    firefox.one("tbody tr:first-child .state").click()
    firefox.shows(ids[9])

    firefox.one("#name").click()
    firefox.type("Gloom", Keys.ENTER)
    firefox.shows("Gloom")
    firefox.one("#declare").click()
    firefox.type("f" * 32, Keys.ENTER)
    firefox.one("dialog[aria-label^='Link to'] .primary").click()
    firefox.shows("has not arrived")
    assert (store.get("Gloom").id, store.get("Gloom").ancestry) == (ids[9], "broken")

    firefox.open("projection?model=org/moods", "of the variance")
    Select(firefox.one("#choose-colour-by")).select_by_value("score")
    firefox.shows("2.5 and over")
    assert len({dot.value_of_css_property("fill") for dot in firefox.all(".point")}) == 6
    firefox.one(".plane").send_keys(Keys.ARROW_RIGHT, "+", Keys.ENTER)
    firefox.shows("Provenance")


def test_a_script_error_would_be_noticed(firefox):
    firefox.open("states", "newest first")
    firefox.driver.execute_script("window.URLSearchParams = null; location.hash = '#/reports'")
    with pytest.raises(AssertionError, match="URLSearchParams"):
        firefox.shows("Never")
    firefox.driver.refresh()
