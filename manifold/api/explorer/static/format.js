// Numbers, times and labels, as text.

export const count = (n) => n.toLocaleString("en-US");

export const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export const percent = (share) => `${(100 * share).toFixed(1)}%`;

export const number = (value) => (value == null ? "–" : d3.format(",.4r")(value));

export const fixed = (value, places) => (value == null ? "–" : d3.format(`,.${places}f`)(value));

/** In UTC, so that two people who share an address read the same time. */
export const time = (iso) => d3.utcFormat("%Y-%m-%d %H:%M")(new Date(iso));

/** A turn's time is any text. Only one that states its zone can be put into UTC. */
export const statedTime = (text) =>
  /^\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)$/.test(text) && !isNaN(new Date(text))
    ? `${time(text)} UTC`
    : text;

export const bytes = (n) =>
  `${d3
    .format(".3~s")(n)
    .replace(/[a-z]?$/i, " $&")}B`;

export const shortId = (id) => id.slice(0, 8);

export const shortIds = (text) => text.replaceAll(/\b[0-9a-f]{32,}\b/g, shortId);

export const layerLabel = ({ layer, site }) =>
  site === "residual" ? `layer ${layer}` : `layer ${layer}, ${site.replace("_", " ")}`;

export const shape = (state) => `${count(state.rows)} × ${count(state.width)}`;

export function clipped(text, length) {
  const characters = [...text];
  return characters.length > length ? `${characters.slice(0, length - 1).join("")}…` : text;
}
