// The turns that a State was captured on, and what was recalled for its reply.

import { get, statePath } from "../api.js";
import { empty, facts, note, section } from "../components.js";
import { turnLink } from "../conversation/links.js";
import { isRecalled, recalled } from "../conversation/recalled.js";
import { h } from "../dom.js";
import { counted } from "../format.js";
import { later } from "../loading.js";
import { turnText } from "../turn-text.js";

export const turns = (state) =>
  section(
    "Turn",
    later(async () => {
      const [{ turns, omitted }, given] = await Promise.all([
        get(statePath(state.id, "turns")),
        get("recalled", { ref: state.id }),
      ]);
      if (!turns.length) return empty("No turn is bound to this State.");
      return [
        omitted > 0 && note(`After ${counted(omitted, "earlier turn")}:`),
        turns.map(turnText),
        h(
          "div.context",
          {},
          facts({
            Recalled: isRecalled(given) && recalled(given),
            "Said in": turnLink(turns.at(-1).turn),
          }),
        ),
      ];
    }),
  );
