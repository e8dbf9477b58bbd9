// One conversation, a page of turns at a time.

import { get } from "../api.js";
import { empty, facts, heading, note, section } from "../components.js";
import { originLink, turnLink } from "../conversation/links.js";
import { turnView } from "../conversation/turn.js";
import { h } from "../dom.js";
import { count, counted, statedTime } from "../format.js";
import { isBadRef, notFound } from "../not-found.js";
import { go, hrefWith } from "../router.js";
import { recallLink, scopeLink } from "../scopes.js";
import { words } from "../turn-text.js";

const PAGE = 50;

const ordinal = (text) => (/^[1-9]\d{0,6}$/.test(text) ? +text : null);

const pageOf = (position) => Math.ceil(position / PAGE);

export async function conversation(options, name) {
  const chosen = ordinal(options.turn);
  const page = chosen ? pageOf(chosen) : (ordinal(options.page) ?? 1);
  const query = { conversation: name, start: (page - 1) * PAGE + 1, limit: PAGE };
  try {
    return shown(await get("conversations/view", query), page, chosen);
  } catch (error) {
    if (isBadRef(error)) return notFound(error, "conversation", "conversation", "conversations");
    throw error;
  }
}

function shown({ conversation, origin, turns }, page, chosen) {
  const { name, scope } = conversation;
  const isPastTheEnd = chosen > conversation.turns || !turns.length;
  return [
    heading(h("bdi", {}, name), [
      counted(conversation.turns, "turn"),
      scope === null ? ", without a scope" : [" in the scope ", scopeLink(scope)],
    ]),
    h(
      "div.with-aside",
      {},
      h(
        "div.thread",
        { "data-list": "main" },
        isPastTheEnd && empty(`Its last turn is ${count(conversation.turns)}.`),
        pages(conversation, page, "Pages"),
        page === 1 && beginning(origin, turns),
        turns.map((each, n) => turnView(each, turns[n - 1], each.turn.position === chosen)),
        turns.length > 0 && pages(conversation, page, "Pages, below"),
      ),
      h("aside", {}, about(conversation)),
    ),
  ];
}

/** The turn that a branch goes on from, or else the `parent` that no turn here answers to. */
function beginning(origin, turns) {
  const parent = turns.slice(0, 2).find(({ turn }) => turn.parent)?.turn.parent;
  if (!origin) return parent && note("Its recorded parent is ", h("bdi.id", {}, parent), ".");
  return h(
    "section.fork",
    { "aria-label": "Branches from" },
    h("p.note", {}, "Branches from ", turnLink(origin.turn, { "data-item": true })),
    h(
      "div.message",
      {},
      h("header", {}, h("span.position"), h("bdi.speaker", {}, origin.turn.speaker)),
      words(origin.turn, origin.erased),
    ),
  );
}

const about = ({ scope, turns, erased, states, started, updated, branched_from }) =>
  section("About", [
    facts({
      Scope: scopeLink(scope),
      Turns: `${count(turns)}${erased ? `, ${count(erased)} erased` : ""}`,
      States: count(states),
      "Branch of": branched_from && originLink(branched_from),
      "First turn": started && h("bdi", {}, statedTime(started)),
      "Last turn": updated && h("bdi", {}, statedTime(updated)),
    }),
    note(recallLink(scope)),
  ]);

function pages({ turns }, page, label) {
  const last = pageOf(turns);
  const link = (text, to) => h("a", { href: hrefWith({ page: to, turn: null }) }, text);
  if (last === 1 && page === 1) return null;
  function onsubmit(event) {
    event.preventDefault();
    go(hrefWith({ page: null, turn: event.target.elements.turn.valueAsNumber }));
  }
  const field = { name: "turn", type: "number", min: 1, max: turns, required: true };
  return h(
    "nav.pager",
    { "aria-label": label },
    h("form", { onsubmit }, h("label.choice", {}, "Go to turn", h("input", field))),
    h("span.quiet", {}, page <= last && `Page ${count(page)} of ${count(last)}`),
    page > 1 && [link("First", 1), page <= last && link("Earlier", page - 1)],
    page < last && link("Later", page + 1),
    page !== last && link("Last", last),
  );
}
