// A State's recorded relatives. Where the record stops, the graph says so.

import { get, statePath } from "../api.js";
import { h, responsive } from "../dom.js";
import { clipped, shortId } from "../format.js";
import { later } from "../loading.js";
import { ANCESTRY, ancestry, note, section, stateLink, sentence } from "../parts.js";
import { drawGraph } from "./graph.js";

const MOST = 30;

export const lineage = (state) =>
  section(
    "Lineage",
    later(async () => {
      const family = await get(statePath(state.id, "family"), { limit: MOST });
      const graph = graphOf(family, state, await lostChildren(family, state));
      return [
        responsive((width) => drawGraph(graph, width)),
        note(
          "Its ancestry is ",
          ancestry(state.ancestry),
          `. ${ANCESTRY[state.ancestry]}`,
          family.truncated && " Only its nearest relatives are shown; open one to go further.",
        ),
        family.gaps.map(gapWarning),
      ];
    }),
  );

const gapWarning = ({ state, missing, reason }) =>
  h("p.warning", {}, "Gap at ", stateLink({ id: state }), ": ", sentence(`${missing} ${reason}.`));

const brief = (missing) =>
  /^[0-9a-f]{32}$/.test(missing) ? shortId(missing) : clipped(missing, 18);

/** What is missing just below a State. A gap does not say on which side it lies. */
async function lostChildren({ gaps }, subject) {
  const isOwn = (gap) => gap.state === subject.id;
  // Only a broken State can lack a parent, so only then is the longer walk needed.
  const mayBeParents = subject.ancestry === "broken" && gaps.some(isOwn);
  const below = mayBeParents ? (await get(statePath(subject.id, "descendants"))).gaps : gaps;
  return new Set(below.filter(isOwn).map((gap) => gap.missing));
}

function graphOf({ states, edges, gaps }, subject, lostChildren) {
  const nodes = new Map(states.map((state) => [state.id, stateNode(state, subject)]));
  const links = [...edges];

  const below = descendants(subject.id, edges);
  for (const { state, missing, reason } of gaps) {
    const id = `gap ${missing}`;
    const title = `${missing} ${reason}`;
    nodes.set(id, { id, kind: "gap", label: "missing", detail: brief(missing), title });
    const isBelow = state === subject.id ? lostChildren.has(missing) : below.has(state);
    links.push(isBelow ? { parent: state, child: id } : { parent: id, child: state });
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

function descendants(id, edges) {
  const children = d3.group(edges, (edge) => edge.parent);
  const found = new Set([id]);
  for (const each of found) children.get(each)?.forEach((edge) => found.add(edge.child));
  found.delete(id);
  return found;
}

function stateNode(state, subject) {
  const details = [
    state.name && shortId(state.id),
    state.ancestry === "root" && "root",
    state.model !== subject.model && clipped(state.model.split("/").at(-1), 16),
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
