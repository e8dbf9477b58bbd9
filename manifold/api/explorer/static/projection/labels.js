// Puts each label on that side of its point where it hides the fewest others.

import { svg } from "../dom.js";

const GAP = 11;
const HALF_HEIGHT = 10;
const CHARACTER_WIDTH = 6.6;

/** A label with no room is left out, unless it `isNeeded`. */
export function placeLabels(marks, dots, room) {
  const taken = [];
  const isFree = (box) =>
    box.left > 0 && box.right < room && !taken.some((other) => overlap(box, other));
  const hidden = (box) =>
    d3.sum(dots, ([x, y]) => box.left < x && x < box.right && Math.abs(y - box.y) < HALF_HEIGHT);

  return marks.flatMap(({ at, text, isNeeded }) => {
    const sides = sidesOf(at, text.length * CHARACTER_WIDTH);
    const box = d3.least(sides.filter(isFree), hidden) ?? (isNeeded && sides[0]);
    if (!box) return [];
    taken.push(box);
    return svg("text.label", { x: box.x, y: box.y, "text-anchor": box.anchor }, text);
  });
}

const sidesOf = ([x, y], width) =>
  [
    { anchor: "start", x: x + GAP, y, left: x + GAP },
    { anchor: "end", x: x - GAP, y, left: x - GAP - width },
    { anchor: "middle", x, y: y - GAP - 4, left: x - width / 2 },
    { anchor: "middle", x, y: y + GAP + 4, left: x - width / 2 },
  ].map((side) => ({ ...side, right: side.left + width }));

const overlap = (a, b) =>
  a.left < b.right && b.left < a.right && Math.abs(a.y - b.y) < 1.5 * HALF_HEIGHT;
