// Shows the view that the address names.

import { watchKey } from "./api-key.js";
import { abortReads } from "./api.js";
import { isolated } from "./bidi.js";
import { page } from "./components.js";
import { h } from "./dom.js";
import { watchArrows } from "./keyboard.js";
import { fill } from "./loading.js";
import { current, onChange } from "./router.js";
import { watchSearchBox } from "./search-box.js";
import { watchTheme } from "./theme.js";
import { conversation } from "./views/conversation.js";
import { conversations } from "./views/conversations.js";
import { geometry } from "./views/geometry.js";
import { projection } from "./views/projection.js";
import { recall } from "./views/recall.js";
import { experiment, reports, study } from "./views/reports.js";
import { search } from "./views/search.js";
import { state } from "./views/state.js";
import { states } from "./views/states.js";

const VIEWS = new Map(
  Object.entries({
    states,
    state,
    conversations,
    conversation,
    recall,
    search,
    projection,
    geometry,
    reports,
    experiment,
    study,
  }),
);
const main = document.querySelector("main");

const nowhere = () =>
  page("No such page", null, h("p", {}, h("a", { href: "#/states" }, "See the States")));

async function show() {
  const { view, ref, options } = current();
  const control = main.contains(document.activeElement) && document.activeElement.id;
  abortReads();
  markTab(view);
  if (!(await fill(main, () => (VIEWS.get(view) ?? nowhere)(options, ref)))) return;

  const heading = main.querySelector("h1");
  document.title = heading ? `${isolated(heading.textContent)} · Manifold` : "Manifold";
  // A control that changed an option has been drawn afresh, and keeps the focus.
  const redrawn = control && document.getElementById(control);
  if (redrawn) return redrawn.focus();
  scrollTo(0, 0);
  main.querySelector("[aria-current=location]")?.scrollIntoView();
  if (!document.activeElement.closest("#search")) {
    (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
  }
}

function markTab(view) {
  for (const tab of document.querySelectorAll("[data-views]")) {
    tab.ariaCurrent = tab.dataset.views.split(" ").includes(view) ? "page" : null;
    // On a phone, the tabs scroll sideways.
    if (tab.ariaCurrent) tab.parentElement.scrollLeft = tab.offsetLeft - innerWidth / 2;
  }
}

watchTheme(document.querySelector("#theme"));
watchKey(document.querySelector("#key"));
watchSearchBox(document.querySelector("#search"));
watchArrows(main);
onChange(show);
show();
