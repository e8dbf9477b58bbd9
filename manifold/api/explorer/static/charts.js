// Observable Plot, in the page's type and colours.

import { h, responsive } from "./dom.js";

/** Series beyond these are grey, since a colour that came round again would claim a likeness. */
export const SERIES = d3.range(1, 11).map((n) => `var(--series-${n})`);
export const OTHER = "var(--faint)";

const DEFAULTS = { height: 220, marginLeft: 48, marginTop: 26, marginBottom: 38, marginRight: 12 };
const AXIS = { tickSize: 3, labelArrow: "none" };

export const chart = (ariaLabel, { x, y, ...options }) =>
  responsive((width) =>
    Plot.plot({
      ...DEFAULTS,
      ...options,
      ariaLabel,
      width,
      className: "plot",
      x: { ...AXIS, labelAnchor: "center", labelOffset: 34, ticks: width / 90, ...x },
      y: { ...AXIS, tickSize: 0, grid: true, ticks: 4, ...y },
    }),
  );

/** For an axis of layers or rows, which has nothing between its whole numbers. */
export const WHOLE = { tickFormat: (n) => (Number.isInteger(n) ? `${n}` : ""), tickSize: 0 };

export function bars({ edges, counts }) {
  const bins = counts.map((count, index) => ({ from: edges[index], to: edges[index + 1], count }));
  const fill = "var(--histogram)";
  return Plot.rectY(bins, { x1: "from", x2: "to", y: "count", fill, insetRight: 0.5 });
}

export const histogram = (distribution, measure, things) =>
  chart(`Histogram of ${measure}`, {
    height: 180,
    x: { label: measure },
    y: { ...WHOLE, label: things },
    marks: [bars(distribution), Plot.ruleX([distribution.median], { stroke: "var(--accent)" })],
  });

export const swatch = (colour) => h("span.swatch", { style: `background: ${colour}` });

/** From `[colour, label]` pairs. */
export const legend = (entries) =>
  h(
    "ul.legend",
    {},
    entries.map(([colour, label]) => h("li", {}, swatch(colour), h("bdi", {}, label))),
  );
