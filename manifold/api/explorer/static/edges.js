// How a recorded edge is drawn, in the lineage graph and in the projection. Its dashes tell its kind.

import { h, svg } from "./dom.js";

const DASHES = {
  turn: null,
  declared: "7 3",
  mount: "1 3.5",
  derived: "9 3 1 3",
  mapped: "3 3",
  recalled: "5 2 1 2 1 2",
};

export const edgePath = (kind, attributes) =>
  svg("path.edge", {
    "data-kind": kind,
    "stroke-dasharray": DASHES[kind],
    "marker-end": "url(#arrow)",
    ...attributes,
  });

export const arrowhead = () =>
  svg(
    "marker",
    {
      id: "arrow",
      viewBox: "0 -3 7 6",
      refX: 6,
      markerWidth: 7,
      markerHeight: 6,
      markerUnits: "userSpaceOnUse",
      orient: "auto",
    },
    svg("path.arrowhead", { d: "M0,-3L7,0L0,3z" }),
  );

export function edgeLegend(edges) {
  const kinds = Object.keys(DASHES).filter((kind) => edges.some((edge) => edge.kind === kind));
  const sample = (kind) =>
    svg("svg", { width: 36, height: 8, "aria-hidden": "true" }, edgePath(kind, { d: "M1,4H35" }));
  return h(
    "ul.legend",
    {},
    kinds.map((kind) => h("li", {}, sample(kind), kind)),
  );
}
