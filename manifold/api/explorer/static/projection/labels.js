// Puts each label on that side of its point where it hides the fewest others.

import { svg } from "../dom.js";

const GAP = 11;
const HALF_HEIGHT = 10;
const CHARACTER_WIDTH = 6.6;
const AXIS_STRIP = 26; // Along the left and the bottom, for the axes' titles.

/** A label with no room is left out, unless it `isNeeded`. So is one whose point is out of view. */
export function placeLabels(marks, dots, width, height) {
  const taken = [];
  const isInView = ({ at: [x, y] }) => 0 <= x && x <= width && 0 <= y && y <= height;
  const movedInside = (box) => ({
    ...box,
    left: clamp(box.left, AXIS_STRIP, width - box.width),
    y: clamp(box.y, HALF_HEIGHT, height - AXIS_STRIP - HALF_HEIGHT),
  });
  const shift = (box) => Math.hypot(movedInside(box).left - box.left, movedInside(box).y - box.y);
  const isFree = (box) => !shift(box) && !taken.some((other) => overlap(box, other));
  const hidden = (box) =>
    d3.sum(dots, ([x, y]) => box.left < x && x < right(box) && Math.abs(y - box.y) < HALF_HEIGHT);

  return marks.filter(isInView).flatMap(({ at, text, isNeeded }) => {
    const sides = sidesOf(at, text.length * CHARACTER_WIDTH);
    const box =
      d3.least(sides.filter(isFree), hidden) ?? (isNeeded && movedInside(d3.least(sides, shift)));
    if (!box) return [];
    taken.push(box);
    const x = box.left + box.width * { start: 0, middle: 0.5, end: 1 }[box.anchor];
    return svg("text.label", { x, y: box.y, "text-anchor": box.anchor }, text);
  });
}

const sidesOf = ([x, y], width) => [
  { anchor: "start", y, left: x + GAP, width },
  { anchor: "end", y, left: x - GAP - width, width },
  { anchor: "middle", y: y - GAP - 4, left: x - width / 2, width },
  { anchor: "middle", y: y + GAP + 4, left: x - width / 2, width },
];

const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

const right = (box) => box.left + box.width;

const overlap = (a, b) =>
  a.left < right(b) && b.left < right(a) && Math.abs(a.y - b.y) < 1.5 * HALF_HEIGHT;
