// The nearest States, each a dot under the histogram of the space's scores. A line would look like
// an edge, so none is drawn.

import { get, statePath } from "../api.js";
import { bars, chart } from "../charts.js";
import { empty, note, section, select, stateLink, table } from "../components.js";
import { h } from "../dom.js";
import { aboutColumn } from "../excerpts.js";
import { labelFilter } from "../filter.js";
import { count, counted, fixed, number } from "../format.js";
import { fill, later } from "../loading.js";
import { amend } from "../router.js";
import { spaceOf } from "../spaces.js";

const METRICS = ["cosine", "standardized", "dot"];
const MARGIN = 12;

export function neighbors(state, { metric = "cosine", k = 10, where = [] }) {
  const question = { metric, k, where };
  const host = h("div.neighbors");
  const load = () => fill(host, () => answer(state, { ...question }));
  const change = (option) => (value) => {
    question[option] = value;
    amend({ [option]: value });
    load();
  };
  load();
  return section(
    "Neighbours",
    [later(() => labelFilter(spaceOf(state), where, change("where"))), host],
    select("Metric", METRICS, metric, change("metric")),
    select("Show", [5, 10, 25, 100], k, change("k")),
  );
}

async function answer(state, { metric, k, where }) {
  const [{ neighbors, pool }, background] = await Promise.all([
    get(statePath(state.id, "neighbors"), { metric, k, where }),
    get(statePath(state.id, "background"), { metric }),
  ]);
  const fitting = where.length ? " that fits the filter" : "";
  if (!neighbors.length) return empty(`Its space has no other State${fitting} to compare it with.`);
  const score = (hit) => (metric === "dot" ? number(hit.score) : fixed(hit.score, 4));
  const hasPercentiles = background.pairs > 0;
  const columns = [
    { title: "State", cell: (hit) => stateLink(hit.state, { "data-item": true }) },
    await aboutColumn(neighbors, (hit) => hit.state),
    hasPercentiles && againstBackground(neighbors, background),
    { title: "Score", kind: hasPercentiles ? "number wide" : "number", cell: score },
    hasPercentiles && {
      title: "Percentile",
      kind: "number",
      cell: (hit) => fixed(hit.percentile, 1),
    },
  ];
  return [
    table(columns, neighbors),
    note(
      `The nearest of ${counted(pool, "State")}${where.length ? " that the filter keeps" : ""}. `,
      [state, ...neighbors.map((hit) => hit.state)].some(({ rows }) => rows > 1) &&
        "A trace is scored by the mean of its rows, without its attention sinks. ",
      hasPercentiles
        ? [
            `Percentiles are among the scores of ${count(background.pairs)} pairs in this space`,
            h("span.widest", {}, ", shown in the histogram"),
            ". ",
          ]
        : "The space is too small to say what score is usual. ",
      "Similarity is not lineage.",
    ),
  ];
}

function againstBackground(neighbors, background) {
  const domain = d3.extent([...background.edges, ...neighbors.map((hit) => hit.score)]);
  const place = d3.scaleLinear(domain, [0, 100]);
  const title = chart("The scores of pairs in this space", {
    height: 64,
    marginLeft: MARGIN,
    marginRight: MARGIN,
    marginTop: 0,
    marginBottom: 18,
    x: { domain, label: null },
    y: { axis: null, grid: false },
    marks: [bars(background)],
  });
  const cell = (hit) =>
    h(
      "div.track",
      { style: `margin-inline: ${MARGIN}px` },
      h("span.score", { style: `left: ${place(hit.score)}%` }),
    );
  return { title, cell, kind: "scale widest" };
}
