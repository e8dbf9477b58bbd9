// Where a State came from, as a list of facts.

import { ancestry, facts, section, warnings } from "../components.js";
import { h } from "../dom.js";
import { shape, time } from "../format.js";

const code = (text) => (text ? h("span.id", {}, text) : null);

export const provenance = (state) =>
  section("Provenance", [
    facts({
      Id: code(state.id),
      Model: state.model,
      Architecture: state.architecture,
      Layer: state.layer,
      Site: state.site,
      Policy: state.policy,
      Tensor: `${shape(state)}, ${state.dtype}`,
      Conversation: state.conversation,
      Ancestry: ancestry(state.ancestry),
      Captured: `${time(state.created_at)} UTC`,
      Session: state.session || null,
      Tier: state.tier,
      Request: code(state.request_id),
      Source: code(state.source),
      Hash: code(state.hash),
    }),
    state.flag && warnings([`It is flagged \`${state.flag}\`, and so left out of search.`]),
    state.truncated && warnings(["The engine dropped this trace's later rows."]),
  ]);
