"""How the explorer's list of States slows as a store grows, in a real Chromium."""

from pathlib import Path

import numpy as np
from playwright.sync_api import Page

import manifold
from benchmarks.measure import Report
from tests.api.explorer.browser import LAPTOP, chromium
from tests.support import serving

_SIZES = (1_000, 100_000)
_ROWS = 100
_ROUNDS = 11

# From a change of address to the frame after the one that paints the new rows.
_TIME_TO_PAINT = """async ([address, rows]) => {
  const frame = () => new Promise(requestAnimationFrame);
  const shown = () => document.querySelectorAll("main [data-item][href^='#/state/']").length;
  location.hash = "#/reports";
  while (shown()) await frame();
  const start = performance.now();
  location.hash = address;
  while (shown() < rows) await frame();
  await frame();
  return performance.now() - start;
}"""


def explorer(report: Report, folder: Path) -> None:
    with chromium() as browser:
        small, large = (
            _times(browser.new_page(viewport=LAPTOP), folder / str(size), size) for size in _SIZES
        )
    for view in small:
        report.note(view, f"{small[view]:.0f} ms, and {large[view]:.0f} ms at {_SIZES[1]:,} States")
        report.figure(f"{view}, large over small", large[view] / small[view])


def _times(page: Page, folder: Path, size: int) -> dict[str, float]:
    with manifold.open(folder) as store:
        for layer, rows in enumerate(np.random.default_rng(0).normal(size=(2, size // 2, 16))):
            store.add_many(rows.astype(np.float32), model="bench/m", layer=layer)
        last = None
        while following := store.page(after=last, limit=_ROWS).next:
            last = following
        views = {
            "first page": "#/states",
            "last page": f"#/states?after={last}",
            "one layer": "#/states?model=bench/m&layer=1",
        }
        with serving(store) as url:
            page.goto(url)
            return {view: _median(page, address) for view, address in views.items()}


def _median(page: Page, address: str) -> float:
    times = [page.evaluate(_TIME_TO_PAINT, [address, _ROWS]) for _ in range(_ROUNDS)]
    return float(np.median(times))
