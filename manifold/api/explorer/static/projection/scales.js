// Converts the projection's coordinates to pixels.

const PADDING = 44;

/** The transform that fits the points, with y upwards, at one scale on both axes. */
export function fit(points, width, height) {
  const [left, right] = d3.extent(points, (point) => point.x);
  const [top, bottom] = d3.extent(points, (point) => -point.y);
  const tightest = Math.min(
    (width - 2 * PADDING) / (right - left),
    (height - 2 * PADDING) / (bottom - top),
  );
  return d3.zoomIdentity
    .translate(width / 2, height / 2)
    .scale(Number.isFinite(tightest) ? tightest : 1)
    .translate(-(left + right) / 2, -(top + bottom) / 2);
}

/** A line that stops short of both its points, or nothing where they touch. */
export function between([x1, y1], [x2, y2], gap) {
  const length = Math.hypot(x2 - x1, y2 - y1);
  if (length <= 2 * gap) return "";
  const [dx, dy] = [((x2 - x1) * gap) / length, ((y2 - y1) * gap) / length];
  return `M${x1 + dx},${y1 + dy}L${x2 - dx},${y2 - dy}`;
}
