// What was recalled for a reply, and how it reached the model.

import { note } from "../components.js";
import { h } from "../dom.js";
import { count, counted } from "../format.js";
import { turnLink } from "./links.js";

export const isRecalled = ({ passages, forgotten }) => passages.length + forgotten > 0;

/** The store records `state` only if every receipt of the delivery is verified. */
const DELIVERIES = {
  state: "delivered as a State",
  text: "delivered as text in the prompt, so no mount was needed",
};

export const recalled = ({ passages, delivered, forgotten }) => [
  h(
    "p",
    {},
    `${counted(passages.length + forgotten, "passage")}, `,
    DELIVERIES[delivered] ?? h("span.bad", {}, "sent as a State, but no receipt proves the mount"),
  ),
  passages.map((each) => passage(each)),
  forgotten > 0 &&
    note(`Not shown: ${count(forgotten)} from a conversation now forgotten, or in another scope.`),
];

export const passage = ({ turn, text }, attributes) =>
  quote(text || h("i.erased", {}, "Erased"), turn, attributes);

/** Some of a turn's words, and a link to where they were said. */
export const quote = (words, turn, attributes) =>
  h(
    "figure.quote",
    {},
    h("blockquote.said", { dir: "auto" }, words),
    h("figcaption", {}, h("bdi", {}, turn.speaker), " in ", turnLink(turn, attributes)),
  );
