// A State's recorded relatives. Where the record stops, the graph says so.

import { get, statePath } from "../api.js";
import { isolated } from "../bidi.js";
import { ANCESTRY, ancestry, note, section, stateLink, sentence } from "../components.js";
import { h, responsive } from "../dom.js";
import { clipped, shortId, shortIds } from "../format.js";
import { later } from "../loading.js";
import { declaredEdges } from "./declared-edges.js";
import { drawGraph } from "./graph.js";

const MOST = 30;

export const lineage = (state) =>
  section(
    "Lineage",
    later(async () => {
      const family = await get(statePath(state.id, "family"), { limit: MOST });
      const graph = graphOf(family, state);
      return [
        responsive((width) => drawGraph(graph, width)),
        note(
          "Its ancestry is ",
          ancestry(state.ancestry),
          `. ${ANCESTRY[state.ancestry]}`,
          family.truncated && " Only its nearest relatives are shown; open one to go further.",
        ),
        family.gaps.map((gap) => gapWarning(gap, family, state)),
        declaredEdges(family, state),
      ];
    }),
  );

const gapWarning = ({ state, missing, relation, reason }, { states }, subject) =>
  h(
    "p.warning",
    {},
    state === subject.id
      ? "Its"
      : [stateLink(states.find(({ id }) => id === state) ?? { id: state }), ": its"],
    ` ${relation} `,
    h("bdi.id", {}, shortIds(missing)),
    " ",
    sentence(`${shortIds(reason)}.`),
  );

function graphOf({ states, edges, gaps }, subject) {
  const nodes = new Map(states.map((state) => [state.id, stateNode(state, subject)]));
  const links = [...edges];

  for (const { state, missing, relation, reason } of gaps) {
    const id = `gap ${missing}`;
    const title = `${isolated(shortIds(missing))} ${shortIds(reason)}`;
    nodes.set(id, {
      id,
      kind: "gap",
      label: "missing",
      detail: clipped(shortIds(missing), 18),
      title,
    });
    links.push(relation === "child" ? { parent: state, child: id } : { parent: id, child: state });
  }
  for (const state of states.filter(({ ancestry }) => ancestry === "unknown")) {
    const id = `before ${state.id}`;
    const title = ANCESTRY.unknown;
    nodes.set(id, { id, kind: "unknown", label: "unknown", detail: "no record", title });
    links.push({ parent: id, child: state.id });
  }
  const isWhole = ({ parent, child }) => nodes.has(parent) && nodes.has(child);
  return { nodes: [...nodes.values()], links: links.filter(isWhole), subject: subject.id };
}

function stateNode(state, subject) {
  const details = [
    state.name && shortId(state.id),
    state.ancestry === "root" && "root",
    state.model !== subject.model && isolated(clipped(state.model.split("/").at(-1), 16)),
    state.layer !== subject.layer && `layer ${state.layer}`,
  ];
  return {
    id: state.id,
    kind: "state",
    isNamed: Boolean(state.name),
    label: state.name ? clipped(state.name, 22) : shortId(state.id),
    detail: details.filter(Boolean).join(" · "),
    title: [state.name, state.id, state.conversation].filter(Boolean).join("\n"),
  };
}
