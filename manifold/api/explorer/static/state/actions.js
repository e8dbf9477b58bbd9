// Name, link and download.

import { current, go, href, refresh } from "../address.js";
import { download, statePath, write } from "../api.js";
import { openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { note, select } from "../parts.js";

const FORMATS = ["sigcap", "npy", "pt", "gguf", "vllm-lens", "parquet", "arrow"];

export const actions = (state) => [
  h("button", { id: "name", onclick: () => name(state) }, state.name ? "Rename" : "Name"),
  h("button", { id: "link", onclick: () => link(state) }, "Link"),
  h("button", { onclick: () => save(state) }, "Download"),
];

const field = (label, attributes) =>
  h("label.field", {}, label, h("input", { autocomplete: "off", autofocus: true, ...attributes }));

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

function link(state) {
  const roles = [
    ["parent", "its parent"],
    ["child", "its child"],
  ];
  const fields = [
    field("The other State", { name: "other", required: true, placeholder: "A name or an id" }),
    select("Is", roles, "parent"),
    note("This records a declared edge. Link what you know, not what looks alike."),
  ];
  openDialog("Link this State", fields, "Link", async ({ other, is }) => {
    const [parent, child] = is === "parent" ? [other, state.id] : [state.id, other];
    await write("POST", "edges", { edges: [{ parent, child }] });
    showAgain(state);
  });
}

function save(state) {
  const fields = [
    select("Format", FORMATS, "sigcap"),
    note("A sigcap file holds the tensor bit for bit, and ingests elsewhere under the same id."),
  ];
  openDialog("Download this State", fields, "Download", ({ format }) =>
    download(statePath(state.id, "tensor"), { format }, state.id),
  );
}

/** By id, since the address may hold a name that has just been taken away. */
function showAgain(state) {
  const { ref, options } = current();
  if (ref === state.id) refresh();
  else go(href("state", options, state.id));
}
