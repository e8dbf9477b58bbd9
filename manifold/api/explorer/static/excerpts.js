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
  if (!states.some(({ id, conversation }) => excerpts[id] || labels[id] || conversation)) return null;
  const cell = (row) => [about(stateOf(row), excerpts[stateOf(row).id]), tags(labels[stateOf(row).id])];
  return { title: "About", kind: "about", cell };
}

/** A State's labels, in a line. */
export const tags = (labels) =>
  labels &&
  h(
    "div.tags",
    {},
    Object.entries(labels).map(([key, value]) => [
      h("span", { title: `${isolated(key)}: ${isolated(value)}` }, h("bdi.key", {}, key), " ", h("bdi", {}, value)),
      " ",
    ]),
  );

function about(state, excerpt) {
  const conversation = excerpt && isUnnamed(state) ? null : state.conversation;
  return h(
    "div",
    {},
    conversation && h("bdi.quiet", { title: conversation }, conversation),
    excerpt && h("bdi", { title: excerpt }, excerpt),
  );
}
