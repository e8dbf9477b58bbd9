// The models, and a page of States. Its cost does not depend on how many there are.

import { get } from "../api.js";
import { ancestry, checkbox, empty, heading, page, stateLink, table } from "../components.js";
import { h } from "../dom.js";
import { aboutColumn } from "../excerpts.js";
import { count, counted, layerLabel, shape, time } from "../format.js";
import { go, href, hrefWith } from "../router.js";
import { layerChoice, noStates } from "../spaces.js";

const PAGE = 100;

export async function states({ model, layer, site, named_only, after }) {
  const [{ models }, found] = await Promise.all([
    get("models"),
    get("states", { model, layer, site, named_only, after, limit: PAGE }),
  ]);
  if (!models.length) return page("States", null, noStates());

  const isNamedOnly = /^(true|t|1|on|yes|y)$/i.test(named_only); // As the server reads it.
  const namedOnly = (on) => go(hrefWith({ named_only: on || null, after: null }));
  const about = await aboutColumn(found.states);
  const list = h(
    "div",
    {},
    heading(
      model ?? "States",
      `${counted(found.total, isNamedOnly ? "named State" : "State")}, in order of arrival`,
      model ? layerChoice(models, { model, layer, site }, ["", "all"]) : null,
      checkbox("named-only", "Named only", isNamedOnly, namedOnly),
    ),
    found.states.length
      ? table(columns(about, !model && models.length > 1), found.states, { "data-list": "main" })
      : empty("No State fits these filters."),
    pager(found, after),
  );
  return h("div.with-index", {}, modelIndex(models, model), list);
}

function modelIndex(models, chosen) {
  const entry = (model, title, states, detail) =>
    h(
      "a",
      {
        href: href("states", { model }),
        "data-item": true,
        "aria-current": model === chosen && "true",
      },
      h("span", {}, title),
      h("span.number", {}, count(states)),
      detail && h("small", {}, detail),
    );
  const detail = ({ width, layers }) =>
    `width ${count(width)} · ${counted(new Set(layers.map(({ layer }) => layer)).size, "layer")}`;
  return h(
    "nav.index",
    { "aria-label": "Models", "data-list": true },
    entry(
      undefined,
      "All models",
      d3.sum(models, (model) => model.states),
    ),
    models.map((model) => entry(model.name, model.name, model.states, detail(model))),
  );
}

const columns = (about, withModel) => [
  { title: "State", cell: (state) => stateLink(state, { "data-item": true }) },
  about,
  withModel && { title: "Model", kind: "wide", cell: modelName },
  { title: "Layer", kind: "number", cell: (state) => layerLabel(state).replace("layer ", "") },
  !withModel && { title: "Policy", kind: "widest", cell: (state) => state.policy },
  { title: "Shape", kind: "number widest", cell: shape },
  { title: "Ancestry", kind: "wide", cell: (state) => ancestry(state.ancestry) },
  { title: "Captured, UTC", kind: "number widest quiet", cell: (state) => time(state.created_at) },
];

const modelName = ({ model }) => h("bdi.model", { title: model }, model.split("/").at(-1));

const pager = ({ states, total, next }, after) =>
  Boolean(after || next) &&
  h(
    "nav.pager",
    { "aria-label": "Pages" },
    h("span.quiet", {}, `${count(states.length)} of ${count(total)}`),
    after && h("a", { href: hrefWith({ after: null }) }, "First page"),
    next && h("a", { href: hrefWith({ after: next }) }, "Next page"),
  );
