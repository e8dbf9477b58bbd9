// The legend of the projection's groups. Pressing one picks it out.

import { note } from "../components.js";
import { h, svg } from "../dom.js";
import { count } from "../format.js";
import { outline } from "./groups.js";

export function groupLegend({ groups, remark }, picked, onPick) {
  const rows = groups.map((group) => {
    const attributes = {
      class: group.isStep ? "step" : group.isMissing && "missing",
      style: `--colour: ${group.mark.colour}`,
    };
    if (group.id === undefined) return h("div.quiet", attributes, entry(group));
    const pressable = { "data-item": true, "aria-pressed": `${group === picked}`, onclick };
    return h("button.plain", { ...attributes, ...pressable }, entry(group));
  });
  function onclick({ currentTarget: pressed }) {
    const isPicked = pressed.ariaPressed !== "true";
    for (const row of rows.filter((each) => each.ariaPressed)) {
      row.ariaPressed = `${isPicked && row === pressed}`;
    }
    onPick(isPicked ? groups[rows.indexOf(pressed)] : undefined);
  }
  return [h("div.groups", { "data-list": true }, rows), remark && note(remark)];
}

const entry = ({ title, members, mark }) => [
  svg(
    "svg",
    { viewBox: "-9 -9 18 18", "aria-hidden": "true" },
    svg("path.mark", { d: outline(mark, 4.5), class: mark.isHollow && "hollow" }),
  ),
  h("bdi", {}, title),
  h("span.number", {}, count(members.length)),
];
