// Where an arrow key leads in the projection.

export const DIRECTIONS = {
  ArrowRight: ["x", 1],
  ArrowLeft: ["x", -1],
  ArrowUp: ["y", 1],
  ArrowDown: ["y", -1],
};

/**
 * The next point along that axis. The nearest one in a direction would feel more natural, but
 * could leave some points out of reach, and this order visits all, even those that coincide.
 */
export function nextPoint(points, from, key) {
  const [axis, step] = DIRECTIONS[key];
  const ordered = d3.sort(points, (point) => point[axis]);
  if (!from) return ordered.at(step > 0 ? 0 : -1);
  return ordered[ordered.indexOf(from) + step] ?? from;
}
