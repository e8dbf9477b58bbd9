// What a State is about, in a line: its conversation, the start of its text, and its labels.

import { get } from "./api.js";
import { isolated } from "./bidi.js";
import { h } from "./dom.js";

/** `{excerpts, labels}`, each by id, for up to 100 States. */
export async function excerptsOf(ids) {
  return ids.length ? get("excerpts", { state: ids }) : { excerpts: {}, labels: {} };
}

/** A conversation that nobody named goes by its first request's id, which tells a reader nothing. */
export const isUnnamed = ({ conversation, request_id }) =>
  /^(chat)?cmpl-/.test(conversation) || conversation === request_id;

/** A table's column for `rows`, or none if it would be blank. */
export async function aboutColumn(rows, stateOf = (row) => row) {
  const states = rows.map(stateOf);
  const { excerpts, labels } = await excerptsOf(states.map(({ id }) => id));
  const hasAny = ({ id, conversation }) => excerpts[id] || labels[id] || conversation;
  if (!states.some(hasAny)) return null;
  const cell = (state) => [about(state, excerpts[state.id]), tags(labels[state.id])];
  return { title: "About", kind: "about", cell: (row) => cell(stateOf(row)) };
}

/** A State's labels, in a line. */
export const tags = (labels) => labels && h("div.tags", {}, Object.entries(labels).map(tag));

function tag([key, value]) {
  const title = `${isolated(key)}: ${isolated(value)}`;
  return [h("span", { title }, h("bdi.key", {}, key), " ", h("bdi", {}, value)), " "];
}

function about(state, excerpt) {
  const conversation = excerpt && isUnnamed(state) ? null : state.conversation;
  return h(
    "div",
    {},
    conversation && h("bdi.quiet", { title: conversation }, conversation),
    excerpt && h("bdi", { title: excerpt }, excerpt),
  );
}
