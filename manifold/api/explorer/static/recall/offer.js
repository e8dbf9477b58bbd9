// One offer: its evidence, what superseded it, and its mount plan or why it has none.

import { facts, sentence, stateLink, warnings } from "../components.js";
import { quote } from "../conversation/recalled.js";
import { h } from "../dom.js";
import { counted, fixed, layerLabel } from "../format.js";
import { marked } from "../turn-text.js";

const CONTEXT = 160;

export function offerView({ state, evidence, mount, reason }, index) {
  const { turn, propositions, scores, superseded_by: later } = evidence;
  const words = (turn, sentences) => quote(excerpt(turn, sentences), turn, { "data-item": true });
  return h(
    "article.evidence",
    { "aria-label": `Offer ${index + 1}`, class: later && "superseded" },
    h("span.position", {}, `${index + 1}`),
    h(
      "div",
      {},
      words(turn, propositions),
      facts({
        "Superseded by": later && words(later.turn, [later.proposition]),
        Score: [
          fixed(scores.text, 2),
          ` · it holds ${Math.round(100 * scores.coverage)}% of the words that the question needs`,
        ],
        State: state && [stateLink(state), ` ${layerLabel(state)}`],
        "Mount plan": mount ? plan(mount) : ["None. ", sentence(reason)],
      }),
    ),
  );
}

/** The sentences, with a little of what is around them. */
function excerpt({ text }, sentences) {
  const characters = [...text];
  const [first = 0, last = CONTEXT] = d3.extent(sentences.flatMap(({ span }) => span));
  const [from, to] = [Math.max(first - CONTEXT, 0), last + CONTEXT];
  const moved = sentences.map((each) => ({ ...each, span: each.span.map((at) => at - from) }));
  const shown = marked(characters.slice(from, to).join(""), moved);
  return [from > 0 && "… ", shown, to < characters.length && " …"];
}

function plan({ mode, positions, alpha, expected_applications, warnings: cautions }) {
  return h(
    "details",
    {},
    h(
      "summary",
      {},
      `${mode}, positions ${positions}, α ${alpha}`,
      cautions.length > 0 && [" · ", h("span.caution", {}, counted(cautions.length, "warning"))],
    ),
    h("p.note", {}, "Nothing has been mounted. ", sentence(expected_applications.rule)),
    warnings(cautions),
  );
}
