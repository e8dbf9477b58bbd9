"""How the explorer's lists and conversations slow as a store grows, in a real Chromium."""

from pathlib import Path

import numpy as np
from playwright.sync_api import Page

import manifold
from benchmarks.measure import Report
from tests.api.explorer.browser import LAPTOP, chromium
from tests.support import dialogue, serving, write_deposit, write_transcript

_SIZES = (1_000, 100_000)
_CHAT_SIZES = (100, 10_000)
_ROWS = 100
_ROUNDS = 11

# From a change of address to the frame after the one that paints the new rows.
_TIME_TO_PAINT = """async (address) => {
  const frame = () => new Promise(requestAnimationFrame);
  const shown = () => document.querySelector("[data-list=main] [data-item]");
  location.hash = "#/reports";
  while (shown()) await frame();
  const start = performance.now();
  location.hash = address;
  while (!shown()) await frame();
  await frame();
  return performance.now() - start;
}"""


def explorer(report: Report, folder: Path) -> None:
    parts = [(_states, _SIZES, "States"), (_chats, _CHAT_SIZES, "conversations or turns")]
    with chromium() as browser:
        for times, sizes, unit in parts:
            small, large = (
                times(browser.new_page(viewport=LAPTOP), folder / f"{unit}{n}", n) for n in sizes
            )
            for view in small:
                at = f"{large[view]:.0f} ms at {sizes[1]:,} {unit}"
                report.note(view, f"{small[view]:.0f} ms, and {at}")
                report.figure(f"{view}, large over small", large[view] / small[view])


def _chats(page: Page, folder: Path, size: int) -> dict[str, float]:
    """Time a store of `size` conversations, and one more of `size` turns with a State a reply."""
    turns = [t for n in range(size) for t in dialogue(f"c{n}", "Hi.", scope=f"s{n % 200}")]
    turns += dialogue("long", *["Go on.", "Yes."] * (size // 2))
    write_transcript(folder / "inbox" / "transcript.jsonl", turns)
    for reply in range(size // 2):
        write_deposit(folder / "inbox", f"long{reply + 1}")
    views = {
        "conversations": "#/conversations",
        "a conversation's last turn": f"#/conversation/long?turn={size}",
    }
    with manifold.open(folder / "store") as store, serving(store) as url:
        store.ingest(folder / "inbox")
        page.goto(url)
        return {view: _median(page, address) for view, address in views.items()}


def _states(page: Page, folder: Path, size: int) -> dict[str, float]:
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
    times = [page.evaluate(_TIME_TO_PAINT, address) for _ in range(_ROUNDS)]
    return float(np.median(times))
