// Local intrinsic dimension: a histogram of the points' estimates.

import { histogram } from "../charts.js";
import { facts, note, section } from "../components.js";
import { h } from "../dom.js";
import { count, number } from "../format.js";

export function dimension({ distribution, points, k, width, duplicates }) {
  const summary = facts({
    Median: number(distribution.median),
    "Middle half": `${number(distribution.p25)} to ${number(distribution.p75)}`,
    Width: count(width),
    "Distinct points": count(points.length - duplicates),
    k: count(k),
    Duplicates: count(duplicates),
  });
  return [
    h("div.summary", {}, summary),
    h(
      "div.results",
      {},
      section("Local intrinsic dimension", [
        histogram(distribution, "dimension", "points"),
        note("The line is the median."),
      ]),
    ),
  ];
}
