// Trajectories: a space's traces as curves, and their basins.

import { chart, legend, OTHER, SERIES } from "../charts.js";
import { note, section } from "../components.js";
import { h } from "../dom.js";
import { clipped, counted, percent } from "../format.js";

export function trajectories({ curves, basins, explained }) {
  const colour = ({ basin }) => SERIES[basin] ?? OTHER;
  const points = curves.flatMap((curve) => curve.points.map(([x, y]) => ({ x, y, curve })));
  const style = { x: "x", y: "y", z: ({ curve }) => curve.state };
  const paint = ({ curve }) => colour(curve);
  const figure = chart("Each trace's path through the plane", {
    height: 460,
    x: { label: `PC 1, ${percent(explained[0])}`, inset: 10 },
    y: { label: `PC 2, ${percent(explained[1])}`, inset: 10, grid: false },
    color: { type: "identity" },
    marks: [
      Plot.line(points, { ...style, stroke: paint, strokeWidth: 1, strokeOpacity: 0.45 }),
      Plot.dot(points, Plot.selectLast({ ...style, fill: paint, r: 3.5 })),
      Plot.tip(
        points,
        Plot.pointer({ x: "x", y: "y", title: ({ curve }) => clipped(curve.label, 200) }),
      ),
    ],
  });
  const basinLabel = ({ states }, n) => `basin ${n + 1}, ${counted(states.length, "trace")}`;
  return section("Traces", [
    figure,
    legend(basins.map((basin, n) => [colour({ basin: n }), basinLabel(basin, n)])),
    note(
      `${counted(curves.length, "trace")}. Each line is one trace, row by row, and ends in a dot. `,
      "The axes differ in scale.",
    ),
  ]);
}
