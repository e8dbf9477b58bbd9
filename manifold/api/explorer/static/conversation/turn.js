// One turn of a conversation: its words, and below them all that is recorded of it.

import { facts, note, sentence, stateLink } from "../components.js";
import { h } from "../dom.js";
import { bytes, count, counted, layerLabel, shortId, statedTime } from "../format.js";
import { receipt } from "../state/receipts.js";
import { words } from "../turn-text.js";
import { conversationLink, opening, turnHref } from "./links.js";
import { isRecalled, recalled } from "./recalled.js";

const STATES_SHOWN = 4;

const timeOf = (view) => view?.turn.time && statedTime(view.turn.time);

/** Its time is shown unless it is that of the `previous` one. */
export function turnView(view, previous, isChosen) {
  const { turn, states, receipts, resumed, checkpoints } = view;
  const anchor = { href: turnHref(turn), "data-item": true, autofocus: isChosen };
  return h(
    "article.message",
    { "aria-label": `Turn ${turn.position}`, "aria-current": isChosen && "location" },
    h(
      "header",
      {},
      h("a.position", anchor, count(turn.position)),
      h("bdi.speaker", {}, turn.speaker),
    ),
    h(
      "div",
      {},
      words(turn, view.erased),
      turn.finish_reason === "length" && note("The reply reached its limit of tokens."),
      facts({
        Recalled: isRecalled(view.recalled) && recalled(view.recalled),
        [plural(receipts, "Receipt")]: receipts.map((each) => receipt(each)),
        History: resumed && history(resumed),
        [plural(states, "State")]: states.length > 0 && stateList(states),
        [plural(checkpoints, "Checkpoint")]: checkpoints.map(checkpoint),
        [plural(view.branches, "Branch", "es")]: branches(view),
      }),
    ),
    timeOf(view) !== timeOf(previous) && turn.time && h("bdi.when", {}, timeOf(view)),
  );
}

const plural = (items, noun, ending = "s") => (items.length > 1 ? noun + ending : noun);

function stateList(states) {
  const isMixed = new Set(states.map(({ model }) => model)).size > 1;
  const item = (state) =>
    h(
      "li",
      {},
      stateLink(state),
      ` ${state.tier === "memory" ? "memory trace, " : ""}${layerLabel(state)}`,
      isMixed && [" of ", h("bdi", {}, state.model)],
    );
  const list = h("ul.captured", {}, states.map(item));
  if (states.length <= STATES_SHOWN) return list;
  return h("details", {}, h("summary", {}, counted(states.length, "State")), list);
}

const lossy = () => h("strong.lossy", {}, "lossy");

function checkpoint({ id, name, kind, ratio, tokens, total_size, model }) {
  return h(
    "p",
    { title: model },
    name && [h("bdi", {}, name), " "],
    h("span.id", {}, shortId(id)),
    kind === "exact" ? " · exact" : [" · compact, ", lossy(), ratio && `, ratio ${ratio}`],
    ` · ${counted(tokens, "token")} in ${bytes(total_size)}`,
  );
}

function history({ method, checkpoint, reused_tokens, read_tokens, reason }) {
  const source = checkpoint && h("span.id", {}, shortId(checkpoint));
  const how = {
    replay: "read again",
    checkpoint: ["from the exact checkpoint ", source],
    compact: ["from the compact checkpoint ", source, ", which is ", lossy()],
  };
  return [
    h(
      "p",
      {},
      how[method],
      reused_tokens > 0 && ` · ${counted(reused_tokens, "token")} reused`,
      read_tokens !== null && ` · ${counted(read_tokens, "token")} read`,
    ),
    reason && h("p", {}, sentence(reason)),
  ];
}

function branches({ branches, branch_count }) {
  const older = branch_count - branches.length;
  return [
    branches.map((each) => h("p.branch", {}, conversationLink(each.name), " ", opening(each))),
    older > 0 && h("p", {}, `and ${count(older)} older, which the list of conversations has`),
  ];
}
