// The address is `#/view/ref?options`, and holds all that is needed to show a view again.

export function current() {
  const [, view, ref, query] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/);
  const given = new URLSearchParams(query);
  const options = Object.fromEntries(given);
  if (given.has("where")) options.where = given.getAll("where"); // It alone may be repeated.
  return { view: view || "states", ref: decoded(ref), options };
}

export function href(view, options = {}, ref = "") {
  return `#/${view}${ref && `/${encodeURIComponent(ref)}`}${queryOf(options)}`;
}

export const stateHref = (id) => href("state", {}, id);

/** The present address, with some options changed. Null takes one away. */
export function hrefWith(changes) {
  const { view, ref, options } = current();
  return href(view, { ...options, ...changes }, ref);
}

export function go(address) {
  location.hash = address;
}

/** Record options that the caller has shown by itself, without a step in the history. */
export function amend(changes) {
  history.replaceState(null, "", hrefWith(changes));
}

export const onChange = (listener) => addEventListener("hashchange", listener);

export const refresh = () => dispatchEvent(new HashChangeEvent("hashchange"));

/** An array repeats its key. */
export function queryOf(options) {
  const given = Object.entries(options)
    .flatMap(([key, values]) => [values].flat().map((value) => [key, value]))
    .filter(([, value]) => (value ?? "") !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // Someone typed a bare %.
  }
}
