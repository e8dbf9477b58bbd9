// The models, and a page of States, newest first.

import { get } from "../api.js";
import {
  ancestry,
  checkbox,
  empty,
  heading,
  index,
  page,
  pager,
  stateLink,
  table,
} from "../components.js";
import { h } from "../dom.js";
import { aboutColumn } from "../excerpts.js";
import { labelFilter } from "../filter.js";
import { count, counted, layerLabel, shape, time } from "../format.js";
import { problem } from "../loading.js";
import { go, href, hrefWith } from "../router.js";
import { layerChoice, noStates } from "../spaces.js";

const PAGE = 100;

export async function states({ model, layer, site, named_only, where = [], after }) {
  const space = { model, layer, site };
  const query = { ...space, named_only, where, after, newest_first: true, limit: PAGE };
  const [{ models }, filter, found] = await Promise.all([
    get("models"),
    labelFilter(space, where, (where) => go(hrefWith({ where, after: null }))),
    get("states", query).catch((error) => {
      // The filter stays on the page, so that a term which is refused can be removed.
      if (!where.length || !(error.status < 500)) throw error;
      return { error };
    }),
  ]);
  if (!models.length) return page("States", null, noStates());

  const isNamedOnly = /^(true|t|1|on|yes|y)$/i.test(named_only); // As the server reads it.
  const namedOnly = (on) => go(hrefWith({ named_only: on || null, after: null }));
  const noun = isNamedOnly ? "named State" : "State";
  const list = h(
    "div",
    {},
    heading(
      model ?? "States",
      !found.error && `${counted(found.total, noun)}, newest first`,
      model ? layerChoice(models, space, ["", "all"]) : null,
      checkbox("named-only", "Named only", isNamedOnly, namedOnly),
    ),
    filter,
    found.error ? problem(found.error) : await listed(found, !model && models.length > 1, after),
  );
  return h("div.with-index", {}, modelIndex(models, model), list);
}

async function listed(found, withModel, after) {
  const { states } = found;
  return [
    states.length
      ? table(columns(await aboutColumn(states), withModel), states, { "data-list": "main" })
      : empty("No State fits these filters."),
    pager(states.length, found, after),
  ];
}

function modelIndex(models, chosen) {
  const entry = (model, title, size, detail) => {
    return { href: href("states", { model }), title, size, detail, isCurrent: model === chosen };
  };
  const detail = ({ width, layers }) =>
    `width ${count(width)} · ${counted(new Set(layers.map(({ layer }) => layer)).size, "layer")}`;
  const total = d3.sum(models, (model) => model.states);
  return index("Models", [
    entry(undefined, "All models", total),
    models.map((model) => entry(model.name, model.name, model.states, detail(model))),
  ]);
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
