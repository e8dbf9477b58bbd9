// The four geometry analyses. Each is drawn from its JSON, which the base install can give.

import { get } from "../api.js";
import { empty, heading, page, select } from "../components.js";
import { downloads } from "../dialog.js";
import { h } from "../dom.js";
import { dimension } from "../geometry/dimension.js";
import { divergence } from "../geometry/divergence.js";
import { findings, glossary } from "../geometry/findings.js";
import { health } from "../geometry/health.js";
import { trajectories } from "../geometry/trajectories.js";
import { later } from "../loading.js";
import { go, href, hrefWith } from "../router.js";
import { chosenSpace, isStored, layerChoice, modelChoice, noStates } from "../spaces.js";

const ANALYSES = [
  ["health", "Health", "Is anything odd about this space?", health],
  ["divergence", "Divergence", "How far apart are the prompts at each layer?", divergence],
  ["trajectories", "Trajectories", "Do the traces fall into groups?", trajectories],
  ["dimension", "Dimension", "How many dimensions are in use near each point?", dimension],
];

export async function geometry(options, ref) {
  const models = (await get("models")).models.filter((model) => model.states);
  if (!models.length) return page("Geometry", null, noStates());
  const analysis = ANALYSES.find(([name]) => name === (ref || "health"));
  if (!analysis) return page("Geometry", null, tabs(ref, options), empty("No such analysis."));

  const [name, , question, draw] = analysis;
  const space = chosenSpace(models, options);
  const isOfLayers = name === "divergence";
  const query = isOfLayers ? { model: space.model, against: options.against } : space;
  const narrowing = isOfLayers ? againstChoice(models, query) : layerChoice(models, space);
  return [
    heading("Geometry", question, modelChoice(models, space.model), narrowing),
    tabs(name, options),
    later(async () => {
      let result;
      try {
        result = await get(`geometry/${name}`, query);
      } catch (error) {
        if (hasTooLittle(error, models, query)) return empty(error.message);
        throw error;
      }
      const files = {
        "Download SVG": [`geometry/${name}.svg`, query, `${name}.svg`],
        "Download JSON": [`geometry/${name}`, query, `${name}.json`],
      };
      return [findings(result), draw(result), glossary(result), downloads(files)];
    }),
  ];
}

/** If all that the query names is in the store, a refusal is about what the space holds. */
const hasTooLittle = ({ status }, models, query) =>
  [404, 422].includes(status) && !query.against && isStored(models, query);

function tabs(chosen, options) {
  const tab = ([name, title]) =>
    h(
      "a",
      {
        id: name,
        href: href("geometry", options, name),
        "aria-current": name === chosen && "page",
      },
      title,
    );
  return h("nav.tabs", { "aria-label": "Analyses" }, ANALYSES.map(tab));
}

function againstChoice(models, { model, against = "" }) {
  const others = models.map(({ name }) => name).filter((name) => name !== model);
  if (!others.length && !against) return null;
  const choose = (against) => go(hrefWith({ model, against }));
  return select("Against", [["", "none"], ...others], against, choose);
}
