// Where a State came from, as a list of facts.

import { ancestry, facts, section, warnings } from "../components.js";
import { h } from "../dom.js";
import { shape, time } from "../format.js";

const code = (text) => (text ? h("span.id", {}, text) : null);

const UNCERTAINTIES = {
  thinned: "The engine skipped tokens, so its rows have gaps.",
  drafts: "The engine decoded speculatively, so a row may be that of a rejected draft.",
  extra_rows: "The engine captured more rows than the reply has tokens, so a row may be no token's.",
  unchecked: "Its deposit was not compared with its reply, so a row may be no token's.",
};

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
    state.uncertainty && warnings([UNCERTAINTIES[state.uncertainty]]),
  ]);
