// The page for a ref that fits nothing, or several things.

import { page, sentence } from "./components.js";
import { h } from "./dom.js";
import { shortIds } from "./format.js";
import { href } from "./router.js";

export const isBadRef = ({ status, candidates }) =>
  status === 404 || (status === 409 && candidates.length > 0);

/** `view` shows one `noun`, and `listView` all of them. */
export function notFound({ status, message, candidates }, noun, view, listView) {
  const link = (ref) =>
    h("li", {}, h("a", { href: href(view, {}, ref), "data-item": true }, shortIds(ref)));
  const reason = candidates.length ? message.replace(/ Did you mean .*\?$/, "") : message;
  return page(
    status === 404 ? `No such ${noun}` : `More than one ${noun} fits`,
    h("span", { role: "alert" }, sentence(reason)),
    candidates.length > 0 && [
      h("h2", {}, "Did you mean"),
      h("ul.candidates", { "data-list": "main" }, candidates.map(link)),
    ],
    h("p", {}, h("a", { href: href(listView) }, "See the list")),
  );
}
