import { get, statePath } from "../api.js";
import { later } from "../loading.js";
import { spoken } from "../marked.js";
import { empty, section } from "../parts.js";

export const turns = (state) =>
  section(
    "Turn",
    later(async () => {
      const { turns } = await get(statePath(state.id, "turns"));
      if (!turns.length) return empty("No turn is bound to this State.");
      return turns.map(({ turn, propositions }) => spoken(turn, propositions));
    }),
  );
