// The scopes, and a page of conversations, beginning with the one that got a turn last.

import { get } from "../api.js";
import { empty, heading, index, page, pager, table } from "../components.js";
import { conversationLink, name, opening, originLink } from "../conversation/links.js";
import { h } from "../dom.js";
import { count, counted, statedTime } from "../format.js";
import { go } from "../router.js";
import { recallLink, scopeChoice, scopeHref } from "../scopes.js";

const PAGE = 50;

export async function conversations(options) {
  const scope = options.scope || (options.unscoped === "true" ? null : undefined);
  // The route takes an empty scope for none, which `get` would leave out.
  const query = new URLSearchParams({ limit: PAGE });
  if (scope !== undefined) query.set("scope", scope ?? "");
  if (options.after) query.set("after", options.after);
  const [scopes, found] = await Promise.all([get("scopes"), get(`conversations?${query}`)]);
  if (!scopes.conversations) return page("Conversations", null, noConversations());

  const whose = scope ? " in this scope" : scope === null ? " without a scope" : "";
  const list = h(
    "div",
    {},
    heading(
      scope ? h("bdi", {}, scope) : "Conversations",
      `${counted(found.total, "conversation")}${whose}, newest first`,
      scopes.total > scopes.scopes.length &&
        scopeChoice(scopes, scope, (typed) => go(scopeHref(typed || null))),
      scope !== undefined && recallLink(scope),
    ),
    found.conversations.length
      ? table(columns(scope === undefined && scopes.total > 0), found.conversations, LIST)
      : empty("There is no conversation here."),
    pager(found.conversations.length, found, options.after),
  );
  return h("div.with-index", {}, scopeIndex(scopes, scope), list);
}

const LIST = { "data-list": "main", class: "chats" };

const noConversations = () =>
  empty(
    "This store has no conversations yet. Record some with `manifold gateway`, ingest a " +
      "transcript, or try `manifold demo`.",
  );

function scopeIndex({ scopes, total, unscoped, conversations }, chosen) {
  const entry = (scope, title, size) => ({
    href: scopeHref(scope),
    title,
    size,
    isCurrent: scope === chosen,
  });
  const rest = total - scopes.length;
  return index(
    "Scopes",
    [
      entry(undefined, "All scopes", conversations),
      unscoped > 0 && entry(null, h("i", {}, "No scope"), unscoped),
      scopes.map(({ scope, conversations: size }) => entry(scope, name(scope), size)),
    ],
    rest > 0 && h("p.note", {}, `and ${counted(rest, "smaller scope")}`),
  );
}

const columns = (withScope) => [
  { title: "Conversation", cell: (each) => conversationLink(each.name, { "data-item": true }) },
  { title: "Begins", kind: "about", cell: begins },
  withScope && { title: "Scope", cell: ({ scope }) => scope && name(scope) },
  { title: "Turns", kind: "number", cell: ({ turns }) => count(turns) },
  { title: "States", kind: "number wide", cell: ({ states }) => count(states) },
  { title: "Last turn", kind: "number widest quiet", cell: updated },
];

const begins = (conversation) =>
  h(
    "div",
    {},
    conversation.branched_from &&
      h("span.origin", {}, "from ", originLink(conversation.branched_from), " "),
    opening(conversation),
  );

const updated = ({ updated }) => updated && name(statedTime(updated));
