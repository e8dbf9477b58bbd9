// The projection's colours and their legend. A colour joins points, so a lone point has none.

import { OTHER, SERIES, swatch } from "../charts.js";
import { note } from "../components.js";
import { h } from "../dom.js";
import { excerptsOf, isUnnamed } from "../excerpts.js";
import { count } from "../format.js";

const LISTED = 40;

/** The largest of those with more than one point, each `{name, members, colour}`. */
export function conversationsOf(points) {
  const shared = d3
    .groups(points, (point) => point.conversation)
    .filter(([name, members]) => name && members.length > 1);
  return d3
    .sort(shared, ([, members]) => -members.length)
    .slice(0, LISTED)
    .map(([name, members], rank) => ({ name, members, colour: SERIES[rank] ?? OTHER }));
}

export async function conversationLegend(conversations, points, picked, onPick) {
  if (!conversations.length) return note("No two of these States share a conversation.");
  const firsts = conversations.map(({ members }) => members[0]);
  const excerpts = await excerptsOf(firsts.filter(isUnnamed).map((point) => point.state));
  const buttons = conversations.map(({ name, members, colour }) =>
    h(
      "button.plain",
      { "data-item": true, "aria-pressed": `${name === picked}`, value: name, onclick },
      entry(colour, excerpts[members[0].state] ?? name, members.length),
    ),
  );
  function onclick({ currentTarget: pressed }) {
    const name = pressed.ariaPressed === "true" ? undefined : pressed.value;
    for (const button of buttons) button.ariaPressed = `${button.value === name}`;
    onPick(name);
  }
  const rest = points.length - d3.sum(conversations, ({ members }) => members.length);
  return [
    h(
      "div.conversations",
      { "data-list": true },
      buttons,
      rest > 0 && h("div.quiet", {}, entry(OTHER, "Other States", rest)),
    ),
    conversations.length > SERIES.length &&
      note(`Only the ${SERIES.length} largest have a colour. Press one to pick it out.`),
  ];
}

const entry = (colour, text, size) => [
  swatch(colour),
  h("bdi", {}, text),
  h("span.number", {}, count(size)),
];
