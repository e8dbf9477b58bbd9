// What the search box finds: States by name or id, and turns by their text.

import { ask, get } from "../api.js";
import { empty, note, page, section, stateLink, table } from "../components.js";
import { turnLink } from "../conversation/links.js";
import { h } from "../dom.js";
import { aboutColumn, isUnnamed } from "../excerpts.js";
import { layerLabel } from "../format.js";
import { problem } from "../loading.js";
import { turnText } from "../turn-text.js";

const MOST = 20;
const LAYERS_SHOWN = 4;

export async function search({ q }) {
  if (!q) return page("Search", null, empty("Type a name, an id, a request id or some words."));
  const [names, text] = await Promise.allSettled([
    get("names", { text: q, limit: MOST }),
    ask("search/text", { text: q, k: MOST }),
  ]);
  if (names.reason && text.reason) throw names.reason;
  const results = h(
    "div.results",
    { "data-list": "main" },
    section(
      "Names and ids",
      names.reason ? problem(names.reason) : await named(names.value.states),
    ),
    section("Turns", text.reason ? problem(text.reason) : turns(text.value.hits)),
  );
  return page(["Search for “", h("bdi", {}, q), "”"], null, results);
}

async function named(states) {
  if (!states.length) return empty("No name contains this, and no State has it as an id.");
  const columns = [
    { title: "State", cell: (state) => stateLink(state, { "data-item": true }) },
    await aboutColumn(states),
    { title: "Space", kind: "wide", cell: space },
  ];
  return [table(columns, states, {}), limitNote(states)];
}

const space = (state) => [
  h("bdi.model", { title: state.model }, state.model),
  " ",
  layerLabel(state),
];

function turns(hits) {
  if (!hits.length) return empty("No turn has these words.");
  return [hits.map(hit), limitNote(hits)];
}

function hit({ turn, propositions, states, direct }) {
  const links = states
    .slice(0, LAYERS_SHOWN)
    .map((state, index) =>
      h("span", {}, stateLink(state, { "data-item": index === 0 }), ` ${layerLabel(state)}`),
    );
  return h(
    "article.hit",
    {},
    turnText({ turn, propositions }),
    h(
      "p.note.sources",
      {},
      turn.conversation
        ? turnLink(turn, { "data-item": !links.length }, !isUnnamed(turn))
        : h("span", {}, "added text"),
      links.length ? links : h("span", {}, "no State"),
      states.length > LAYERS_SHOWN && h("span", {}, `and ${states.length - LAYERS_SHOWN} more`),
      !direct && h("span", {}, "matches through the turns around it"),
    ),
  );
}

const limitNote = (found) =>
  found.length >= MOST && note(`These are the first ${MOST}. Type more to narrow them.`);
