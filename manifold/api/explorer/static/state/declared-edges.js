// The edges that a user declares, and may take back.

import { get, ApiError, write } from "../api.js";
import { note, select, stateLink, warnings } from "../components.js";
import { field, openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { layerLabel } from "../format.js";
import { refresh } from "../router.js";

const ROLES = [
  ["parent", "its parent"],
  ["child", "its child"],
];

export function declareEdge(state) {
  const names = h("datalist", { id: "names" });
  const fields = [
    field("The other State", {
      name: "other",
      required: true,
      placeholder: "A name or an id",
      list: names.id,
      oninput: ({ target }) => suggest(names, target, state),
    }),
    names,
    select("Is", ROLES, "parent"),
    note("This records a declared edge. Declare what you know, not what looks alike."),
  ];
  openDialog("Add a lineage edge", fields, "Add edge", async ({ other, is }) => {
    const [parent, child] = is === "parent" ? [other.trim(), state.id] : [state.id, other.trim()];
    await addEdge({ parent, child }, false).catch((error) => {
      if (error.code === "no_ancestry") askAboutMissing({ parent, child }, error.message);
      throw error; // This dialog stays open, with the id to mend.
    });
  });
}

async function addEdge(edge, allow_missing) {
  await write("POST", "edges", { edges: [edge], allow_missing });
  refresh();
}

function askAboutMissing(edge, reason) {
  const fields = [
    warnings([reason]),
    note("Link it only if you expect that State to arrive."),
  ];
  openDialog("Link to a State that is not here?", fields, "Link anyway", () => addEdge(edge, true));
}

async function suggest(names, input, state) {
  const text = input.value.trim();
  if (!text) return names.replaceChildren();
  try {
    const { states } = await get("names", { text });
    if (text !== input.value.trim()) return;
    const others = states.filter(({ id, name }) => name && id !== state.id);
    names.replaceChildren(
      ...others.map((other) => h("option", { value: other.name }, layerLabel(other))),
    );
  } catch (error) {
    if (!(error instanceof ApiError)) throw error; // Submitting shows a refusal.
  }
}

/** Those of a family's declared edges that start or end at `subject`. */
export function declaredEdges({ states, edges }, subject) {
  const link = (id) => stateLink(states.find((state) => state.id === id) ?? { id });
  const entry = (edge) =>
    h(
      "p.note.declared",
      {},
      edge.child === subject.id
        ? ["Declared parent: ", link(edge.parent)]
        : ["Declared child: ", link(edge.child)],
      h("button.plain", { onclick: () => confirmRemoval(edge, edges, link) }, "Remove edge"),
    );
  return edges
    .filter(
      ({ kind, parent, child }) => kind === "declared" && [parent, child].includes(subject.id),
    )
    .map(entry);
}

function confirmRemoval({ parent, child }, edges, link) {
  // The route cuts every edge between two States, and only a declared one can be put back.
  const alongside = edges.filter(
    (edge) => edge.parent === parent && edge.child === child && edge.kind !== "declared",
  );
  const fields = [
    note(link(parent), " will no longer be a parent of ", link(child), ". Both States stay."),
    warnings(alongside.map(({ kind }) => `The ${kind} edge between them goes too, for good.`)),
  ];
  openDialog("Remove this edge?", fields, "Remove", async () => {
    await write("DELETE", `edges?${new URLSearchParams({ parent, child })}`);
    refresh();
  });
}
