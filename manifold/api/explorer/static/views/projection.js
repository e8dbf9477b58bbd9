// A space on its first two principal components, with its recorded edges drawn over it.

import { get, statePath } from "../api.js";
import {
  checkbox,
  empty,
  heading,
  note,
  page,
  section,
  select,
  stateLink,
  warnings,
} from "../components.js";
import { h } from "../dom.js";
import { edgeLegend } from "../edges.js";
import { excerptsOf, isUnnamed, tags } from "../excerpts.js";
import { labelFilter } from "../filter.js";
import { clipped, count, counted, percent } from "../format.js";
import { fill, later } from "../loading.js";
import { byConversation, byLabel, ungrouped } from "../projection/groups.js";
import { groupLegend } from "../projection/legend.js";
import { drawPlane } from "../projection/scatter-plot.js";
import { amend, go, hrefWith } from "../router.js";
import { chosenSpace, layerChoice, modelChoice, noStates } from "../spaces.js";

export async function projection(options) {
  const models = (await get("models")).models.filter((model) => model.states);
  if (!models.length) return page("Projection", null, noStates());
  const space = chosenSpace(models, options);
  const { where = [], state: include } = options;
  const subtitle = "Nearness here is not kinship. Only arrows are recorded lineage.";
  return [
    heading("Projection", subtitle, modelChoice(models, space.model), layerChoice(models, space)),
    await labelFilter(space, where, (where) => go(hrefWith({ where, state: null }))),
    later(async () => {
      const [found, { keys }] = await Promise.all([
        get("geometry/projection", { ...space, where, include }),
        get("labels/suggestions", space),
      ]);
      if (found.points.length) return drawn(found, Object.keys(keys), options);
      const reason = found.states ? "No State here can be drawn." : "No State fits the filter.";
      return [empty(reason), warnings(found.warnings)];
    }),
  ];
}

function drawn(found, keys, options) {
  const { points, edges } = found;
  const readout = h("div.readout", { "aria-live": "polite" });
  const plane = drawPlane(found, (point) => {
    amend({ state: point?.state });
    fill(readout, () => described(point));
  });
  const chosen = points.find((point) => point.state === options.state);
  plane.paint(ungrouped(points));
  plane.set({ chosen, hasEdges: options.edges !== "off" });
  fill(readout, () => described(chosen));

  function showEdges(hasEdges) {
    amend({ edges: hasEdges ? null : "off" });
    plane.set({ hasEdges });
  }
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
    h(
      "aside",
      {},
      colours(plane, points, keys, options),
      section("Chosen State", readout),
      lineage,
    ),
  );
}

/** Paints the plane by conversation, or by the label that `colour` names, and gives the legend. */
function colours(plane, points, keys, { colour = "", conversation, pick }) {
  const legend = h("div");
  let latest;

  function show(key, pickedId) {
    latest = key;
    fill(legend, async () => {
      const grouping = await (key ? byLabel(points, key) : byConversation(points));
      if (key !== latest) return null;
      const picked = pickedId && grouping.groups.find(({ id }) => id === pickedId);
      plane.paint(grouping.groups);
      plane.set({ picked });
      return groupLegend(grouping, picked, (group) => {
        amend({ [key ? "pick" : "conversation"]: group?.id });
        plane.set({ picked: group });
      });
    });
  }

  function choose(key) {
    amend({ colour: key, conversation: null, pick: null });
    show(key);
  }
  show(colour, colour ? pick : conversation);
  const choices = [["", "Conversation"], ...keys];
  return section("Legend", legend, select("Colour by", choices, colour, choose));
}

function caption({ points, explained, states }) {
  if (states === 1) return note("There is one State here. A projection needs more to compare.");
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
  const [{ turns }, { excerpts, labels }] = await Promise.all([
    get(statePath(point.state, "turns")),
    excerptsOf([point.state]),
  ]);
  return [
    h("p", {}, stateLink({ id: point.state, name: point.name })),
    point.conversation && !isUnnamed(point) && note(point.conversation),
    !turns.length && h("p.excerpt", {}, h("bdi", {}, excerpts[point.state])),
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
    tags(labels[point.state]),
  ];
}
