// A space on its first two principal components, with its recorded edges drawn over it.

import { amend } from "../address.js";
import { get, statePath } from "../api.js";
import { OTHER, SERIES, swatch } from "../charts.js";
import { h } from "../dom.js";
import { edgeLegend } from "../edges.js";
import { clipped, count, counted, percent } from "../format.js";
import { fill, later } from "../loading.js";
import { drawPlane } from "../projection/plane.js";
import { checkbox, heading, note, page, section, stateLink, warnings } from "../parts.js";
import { chosenSpace, layerChoice, modelChoice, noStates } from "../spaces.js";

const CONVERSATIONS_LISTED = 40;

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
  const { points, edges, explained, states } = found;
  const conversations = d3.sort(
    d3.rollup(
      points.filter((p) => p.conversation),
      (all) => all.length,
      (p) => p.conversation,
    ),
    ([, size]) => -size,
  );
  const colours = new Map(
    d3.zip(
      conversations.map(([name]) => name),
      SERIES,
    ),
  );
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
  const shown = points.length < states ? `${count(points.length)} of ` : "";
  const caption = note(
    `${shown}${counted(states, "State")}, by PCA. The plane shows ${percent(d3.sum(explained))} `,
    "of the variance, so States that look close may be far apart.",
  );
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
    h("div", {}, plane.element, caption, warnings(found.warnings)),
    h(
      "aside",
      {},
      section("Chosen State", readout),
      lineage,
      section("Conversations", conversationList(conversations, colour, options, plane)),
    ),
  );
}

async function described(point) {
  if (!point)
    return note("Click a point, or focus the plane and use the arrow keys. Enter opens it.");
  const { turns } = await get(statePath(point.state, "turns"));
  return [
    h("p", {}, stateLink({ id: point.state, name: point.name })),
    point.conversation && note(point.conversation),
    turns
      .slice(-2)
      .map(({ turn }) =>
        h("p.excerpt", {}, h("span.quiet", {}, turn.speaker), " ", clipped(turn.text, 110)),
      ),
  ];
}

function conversationList(conversations, colour, options, plane) {
  if (!conversations.length) return note("These States are bound to no conversation.");
  const buttons = conversations.slice(0, CONVERSATIONS_LISTED).map(([name, size]) =>
    h(
      "button.plain",
      {
        "data-item": true,
        "aria-pressed": `${name === options.conversation}`,
        value: name,
        onclick,
      },
      swatch(colour(name)),
      h("bdi", {}, name),
      h("span.number", {}, count(size)),
    ),
  );
  function onclick({ currentTarget: pressed }) {
    const conversation = pressed.ariaPressed === "true" ? undefined : pressed.value;
    for (const button of buttons) button.ariaPressed = `${button.value === conversation}`;
    amend({ conversation });
    plane.set({ conversation });
  }
  const rest = conversations.length - buttons.length;
  return [
    h("div.conversations", { "data-list": true }, buttons),
    conversations.length > SERIES.length &&
      note(`Only the ${SERIES.length} largest have a colour. Press one to pick it out.`),
    rest > 0 && note(`${count(rest)} smaller ones are not listed.`),
  ];
}
