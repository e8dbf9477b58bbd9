// Local intrinsic dimension: a histogram of the points' estimates.

import { histogram } from "../charts.js";
import { facts, note, section } from "../components.js";
import { h } from "../dom.js";
import { count, counted, number } from "../format.js";

export function dimension({ distribution, k, width, duplicates, sinks }) {
  const summary = facts({
    Median: number(distribution.median),
    "Middle half": `${number(distribution.p25)} to ${number(distribution.p75)}`,
    Width: count(width),
    "Distinct points": count(distribution.count),
    Duplicates: count(duplicates),
  });
  return [
    h("div.summary", {}, summary),
    h(
      "div.results",
      {},
      section("Local intrinsic dimension", [
        histogram(distribution, "dimension", "points"),
        note(
          `By maximum likelihood, from each point's ${k} nearest. The line is the median.`,
          sinks > 0 && ` Left out: ${counted(sinks, "attention sink")}.`,
        ),
      ]),
    ),
  ];
}
