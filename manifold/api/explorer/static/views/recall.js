// A question, and what one scope recalls for it. Without a scope, only what has none is seen.

import { ask, get } from "../api.js";
import { empty, heading, note, section, select } from "../components.js";
import { passage } from "../conversation/recalled.js";
import { h } from "../dom.js";
import { later } from "../loading.js";
import { offerView } from "../recall/offer.js";
import { go, href, refresh } from "../router.js";
import { scopeChoice, scopeHref, scopeLink } from "../scopes.js";

const MOST = 10;
const ENGINES = [
  ["torch", "built-in"],
  ["vllm", "vLLM"],
];

export async function recall(options) {
  const { q, engine = "torch" } = options;
  const scope = options.scope || undefined;
  const [scopes, { models }] = await Promise.all([get("scopes"), get("models")]);
  const stocked = models.filter(({ states }) => states > 0);
  const model = options.model ?? (await likeliestModel(stocked, q, scope));

  const input = h("input", {
    id: "question",
    type: "search",
    "aria-label": "Question",
    placeholder: "Ask as the user would, such as “Which city do I live in?”",
    autocomplete: "off",
    autofocus: !q,
    dir: "auto",
  });
  input.value = q ?? ""; // Unlike the attribute, this leaves the caret at the end.
  function show(changes) {
    const address = href("recall", { ...options, q: input.value.trim(), ...changes });
    if (address === location.hash) refresh();
    else go(address);
  }
  function onsubmit(event) {
    event.preventDefault();
    show();
  }
  const names = stocked.map(({ name }) => name);
  const choices = h(
    "div.controls",
    {},
    scopeChoice(scopes, scope, (scope) => show({ scope, model: null })),
    q && names.length > 1 && select("Model", names, model, (model) => show({ model })),
    q && model && select("Engine", ENGINES, engine, (engine) => show({ engine })),
  );
  const unscoped = h("a", { href: scopeHref(null) }, "conversations without a scope");
  return h(
    "div.results",
    {},
    heading("Recall", ["Only from ", scope ? ["the scope ", scopeLink(scope)] : unscoped]),
    h("form.question", { onsubmit }, input, h("button.primary", { id: "ask" }, "Recall")),
    choices,
    q
      ? later(() => answers(q, scope, model, engine))
      : note(
          "See what a model would be reminded of, and why. No model runs, and nothing is stored.",
        ),
  );
}

/** The model that read the scope's nearest turn, or else the one with the most States. */
async function likeliestModel(models, text, scope) {
  const fullest = d3.greatest(models, ({ states }) => states)?.name;
  if (models.length < 2 || !text) return fullest;
  const query = { text, scope: scope ?? "", k: MOST };
  // A question that is refused here is refused again below, where the reason is shown.
  const { hits } = await ask("search/text", query).catch(() => ({ hits: [] }));
  return hits.flatMap(({ states }) => states)[0]?.model ?? fullest;
}

async function answers(text, scope, model, engine_kind) {
  const query = { text, scope, model, engine_kind, k: MOST, stateless: true, explain: true };
  const { offers, reason } = await ask("recall", query);
  if (reason) return section("No offer", empty(reason));
  // The route that `generate` and the gateway use. Its model only decides whose rows are looked up.
  const request = { messages: [{ speaker: "user", text }], scope, model: model ?? "none" };
  const { passages } = await ask("recall/passages", request);
  return h(
    "div",
    { "data-list": "main" },
    section(
      "What a new chat would be given",
      passages.length
        ? passages.map((each) => passage(each, { "data-item": true }))
        : empty(
            "Nothing. A model is given only short sentences that answer, and are still current.",
          ),
    ),
    section("Offers", [
      offers.map(offerView),
      offers.length === MOST && note(`These are the best ${MOST}.`),
    ]),
  );
}
