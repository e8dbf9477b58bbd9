// A space's health: its norms, cosines, outlier dimensions and duplicates.

import { chart, histogram, WHOLE } from "../charts.js";
import { facts, note, section, stateLink, table } from "../components.js";
import { h } from "../dom.js";
import { count, number, percent } from "../format.js";

const LISTED = 10;

export function health(found) {
  const summary = facts({
    "States examined": count(found.states),
    Width: count(found.width),
    "Attention sinks": count(found.sinks),
  });
  return [
    h("div.summary", {}, summary),
    h(
      "div.panels",
      {},
      spread("Norm", found.norms, "norm", "States"),
      spread("Cosine", found.background, "cosine", "pairs"),
      spread("Centred cosine", found.centered_background, "cosine", "pairs"),
    ),
    found.norms && h("div.panels", {}, sizes(found), outliers(found)),
    oddStates(found),
  ];
}

const spread = (title, distribution, measure, things) =>
  distribution &&
  section(title, [
    histogram(distribution, measure, things),
    note(
      `The line is the median, ${number(distribution.median)}. The 5th and 95th percentiles are `,
      `${number(distribution.p05)} and ${number(distribution.p95)}.`,
    ),
  ]);

function sizes({ dimension_sizes: sizes, outlier_dimensions: outliers }) {
  const at = { x: (n) => n, y: (n) => sizes[n] };
  return section(
    "Size of each dimension",
    chart("Each dimension's root mean square", {
      height: 260,
      x: { ...WHOLE, label: "dimension", inset: 4 },
      y: { label: "root mean square", zero: true, nice: true },
      marks: [
        Plot.dot(d3.range(sizes.length), { ...at, r: 1.5, fill: "var(--faint)" }),
        Plot.dot(
          outliers.map((each) => each.dimension),
          { ...at, r: 3, fill: "var(--accent)" },
        ),
      ],
    }),
  );
}

function outliers({ outliers, outlier_dimensions: dimensions }) {
  if (!outliers) return null;
  const columns = [
    { title: "Dimension", cell: (each) => each.dimension },
    { title: "Mean", kind: "number", cell: (each) => number(each.mean) },
    { title: "Deviation", kind: "number wide", cell: (each) => number(each.deviation) },
    { title: "Times median", kind: "number", cell: (each) => each.times_median.toFixed(1) },
    { title: "Share", kind: "number", cell: (each) => percent(each.share) },
  ];
  return section("Outlier dimensions", [
    table(columns, dimensions.slice(0, LISTED)),
    outliers > LISTED && note(`These are the largest ${LISTED}.`),
  ]);
}

function oddStates({ large_states: large, flagged_states: flagged, duplicate_groups: groups }) {
  const links = (ids) => ids.map((id) => [stateLink({ id }), " "]);
  if (!large.length && !flagged.length && !groups.length) return null;
  return section("States to look at", [
    facts({
      "Large norms": links(large),
      Flagged: flagged.map(({ state, flag }) => h("div", {}, links([state]), flag)),
      Duplicates: groups.map((group) => h("div", {}, links(group))),
    }),
    note("Each list stops at 100."),
  ]);
}
