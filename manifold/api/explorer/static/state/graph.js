// Lays a lineage graph out with dagre, across or down as fits better, and draws it.

import { h, svg } from "../dom.js";
import { arrowhead, edgePath } from "../edges.js";
import { stateHref } from "../router.js";
import { Graph, layout } from "../vendor/dagre.esm.js";

const NODE_HEIGHT = 40;
const SMALLEST = 0.8; // A graph that would have to shrink more than this scrolls instead.
const curve = d3
  .line(
    (point) => point.x,
    (point) => point.y,
  )
  .curve(d3.curveBasis);
const ruler = new OffscreenCanvas(1, 1).getContext("2d");

export function drawGraph(family, room) {
  const overflow = (graph) => Math.max(0, graph.graph().width * SMALLEST - room);
  const graph = d3.least([laidOut(family, "LR"), laidOut(family, "TB")], overflow);
  const { width, height } = graph.graph();
  const scale = overflow(graph) ? 1 : Math.min(1, room / width);
  const size = { width: width * scale, height: height * scale, viewBox: `0 0 ${width} ${height}` };
  const drawing = svg(
    "svg",
    { ...size, role: "group", "aria-label": "The lineage graph, from parents to children" },
    arrowhead(),
    graph.edges().map((edge) => link(graph.edge(edge))),
    graph.nodes().map((id) => node(graph.node(id), id === family.subject)),
  );
  const frame = h("div.graph", { "data-list": true }, drawing);
  const { x, y } = graph.node(family.subject);
  requestAnimationFrame(() =>
    frame.scrollTo(x * scale - frame.clientWidth / 2, y * scale - frame.clientHeight / 2),
  );
  return frame;
}

function laidOut({ nodes, links }, rankdir) {
  const graph = new Graph({ multigraph: true });
  graph.setGraph({ rankdir, ranksep: 38, nodesep: 10, edgesep: 10, marginx: 3, marginy: 3 });
  for (const each of nodes) {
    const text = Math.max(widthOf(each.label, 13), widthOf(each.detail, 11), 64);
    graph.setNode(each.id, { ...each, width: text + 24, height: NODE_HEIGHT });
  }
  for (const { parent, child, kind } of links) {
    const label = { kind, width: kind ? widthOf(kind, 11) + 8 : 0, height: 12, labelpos: "c" };
    graph.setEdge(parent, child, label, kind);
  }
  layout(graph);
  return graph;
}

function widthOf(text, size) {
  ruler.font = `600 ${size}px Inter, sans-serif`;
  return Math.ceil(ruler.measureText(text).width);
}

function link({ kind, points, x, y }) {
  if (!kind) return svg("path.tie", { d: curve(points) });
  return [edgePath(kind, { d: curve(points) }), svg("text.edge-label", { x, y }, kind)];
}

function node({ id, kind, label, detail, title, isNamed, x, y, width, height }, isSubject) {
  const parts = [
    svg("title", {}, title),
    svg("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: 4 }),
    svg("text", { x, y: detail ? y - 7 : y, class: kind === "state" && !isNamed && "id" }, label),
    detail ? svg("text.detail", { x, y: y + 9 }, detail) : null,
  ];
  if (kind !== "state") return svg("g.node", { class: kind }, parts);
  const attributes = { href: stateHref(id), "data-item": true };
  return svg("a.node", { ...attributes, "aria-current": isSubject && "true" }, parts);
}
