// A space's health: its norms, cosines, outlier dimensions and duplicates.

import { chart, histogram, WHOLE } from "../charts.js";
import { empty, facts, note, section, stateLink, table } from "../components.js";
import { h } from "../dom.js";
import { count, counted, number, percent } from "../format.js";

const LISTED = 10;

export function health(found) {
  const summary = facts({
    "States examined": count(found.states),
    "Outlier dimensions": `${count(found.outliers)} of ${count(found.width)}`,
    "Large norms": count(found.large),
    Duplicates: count(found.duplicates),
    Flagged: count(found.flagged),
    "Attention sinks": count(found.sinks),
  });
  return [
    h("div.summary", {}, summary),
    h(
      "div.panels",
      {},
      spread("Norms", found.norms, "norm", "States"),
      spread("Background", found.background, "cosine", "pairs"),
      spread("Background, less the mean", found.centered_background, "cosine", "pairs"),
    ),
    h("div.panels", {}, sizes(found), outliers(found)),
    oddStates(found),
  ];
}

const spread = (title, distribution, measure, things) =>
  section(
    title,
    distribution
      ? [
          histogram(distribution, measure, things),
          note(
            `The line is the median, ${number(distribution.median)}. Nine in ten lie from `,
            `${number(distribution.p05)} to ${number(distribution.p95)}.`,
          ),
        ]
      : empty("There are too few States to tell."),
  );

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

function outliers({ outliers, outlier_dimensions: dimensions, outlier_share: share }) {
  const title = "Outlier dimensions";
  if (!outliers) return section(title, empty("None is over six times the median one's size."));
  const columns = [
    { title: "Dimension", cell: (each) => each.dimension },
    { title: "Mean", kind: "number", cell: (each) => number(each.mean) },
    { title: "Deviation", kind: "number wide", cell: (each) => number(each.deviation) },
    { title: "× median", kind: "number", cell: (each) => each.times_median.toFixed(1) },
    { title: "Share", kind: "number", cell: (each) => percent(each.share) },
  ];
  return section(title, [
    table(columns, dimensions.slice(0, LISTED)),
    note(
      `Over six times the median one's size: ${counted(outliers, "dimension")}, with `,
      `${percent(share)} of the squared norms.`,
      outliers > LISTED && ` These are the first ${LISTED}.`,
    ),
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
