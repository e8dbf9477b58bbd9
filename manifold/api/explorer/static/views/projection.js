// A space on its first two principal components, with its recorded edges drawn over it.

import { get, statePath } from "../api.js";
import { OTHER } from "../charts.js";
import { checkbox, heading, note, page, section, stateLink, warnings } from "../components.js";
import { h } from "../dom.js";
import { edgeLegend } from "../edges.js";
import { isUnnamed } from "../excerpts.js";
import { clipped, count, counted, percent } from "../format.js";
import { fill, later } from "../loading.js";
import { conversationLegend, conversationsOf } from "../projection/conversations.js";
import { drawPlane } from "../projection/scatter-plot.js";
import { amend } from "../router.js";
import { chosenSpace, layerChoice, modelChoice, noStates } from "../spaces.js";

export async function projection(options) {
  const models = (await get("models")).models.filter((model) => model.states);
  if (!models.length) return page("Projection", null, noStates());
  const space = chosenSpace(models, options);
  const subtitle = "Nearness here is not kinship. Only arrows are recorded lineage.";
  return [
    heading("Projection", subtitle, modelChoice(models, space.model), layerChoice(models, space)),
    later(async () =>
      drawn(await get("geometry/projection", { ...space, include: options.state }), options),
    ),
  ];
}

function drawn(found, options) {
  const { points, edges } = found;
  const conversations = conversationsOf(points);
  const colours = new Map(conversations.map(({ name, colour }) => [name, colour]));
  const colour = (conversation) => colours.get(conversation) ?? OTHER;

  const readout = h("div.readout", { "aria-live": "polite" });
  const plane = drawPlane(found, colour, (point) => {
    amend({ state: point?.state });
    fill(readout, () => described(point));
  });
  const chosen = points.find((point) => point.state === options.state);
  plane.set({ chosen, conversation: options.conversation, hasEdges: options.edges !== "off" });
  fill(readout, () => described(chosen));

  function showEdges(hasEdges) {
    amend({ edges: hasEdges ? null : "off" });
    plane.set({ hasEdges });
  }
  function pick(conversation) {
    amend({ conversation });
    plane.set({ conversation });
  }
  const legend = later(() => conversationLegend(conversations, points, options.conversation, pick));
  const lineage = edges.length
    ? section(
        "Lineage",
        edgeLegend(edges),
        checkbox("edges", "Show", options.edges !== "off", showEdges),
      )
    : section("Lineage", note("No recorded edge joins two of these States."));
  return h(
    "div.with-aside",
    {},
    h("div", {}, plane.element, caption(found), warnings(found.warnings)),
    h("aside", {}, section("Chosen State", readout), lineage, section("Conversations", legend)),
  );
}

function caption({ points, explained, states }) {
  if (states === 1) return note("This space has one State. A projection needs more to compare.");
  const sample = points.length < states ? `${count(points.length)} of ` : "";
  const shown = `${sample}${counted(states, "State")}`;
  const share = d3.sum(explained);
  if (!share) return note(`${shown}, all at one point.`);
  return note(
    `${shown}, by PCA. The plane shows ${percent(share)} of the variance`,
    share < 0.9995 ? ", so States that look close may be far apart." : ".",
  );
}

async function described(point) {
  if (!point)
    return note("Click a point, or focus the plane and use the arrow keys. Enter opens it.");
  const { turns } = await get(statePath(point.state, "turns"));
  return [
    h("p", {}, stateLink({ id: point.state, name: point.name })),
    point.conversation && !isUnnamed(point) && note(point.conversation),
    turns
      .slice(-2)
      .map(({ turn }) =>
        h(
          "p.excerpt",
          {},
          h("bdi.quiet", {}, turn.speaker),
          " ",
          h("bdi", {}, clipped(turn.text, 110)),
        ),
      ),
  ];
}
