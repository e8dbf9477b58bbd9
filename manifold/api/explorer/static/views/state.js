// One State. Each section loads by itself, so a slow or refused one holds up no other.

import { get, statePath } from "../api.js";
import { heading } from "../components.js";
import { h } from "../dom.js";
import { layerLabel, shortId } from "../format.js";
import { isBadRef, notFound } from "../not-found.js";
import { href } from "../router.js";
import { spaceOf } from "../spaces.js";
import { actions } from "../state/actions.js";
import { textAndLabels } from "../state/labels.js";
import { lineage } from "../state/lineage.js";
import { neighbors } from "../state/neighbors.js";
import { norms } from "../state/norms.js";
import { provenance } from "../state/provenance.js";
import { receipts } from "../state/receipts.js";
import { turns } from "../state/turns.js";

export async function state(options, ref) {
  try {
    return shown(await get(statePath(ref)), options);
  } catch (error) {
    if (isBadRef(error)) return notFound(error, "State", "state", "states");
    throw error;
  }
}

function shown(state, options) {
  const space = [
    h("a", { href: href("states", { model: state.model }) }, h("bdi", {}, state.model)),
    " · ",
    h("a", { href: href("states", spaceOf(state)) }, layerLabel(state)),
    " · ",
    h("a", { href: href("projection", { ...spaceOf(state), state: state.id }) }, "projection"),
  ];
  return [
    heading(state.name ?? h("span.id", {}, shortId(state.id)), space, actions(state)),
    h(
      "div.with-aside",
      {},
      h(
        "div",
        {},
        state.conversation && turns(state),
        textAndLabels(state),
        state.rows > 1 && norms(state),
        lineage(state),
        neighbors(state, options),
      ),
      h("aside", {}, provenance(state), receipts(state)),
    ),
  ];
}
