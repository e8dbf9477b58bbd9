// Filters States by their labels. The server parses every term and suggests them, so that a term
// means here what it means after `--where`.

import { ApiError, get } from "./api.js";
import { note, sentence } from "./components.js";
import { h, present } from "./dom.js";
import { count } from "./format.js";
import { fill, problem } from "./loading.js";

const KEYS_SHOWN = 24;
const PAUSE_MS = 100;

/**
 * A field for a term, the `terms` in force, and what could be typed next. `space` holds a model, a
 * layer and a site, any of which may be missing. It is null if there is nothing to filter by.
 */
export async function labelFilter(space, terms, onChange) {
  const input = h("input", {
    id: "where",
    placeholder: "key=value, or key>=number",
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
    enterkeyhint: "go",
    oninput: suggest,
    onkeydown,
  });
  const applied = h("span.terms");
  const suggestions = h("div.suggestions", { "data-list": true });
  const form = h(
    "form.filter",
    { "aria-label": "Filter by labels", onsubmit },
    h("div.entry", {}, h("label", { for: input.id }, "Where"), applied, input),
    suggestions,
  );

  function suggest() {
    const text = input.value;
    return fill(suggestions, async () => {
      if (text) await new Promise((resume) => setTimeout(resume, PAUSE_MS));
      if (text !== input.value) return null; // The user has typed on.
      try {
        const found = await get("labels/suggestions", { ...space, where: terms, text });
        return offers(found, text, type, add);
      } catch (error) {
        if (!(error instanceof ApiError)) throw error;
        return text ? note(sentence(error.message)) : null; // It is only half typed.
      }
    });
  }

  function type(text) {
    input.value = text;
    // On a phone, the keyboard would rise over the suggestions and the results.
    if (!matchMedia("(pointer: coarse)").matches) input.focus();
    suggest();
  }

  function onkeydown(event) {
    if (event.key === "ArrowDown") suggestions.querySelector("[data-item]")?.focus();
    else if (event.key === "Escape") type("");
    else return;
    event.preventDefault();
  }

  function onsubmit(event) {
    event.preventDefault();
    const term = input.value.trim();
    if (!term) return;
    // A term that the server refuses stays in the field, to be mended.
    get("states", { ...space, where: [...terms, term], limit: 1 }).then(
      () => form.isConnected && add(term),
      (error) => fill(suggestions, () => problem(error)),
    );
  }

  const add = (term) => change([...new Set([...terms, term])]);

  function change(changed) {
    terms = changed;
    showTerms();
    type("");
    onChange(terms);
  }

  function showTerms() {
    const chip = (term) =>
      h(
        "button.term",
        { type: "button", title: "Remove", onclick: () => change(terms.filter((t) => t !== term)) },
        h("span.unseen", {}, "Remove "),
        h("bdi", {}, term),
      );
    applied.replaceChildren(...terms.map(chip));
  }

  showTerms();
  await suggest();
  return terms.length || suggestions.hasChildNodes() ? form : null;
}

function offers({ keys, terms, omitted, range }, text, onKey, onTerm) {
  const offer = (label, onclick, states) =>
    h(
      "button.offer",
      { type: "button", "data-item": true, onclick },
      h("bdi", {}, label),
      states != null && [" ", h("span.number", {}, count(states))],
    );
  const starts = Object.entries(keys).filter(([, start]) => start);
  const more = omitted + Math.max(0, starts.length - KEYS_SHOWN);
  const shown = present([
    starts.slice(0, KEYS_SHOWN).map(([key, start]) => offer(key, () => onKey(start))),
    terms.map(({ term, states }) => offer(term, () => onTerm(term), states)),
    range && h("span.quiet", {}, `from ${range[0]} to ${range[1]}`),
    more > 0 && h("span.quiet", {}, `and ${count(more)} more; type to narrow them`),
  ]);
  if (!shown.length) return text ? note("No label of these States has that in it.") : null;
  return [starts.length > 0 && h("span.caption", {}, "Keys"), shown];
}
