// Chooses the point that an arrow key or a page key moves to.

const DIRECTIONS = {
  ArrowRight: [1, 0],
  ArrowLeft: [-1, 0],
  ArrowUp: [0, 1],
  ArrowDown: [0, -1],
};

/** Arrows can leave a point out of reach, as where two coincide. These keys visit every one. */
const TURNS = { PageDown: 1, PageUp: -1 };

export const isStep = (key) => key in DIRECTIONS || key in TURNS;

export const nextPoint = (points, from, key) =>
  key in TURNS ? inTurn(points, from, TURNS[key]) : towards(points, from, DIRECTIONS[key]);

/** The nearest point that lies more in that direction than to either side of it. */
function towards(points, from, [dx, dy]) {
  if (!from) return d3.least(points, ({ x, y }) => x * dx + y * dy);
  const ahead = points.filter(({ x, y }) => {
    const along = (x - from.x) * dx + (y - from.y) * dy;
    const across = (x - from.x) * dy - (y - from.y) * dx;
    return along > 0 && along >= Math.abs(across);
  });
  return d3.least(ahead, ({ x, y }) => Math.hypot(x - from.x, y - from.y)) ?? from;
}

function inTurn(points, from, step) {
  const ordered = d3.sort(points, (point) => point.x);
  if (!from) return ordered.at(step > 0 ? 0 : -1);
  return ordered[ordered.indexOf(from) + step] ?? from;
}
