// What a result shows. The server writes every sentence, so the terminal says the same.

import { section, sentence, warnings } from "../components.js";
import { h } from "../dom.js";

export const findings = ({ findings, caveats }) =>
  h("section.findings", { "aria-label": "Findings" }, findings.map(finding), warnings(caveats));

function finding({ answer, sentence: text }) {
  const [opening, rest] = [text.slice(0, answer.length + 1), text.slice(answer.length + 1)];
  return h("p.finding", { "data-answer": answer }, h("strong", {}, opening), sentence(rest));
}

export function glossary({ glossary }) {
  const entry = ([term, meaning]) => [h("dt", {}, term), h("dd", {}, sentence(meaning))];
  return section("How to read this", h("dl.glossary", {}, Object.entries(glossary).map(entry)));
}
