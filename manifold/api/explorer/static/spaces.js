// Choosing a space: a model, a layer and a site.

import { empty, select } from "./components.js";
import { count, layerLabel } from "./format.js";
import { go, hrefWith } from "./router.js";

export const noStates = () =>
  empty("This store has no States yet. Add some with `manifold ingest`, or try `manifold demo`.");

export const spaceOf = ({ model, layer, site }) => ({ model, layer, site });

/** What the address says, completed with the fullest model and its fullest, deepest layer. */
export function chosenSpace(models, options) {
  const model = options.model ?? d3.greatest(models, (each) => each.states).name;
  const layers = layersOf(models, model).filter(
    ({ layer }) => options.layer === undefined || String(layer) === options.layer,
  );
  const fullest = d3.greatest(layers, (a, b) => a.states - b.states || a.layer - b.layer);
  return {
    model,
    layer: options.layer ?? fullest?.layer,
    site: options.site ?? fullest?.site ?? "residual",
  };
}

/** Without a layer, whether the model is. */
export const isStored = (models, { model, layer, site }) =>
  layersOf(models, model).some(
    (each) => layer === undefined || (`${each.layer}` === `${layer}` && each.site === site),
  );

export function modelChoice(models, chosen, ...more) {
  const choose = (model) => go(hrefWith({ model, ...IN_A_MODEL, ...IN_A_SPACE }));
  return select("Model", [...more, ...models.map(({ name }) => name)], chosen ?? "", choose);
}

export function layerChoice(models, { model, layer, site = "residual" }, ...more) {
  const choices = layersOf(models, model).map((each) => [
    `${each.layer} ${each.site}`,
    `${layerLabel(each).replace("layer ", "")} (${count(each.states)})`,
  ]);
  function choose(value) {
    const [layer, site] = value.split(" ");
    go(hrefWith({ model, layer, site, ...IN_A_SPACE }));
  }
  return select("Layer", [...more, ...choices], layer == null ? "" : `${layer} ${site}`, choose);
}

/** Options that mean nothing in another model, and in another space. */
const IN_A_MODEL = { layer: null, site: null, against: null, where: null, colour: null };
const IN_A_SPACE = { state: null, conversation: null, pick: null, after: null };

const layersOf = (models, model) => models.find(({ name }) => name === model)?.layers ?? [];
