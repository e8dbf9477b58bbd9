// The buttons beside a State's heading.

import { statePath, write } from "../api.js";
import { note } from "../components.js";
import { field, openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { current, go, href, refresh } from "../router.js";
import { declareEdge } from "./declared-edges.js";
import { offerDownload } from "./download.js";

export const actions = (state) => [
  h("button", { id: "name", onclick: () => name(state) }, state.name ? "Rename" : "Name"),
  h("button", { id: "declare", onclick: () => declareEdge(state) }, "Add lineage edge"),
  h("button", { onclick: () => offerDownload(state) }, "Download"),
];

function name(state) {
  const fields = [
    field("Name", { name: "name", value: state.name, required: !state.name }),
    state.name && note("Leave it empty to take the name away."),
  ];
  openDialog("Name this State", fields, "Save", async ({ name }) => {
    await write("PUT", statePath(state.id, "name"), { name: name.trim() || null });
    showAgain(state);
  });
}

/** By id, since the address may hold a name that has just been taken away. */
function showAgain(state) {
  const { ref, options } = current();
  if (ref === state.id) refresh();
  else go(href("state", options, state.id));
}
