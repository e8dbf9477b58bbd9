// Sorts the projection's points into groups, by conversation or by a label. Each group differs from
// the others in shape or in size, as well as in colour.

import { ask } from "../api.js";
import { OTHER, SERIES } from "../charts.js";
import { excerptsOf, isUnnamed } from "../excerpts.js";
import { counted } from "../format.js";

const LISTED = 40;
const STEPS = 6;
const HOW_TO_READ_A_SCALE = "Larger marks have higher values. A step includes its lower end.";

const polygon = (corners, turn = 0) => ({
  draw(path, area) {
    const radius = Math.sqrt((2 * area) / (corners * Math.sin((2 * Math.PI) / corners)));
    d3.range(corners).forEach((n) => {
      const [x, y] = d3.pointRadial(2 * Math.PI * (n / corners + turn), radius);
      n ? path.lineTo(x, y) : path.moveTo(x, y);
    });
    path.closePath();
  },
});
const bar = (stretch) => ({
  draw(path, area) {
    const [width, height] = [Math.sqrt(area) * stretch, Math.sqrt(area) / stretch];
    path.rect(-width / 2, -height / 2, width, height);
  },
});
const SHAPES = [
  ...[d3.symbolCircle, d3.symbolSquare, polygon(3), d3.symbolDiamond, d3.symbolCross],
  ...[polygon(3, 0.5), d3.symbolStar, bar(1.7), d3.symbolWye, bar(1 / 1.7)],
];

const GREY = { colour: OTHER, shape: d3.symbolCircle, size: 0.75, isMinor: true };
const HOLLOW = { ...GREY, isHollow: true };
const series = (rank) =>
  rank < SERIES.length ? { colour: SERIES[rank], shape: SHAPES[rank], size: 1 } : GREY;

/** The path of a group's mark, which at size 1 has the area of a circle of that radius. */
export const outline = ({ shape, size }, radius) =>
  d3.symbol(shape, Math.PI * (radius * size) ** 2)();

export const ungrouped = (points) => rest(points, []);

/**
 * This and `byLabel` give `{groups, remark}`. Every point is in one group, which is
 * `{id, title, members, mark}`. One without an id cannot be picked out.
 */
export async function byConversation(points) {
  // A colour joins points, so a lone point has none.
  const shared = d3
    .groups(points, (point) => point.conversation)
    .filter(([name, members]) => name && members.length > 1);
  const listed = d3.sort(shared, ([, members]) => -members.length).slice(0, LISTED);
  const unnamed = listed.map(([, members]) => members[0]).filter(isUnnamed);
  const { excerpts } = await excerptsOf(unnamed.map((point) => point.state));
  const groups = listed.map(([id, members], rank) => {
    return { id, title: excerpts[members[0].state] ?? id, members, mark: series(rank) };
  });
  return {
    groups: [...groups, ...rest(points, groups, "Other States")],
    remark: groups.length ? tooMany(groups) : "No two of these States share a conversation.",
  };
}

export async function byLabel(points, key) {
  const { labels } = await ask("labels", { ids: points.map((point) => point.state), key });
  const values = new Map(points.map((point, n) => [point, Object.values(labels[n].metadata)[0]]));
  const valueOf = (point) => values.get(point);
  const having = points.filter((point) => valueOf(point) !== undefined);
  const numeric = having.filter((point) => typeof valueOf(point) === "number");
  const isScale = new Set(numeric.map(valueOf)).size > SERIES.length;
  const steps = isScale ? scale(numeric, valueOf) : [];
  const named = isScale ? having.filter((point) => typeof valueOf(point) !== "number") : having;
  const kinds = categories(named, valueOf, isScale ? hueless : series);
  const groups = [...steps, ...kinds.slice(0, LISTED)];
  const lacking = points.filter((point) => valueOf(point) === undefined);
  return {
    groups: [
      ...groups,
      ...rest(having, groups, counted(kinds.length - LISTED, "other value")),
      { id: "none", title: "No value", members: lacking, mark: HOLLOW, isMissing: true },
    ].filter(({ members, isStep }) => members.length || isStep),
    remark: isScale ? HOW_TO_READ_A_SCALE : tooMany(kinds),
  };
}

/** Beside a scale, a hue or a circle would read as a number. */
const hueless = (rank) => ({ ...series(Math.min(rank + 1, SHAPES.length - 1)), colour: OTHER });

/** A few values are listed in their own order, and many with the commonest first. */
function categories(points, valueOf, markOf) {
  const found = d3.groups(points, valueOf);
  const isMany = found.length > SERIES.length;
  const texts = d3.rollup(
    found,
    (alike) => alike.length,
    ([value]) => `${value}`,
  );
  const needsQuotes = (value) =>
    typeof value === "string" && (texts.get(value) > 1 || value !== value.trim() || !value);
  return d3
    .sort(
      found,
      ([, members]) => (isMany ? -members.length : 0),
      ([value]) => typeof value,
      ([value]) => value,
    )
    .map(([value, members], rank) => {
      const title = needsQuotes(value) ? `"${value}"` : `${value}`;
      return { id: JSON.stringify(value), title, members, mark: markOf(rank) };
    });
}

/** Equal steps, highest first. If most points would share one, the steps are quantiles instead. */
function scale(points, valueOf) {
  const sorted = d3.sort(points.map(valueOf));
  const [least, most] = [sorted[0], sorted.at(-1)];
  const stepsOf = (cuts) => d3.group(points, (point) => d3.bisectRight(cuts, valueOf(point)));
  let cuts = d3.ticks(least, most, STEPS).filter((cut) => least < cut && cut < most);
  if (d3.max(stepsOf(cuts).values(), (members) => members.length) > points.length / 2) {
    cuts = quantileCuts(sorted);
  }
  const members = stepsOf(cuts);
  return d3.range(cuts.length, -1, -1).map((n) => {
    const [from, to, share] = [cuts[n - 1], cuts[n], n / cuts.length];
    const title =
      n === 0 ? `under ${to}` : n === cuts.length ? `${from} and over` : `${from} to ${to}`;
    const mark = { colour: ramp(share), shape: d3.symbolCircle, size: 0.65 + 0.7 * share };
    return { id: title, title, members: members.get(n) ?? [], mark, isStep: true };
  });
}

/** Rounded to the fewest digits that keep them apart, and above the least value. */
function quantileCuts(sorted) {
  const above = sorted.filter((value) => value > sorted[0]);
  const at = (n) => above[Math.floor((n * above.length) / STEPS)];
  const exact = [...new Set(d3.range(1, STEPS).map(at))];
  const staysNear = (cut, n) =>
    cut > (exact[n - 1] ?? sorted[0]) && cut < (exact[n + 1] ?? Infinity);
  return d3
    .range(2, 18)
    .map((digits) => exact.map((cut) => Number(cut.toPrecision(digits))))
    .find((rounded) => rounded.every(staysNear) && new Set(rounded).size === exact.length);
}

const ramp = (share) => `color-mix(in oklch, var(--scale-high) ${100 * share}%, var(--scale-low))`;

function rest(points, groups, title) {
  const grouped = new Set(groups.flatMap(({ members }) => members));
  const members = points.filter((point) => !grouped.has(point));
  return members.length ? [{ title, members, mark: GREY }] : [];
}

const tooMany = (groups) =>
  groups.length > SERIES.length &&
  `Only the ${SERIES.length} largest have a mark of their own. Press one to pick it out.`;
