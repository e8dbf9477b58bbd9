// The mounts that this State was the source of, or ran under.

import { get } from "../api.js";
import { empty, facts, note, section, stateLink, warnings } from "../components.js";
import { h } from "../dom.js";
import { count, counted, shortId, time } from "../format.js";
import { later } from "../loading.js";

const MOST = 10;
const CHILDREN_SHOWN = 6;

export const receipts = (state) =>
  section(
    "Receipts",
    later(async () => {
      const { receipts } = await get("receipts", { ref: state.id, limit: MOST + 1 });
      if (!receipts.length) return empty("No recorded mount involves this State.");
      const newest = receipts.toReversed().slice(0, MOST);
      return [
        newest.map((each, index) => receipt(each, state, index === 0)),
        receipts.length > MOST && note(`These are the newest ${MOST}.`),
      ];
    }),
  );

/** `state` is the one whose page it is on, if any. */
export function receipt(mount, state, open) {
  const { verified, children, expected } = mount;
  const tally = (n) => (n === null ? "unknown" : count(n));
  const rest = children.length - CHILDREN_SHOWN;
  return h(
    "details.receipt",
    { open: open || !verified },
    h(
      "summary",
      {},
      h("span", { class: verified ? "good" : "bad" }, verified ? "Verified" : "Not verified"),
      ` ${mount.mode} at layer ${mount.layer}, α ${+mount.alpha.toPrecision(4)}`,
      mount.reported && ", as reported",
    ),
    facts({
      Source: mount.source === state?.id ? "this State" : stateLink({ id: mount.source }),
      Adapter: mount.adapter,
      Positions: [mount.positions].flat().join(", "),
      Rows: mount.rows && counted(mount.rows.length, "chosen row"),
      Counted: `${tally(mount.counted)} of ${tally(expected)} expected`,
      Engine: [h("bdi", {}, mount.engine), mount.reported && ", as it reported"],
      Children: [
        children.slice(0, CHILDREN_SHOWN).map((id) => [stateLink({ id }), " "]),
        rest > 0 && `and ${count(rest)} more`,
      ],
      Time: `${time(mount.time)} UTC`,
      Receipt: h("span.id", { title: mount.id }, shortId(mount.id)),
    }),
    warnings([mount.reason, ...mount.warnings].filter(Boolean)),
  );
}
