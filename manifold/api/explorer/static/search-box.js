// The one search box. It only writes the address; views/search.js does the searching.

import { hasModifier, isTyping, mainList } from "./keyboard.js";
import { amend, current, go, href, onChange, refresh } from "./router.js";

const PAUSE_MS = 200;

export function watchSearchBox(form) {
  const input = form.elements.q;
  let pause;
  let sought = null;

  function search() {
    clearTimeout(pause);
    const q = (sought = input.value.trim());
    if (current().view === "search") {
      amend({ q });
      refresh();
    } else if (q) {
      go(href("search", { q }));
    }
  }

  function followAddress() {
    const { view, options } = current();
    const q = view === "search" ? (options.q ?? "") : null;
    if (q !== null && q === sought) return; // The box wrote it, and the user may have typed on.
    clearTimeout(pause);
    sought = q;
    input.value = q ?? "";
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    search();
  });
  input.addEventListener("input", () => {
    clearTimeout(pause);
    pause = setTimeout(search, PAUSE_MS);
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "ArrowDown") return;
    event.preventDefault();
    mainList()?.querySelector("[data-item]")?.focus();
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || isTyping(event) || hasModifier(event)) return;
    event.preventDefault();
    input.focus();
    input.select();
  });
  onChange(followAddress);
  followAddress();
}
