// Experiments and studies. The server writes their pages, and they are shown in a frame.

import { get, getText } from "../api.js";
import { empty, page, section, table } from "../components.js";
import { downloads } from "../dialog.js";
import { h } from "../dom.js";
import { count, shortId, shortIds, time } from "../format.js";
import { problem } from "../loading.js";
import { isBadRef, notFound } from "../not-found.js";
import { href } from "../router.js";

// The one place where text becomes markup. Its frame has no scripts, no origin and no network.
const asIs = { createHTML: (html) => html };
const reportMarkup = globalThis.trustedTypes?.createPolicy("report", asIs) ?? asIs;

export async function reports() {
  const [{ experiments }, { studies }] = await Promise.all([get("experiments"), get("studies")]);
  const lists = [
    section(
      "Experiments",
      experiments.length
        ? table(EXPERIMENT_COLUMNS, experiments, {})
        : empty("None yet. `manifold experiment run` makes one."),
    ),
    section(
      "Studies",
      studies.length
        ? table(STUDY_COLUMNS, studies, {})
        : empty("None yet. `manifold geometry run` makes one."),
    ),
  ];
  return page("Reports", null, h("div.results", { "data-list": "main" }, lists));
}

export const experiment = (_, ref) => report("Experiment", "experiments", ref);

export const study = (_, ref) => report("Study", "studies", ref);

async function report(title, collection, ref) {
  const view = title.toLowerCase();
  const path = `${collection}/${encodeURIComponent(ref)}`;
  const name = `${view}-${shortIds(ref)}`;
  const json = { "Download JSON": [path, {}, `${name}.json`] };
  const header = (files) =>
    h(
      "header.heading",
      {},
      h("h1", {}, `${title} `, h("bdi", {}, shortIds(ref))),
      downloads(files),
    );
  try {
    const frame = h("iframe.report", { sandbox: "", title });
    frame.srcdoc = reportMarkup.createHTML(await getText(`${path}/page`));
    return [header({ "Download page": [`${path}/page`, {}, `${name}.html`], ...json }), frame];
  } catch (error) {
    if (isBadRef(error)) return notFound(error, view, view, "reports");
    // A server without the `plot` extra has no page, but still has the JSON.
    if (error.status === 503) return [header(json), problem(error)];
    throw error;
  }
}

const link = (view, id, text) => h("a", { href: href(view, {}, id), "data-item": true }, text);

const EXPERIMENT_COLUMNS = [
  { title: "Title", kind: "text", cell: (each) => link("experiment", each.hash, each.title) },
  { title: "Plan", kind: "wide", cell: (each) => h("span.id", {}, shortId(each.hash)) },
  {
    title: "Items done",
    kind: "number",
    cell: (each) => `${count(each.items_done)} of ${count(each.items)}`,
  },
  { title: "Frozen, UTC", kind: "number wide quiet", cell: (each) => time(each.frozen_at) },
];

const models = (study) => study.models.map((model, n) => [n > 0 && ", ", h("bdi", {}, model)]);

const STUDY_COLUMNS = [
  { title: "Name", cell: (each) => link("study", each.id, each.name ?? shortId(each.id)) },
  { title: "Models", kind: "text", cell: models },
  { title: "Made, UTC", kind: "number wide quiet", cell: (each) => time(each.made_at) },
];
