// Experiments and studies. The server writes their pages, and they are shown in a frame.

import { href } from "../address.js";
import { get, getText } from "../api.js";
import { downloads } from "../dialog.js";
import { h } from "../dom.js";
import { count, shortId, time } from "../format.js";
import { later } from "../loading.js";
import { empty, page, section, table } from "../parts.js";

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

function report(title, collection, ref) {
  const path = `${collection}/${encodeURIComponent(ref)}`;
  const name = `${title.toLowerCase()}-${shortId(ref)}`;
  const files = {
    "Download page": [`${path}/page`, {}, `${name}.html`],
    "Download JSON": [path, {}, `${name}.json`],
  };
  return [
    h(
      "header.heading",
      {},
      h("h1", {}, `${title} `, h("span.id", {}, shortId(ref))),
      downloads(files),
    ),
    later(async () => {
      const frame = h("iframe.report", { sandbox: "", title });
      frame.srcdoc = reportMarkup.createHTML(await getText(`${path}/page`));
      return frame;
    }),
  ];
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

const STUDY_COLUMNS = [
  { title: "Name", cell: (each) => link("study", each.id, each.name ?? shortId(each.id)) },
  { title: "Models", kind: "text", cell: (each) => each.models.join(", ") },
  { title: "Made, UTC", kind: "number wide quiet", cell: (each) => time(each.made_at) },
];
