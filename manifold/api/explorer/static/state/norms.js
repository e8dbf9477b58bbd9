// A trace's norm at each position.

import { get, statePath } from "../api.js";
import { chart, WHOLE } from "../charts.js";
import { note, section } from "../components.js";
import { count, counted, number } from "../format.js";
import { later } from "../loading.js";

const ROWS_WITH_DOTS = 100;

export const norms = (state) =>
  section(
    "Norms by position",
    later(async () => drawn(await get(statePath(state.id, "norms")))),
  );

function drawn({ norms, positions, sinks }) {
  const rows = norms.map((norm, row) => ({ norm, row, position: positions?.[row] ?? row }));
  // Beside a sink, a linear axis would flatten every other row.
  const isLog = sinks.length > 0 && d3.min(norms) > 0;
  const at = { x: "position", y: "norm" };
  const title = ({ row, norm }) => `row ${row}: ${number(norm)}`;
  return [
    chart("The norm of each row", {
      height: 170,
      x: { ...WHOLE, label: positions ? "position" : "row", inset: 6 },
      y: isLog
        ? { type: "log", label: "norm, log scale", tickFormat: "~s", nice: true }
        : { label: "norm", zero: true, nice: true },
      marks: [
        Plot.line(rows, { ...at, stroke: "var(--accent)", strokeWidth: 1.25 }),
        rows.length <= ROWS_WITH_DOTS ? Plot.dot(rows, { ...at, r: 2, fill: "var(--accent)" }) : [],
        Plot.dot(
          sinks.map((row) => rows[row]),
          { ...at, r: 5, stroke: "var(--caution)" },
        ),
        Plot.tip(rows, Plot.pointerX({ ...at, title })),
      ],
    }),
    note(
      `${counted(rows.length, "row")}, with a median norm of ${number(d3.median(norms))}.`,
      positions &&
        " Position 0 is the prompt's last token; negative positions are its earlier tokens, and " +
          "positive ones are the reply's.",
      " A ring marks an attention sink, a row of outsized norm that search leaves out: ",
      sinks.length ? `this trace has ${count(sinks.length)}.` : "this trace has none.",
    ),
  ];
}
