// Builds elements. A string always becomes a text node, so data cannot become markup.

import { DIRECTION_CONTROL, withoutControls } from "./bidi.js";

const SVG = "http://www.w3.org/2000/svg";

/** `h("a.quiet", {href, onclick}, ...children)`. What is null or false is left out. */
export const h = builder((name) => document.createElement(name), withControlsBoxed);

export const svg = builder((name) => document.createElementNS(SVG, name), withoutControls);

export const present = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false);

function builder(create, fromText) {
  return (selector, attributes = {}, ...children) => {
    const [name, ...classes] = selector.split(".");
    const element = create(name);
    for (const [key, value] of Object.entries(attributes)) {
      if (value == null || value === false) continue;
      if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
      else element.setAttribute(key, value === true ? "" : value);
    }
    if (classes.length) element.classList.add(...classes);
    const nodes = present(children).flatMap((c) => (typeof c === "string" ? fromText(c) : c));
    element.append(...nodes);
    return element;
  };
}

/** In a box of its own, a direction control reorders nothing, and is still copied with the text. */
function withControlsBoxed(text) {
  return text.split(DIRECTION_CONTROL).map((part, index) => {
    if (index % 2 === 0) return part;
    const code = `U+${part.codePointAt(0).toString(16).toUpperCase()}`;
    return h("span.direction-control", { "data-code": code }, new Text(part));
  });
}

/** Draws once its width is known, and again whenever that changes. */
export function responsive(draw) {
  const host = h("div.responsive");
  let drawn = 0;
  const observer = new ResizeObserver(() =>
    requestAnimationFrame(() => {
      const width = host.clientWidth;
      if (width && width !== drawn) host.replaceChildren(draw((drawn = width)));
    }),
  );
  observer.observe(host);
  return host;
}
