// What a State is about, in a line: its conversation, and the start of its prompt.

import { get } from "./api.js";
import { h } from "./dom.js";

/** By id, for up to 100 States. */
export async function excerptsOf(ids) {
  return ids.length ? (await get("excerpts", { state: ids })).excerpts : {};
}

/** A conversation that nobody named goes by its first request's id, which tells a reader nothing. */
export const isUnnamed = ({ conversation, request_id }) =>
  /^(chat)?cmpl-/.test(conversation) || conversation === request_id;

/** A table's column for `rows`, or none if it would be blank. */
export async function aboutColumn(rows, stateOf = (row) => row) {
  const states = rows.map(stateOf);
  const excerpts = await excerptsOf(states.map(({ id }) => id));
  if (!states.some(({ id, conversation }) => excerpts[id] || conversation)) return null;
  const cell = (row) => about(stateOf(row), excerpts[stateOf(row).id]);
  return { title: "About", kind: "about", cell };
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
