// Naming and choosing a scope.

import { select } from "./components.js";
import { name } from "./conversation/links.js";
import { h } from "./dom.js";
import { href } from "./router.js";

/** The address of a scope's conversations. Null is the scope of those that have none. */
export const scopeHref = (scope) =>
  href("conversations", scope === null ? { unscoped: true } : { scope });

export const scopeLink = (scope) =>
  h("a", { href: scopeHref(scope) }, scope === null ? "none" : name(scope));

export const recallLink = (scope) =>
  h(
    "a",
    { href: href("recall", { scope }) },
    `Try recall ${scope ? "in this" : "without a"} scope`,
  );

/** A menu of a `ScopeList`, or a field if the list is not whole. No scope is chosen as "". */
export function scopeChoice({ scopes, total }, chosen, onChoose) {
  const names = scopes.map(({ scope }) => scope);
  if (names.length === total) {
    return select("Scope", [["", "(no scope)"], ...names], chosen ?? "", onChoose);
  }
  const onchange = (event) => onChoose(event.target.value);
  const field = { id: "choose-scope", list: "scopes", placeholder: "(no scope)", onchange };
  return h(
    "span.choice",
    {},
    h("label", { for: field.id }, "Scope"),
    h("input", { ...field, name: "scope", value: chosen, autocomplete: "off" }),
    h(
      "datalist",
      { id: field.list },
      names.map((value) => h("option", { value })),
    ),
  );
}
