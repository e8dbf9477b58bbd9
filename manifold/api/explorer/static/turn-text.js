// A turn's text, verbatim, with its propositions marked by kind.

import { h } from "./dom.js";

const label = ({ kind, negated }) => `${negated ? "negated " : ""}${kind.replace("_", " ")}`;

/** Spans count code points, and imported ones may overlap, so the text is cut at every end. */
export function marked(text, propositions) {
  const characters = [...text];
  const cuts = d3.sort(new Set([0, characters.length, ...propositions.flatMap((p) => p.span)]));
  return d3.pairs(cuts).map(([from, to]) => {
    const piece = characters.slice(from, to).join("");
    const over = propositions.filter(({ span }) => span[0] <= from && to <= span[1]);
    if (!over.length) return piece;
    // CSS draws the labels, so that they are not copied with the text.
    const labels = over.filter(({ span }) => span[1] === to).map(label);
    const attributes = { "data-kind": over.at(-1).kind, "data-label": labels.join(", ") || null };
    return h("mark", attributes, h("span", {}, piece));
  });
}

export function words({ text }, isErased, propositions = []) {
  if (!text) return h("p.said", {}, h("i.erased", {}, isErased ? "Erased" : "No text"));
  return h("p.said", { dir: "auto" }, marked(text, propositions));
}

export const turnText = ({ turn, erased, propositions }) =>
  h("div.turn", {}, h("span.speaker", {}, turn.speaker), words(turn, erased, propositions));
