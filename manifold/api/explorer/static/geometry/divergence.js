// Divergence: how far apart prompts lie at each layer, alone or against another model.

import { chart, legend, SERIES, WHOLE } from "../charts.js";
import { note, section, table } from "../components.js";
import { h } from "../dom.js";
import { count, number } from "../format.js";

const LAYER_AXIS = { ...WHOLE, label: "layer", inset: 8 };

export const divergence = (found) =>
  found.against
    ? [h("div.panels", {}, distances(found), ratios(found)), figures(found)]
    : h("div.panels", {}, distances(found), figures(found));

/** Intervals are bars, not a ribbon, since layers between the measured ones have none. */
function series(layers, y, interval, stroke) {
  const [y1, y2] = [0, 1].map((end) => (layer) => layer[interval]?.[end]);
  const hasAll = d3.pairs(layers).every(([a, b]) => b.layer === a.layer + 1);
  const strokeDasharray = hasAll ? null : "2 4"; // It crosses layers that were not measured.
  return [
    Plot.ruleX(layers, { x: "layer", y1, y2, stroke, strokeOpacity: 0.35, strokeWidth: 3 }),
    Plot.line(layers, { x: "layer", y, stroke, strokeWidth: 1.25, strokeDasharray }),
    Plot.dot(layers, { x: "layer", y, fill: stroke, r: 2.5 }),
  ];
}

const distances = ({ model, against, layers, policy }) =>
  section("Mean cosine distance", [
    chart("Mean cosine distance by layer", {
      height: 280,
      x: LAYER_AXIS,
      y: { label: "distance", zero: true, nice: true },
      marks: [
        against ? series(layers, "against_distance", "against_interval", SERIES[1]) : [],
        series(layers, "distance", "interval", SERIES[0]),
      ],
    }),
    against &&
      legend([
        [SERIES[0], model],
        [SERIES[1], against],
      ]),
    note(`States with the policy ${policy}. A bar is a layer's interval, where it has one.`),
  ]);

const ratios = ({ layers }) =>
  layers.some((each) => each.ratio) &&
  section("Ratio", [
    chart("The ratio of the two models' distances by layer", {
      height: 280,
      x: LAYER_AXIS,
      y: { label: "ratio, log scale", type: "log", tickFormat: "~r" },
      marks: [Plot.ruleY([1]), series(layers, "ratio", "simultaneous_interval", "var(--ink)")],
    }),
    note("A bar is a layer's joint interval, where it has one."),
  ]);

function figures({ layers, against }) {
  const range = (ends) => ends?.map(number).join(" to ") ?? "–";
  const column = (title, cell, kind = "") => ({ title, cell, kind: `number ${kind}` });
  const columns = [
    { title: "Layer", cell: (each) => each.layer },
    column("States", (each) => count(each.states), "wide"),
    column("Distance", (each) => number(each.distance)),
    column("Interval", (each) => range(each.interval), against ? "quiet wide" : "quiet"),
  ];
  const compared = [
    column("Against", (each) => number(each.against_distance)),
    column("Ratio", (each) => number(each.ratio)),
    column("Ratio interval", (each) => range(each.ratio_interval), "quiet wide"),
    column("Joint interval", (each) => range(each.simultaneous_interval), "quiet wide"),
  ];
  return section("By layer", table(against ? [...columns, ...compared] : columns, layers));
}
