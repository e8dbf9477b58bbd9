// The text and the labels that the user gave a State.

import { get, statePath } from "../api.js";
import { empty, section } from "../components.js";
import { h } from "../dom.js";
import { later } from "../loading.js";
import { href } from "../router.js";
import { spaceOf } from "../spaces.js";

export const textAndLabels = (state) =>
  later(async () => {
    const { text, labels } = await get(statePath(state.id, "labels"));
    return [
      text && section("Text", h("p.said", { dir: "auto" }, text)),
      !text && !state.conversation && section("Text", empty("No turn or text is stored for it.")),
      labels.length > 0 && section("Labels", h("dl.labels", {}, labels.map(entryOf(state)))),
    ];
  });

const entryOf =
  (state) =>
  ({ key, value, term }) => {
    const shown = value.trim() ? h("bdi", {}, value) : h("i", {}, "blank");
    const list = term && href("states", { ...spaceOf(state), where: term });
    return h(
      "div",
      {},
      h("dt", {}, h("bdi", {}, key)),
      h("dd", {}, list ? h("a", { href: list, title: "List the States with it" }, shown) : shown),
    );
  };
