// The turns that a State was captured on.

import { get, statePath } from "../api.js";
import { empty, section } from "../components.js";
import { later } from "../loading.js";
import { turnText } from "../turn-text.js";

export const turns = (state) =>
  section(
    "Turn",
    later(async () => {
      const { turns } = await get(statePath(state.id, "turns"));
      if (!turns.length) return empty("No turn is bound to this State.");
      return turns.map(({ turn, propositions }) => turnText(turn, propositions));
    }),
  );
