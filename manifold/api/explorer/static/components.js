// The pieces that views are made of.

import { withoutControls } from "./bidi.js";
import { h, present } from "./dom.js";
import { count, shortId } from "./format.js";
import { hrefWith, stateHref } from "./router.js";

export const ANCESTRY = {
  root: "It has no parents.",
  recorded: "Every path back ends at a root.",
  partial: "Some path back ends at a State whose parents are unknown.",
  unknown: "Nothing is recorded of its parents.",
  broken: "An ancestor never arrived, or was removed.",
};

export const heading = (title, subtitle, ...controls) =>
  h(
    "header.heading",
    {},
    h("div", {}, h("h1", {}, title), subtitle && h("p.subtitle", {}, subtitle)),
    controls.length > 0 && h("div.controls", {}, controls),
  );

export const page = (title, subtitle, ...content) => [heading(title, subtitle), content];

export const section = (title, content, ...controls) =>
  h(
    "section",
    { "aria-label": title },
    h("header", {}, h("h2", {}, title), controls.length > 0 && h("div.controls", {}, controls)),
    content,
  );

/** The server sets commands and options in backticks. */
export const sentence = (text) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));

export const note = (...content) => h("p.note", {}, content);

export const empty = (text) => h("p.empty", {}, sentence(text));

export const warnings = (texts) => texts.map((text) => h("p.warning", {}, sentence(text)));

export const ancestry = (word) => h("span.ancestry", { class: word, title: ANCESTRY[word] }, word);

export const stateLink = ({ id, name }, attributes = {}) =>
  h(
    "a.state",
    { href: stateHref(id), ...attributes },
    name ? [h("bdi", { title: name }, name), " "] : null,
    h("span.id", {}, shortId(id)),
  );

/** `{label: value}`, without the values that are null. */
export const facts = (entries) =>
  h(
    "dl.facts",
    {},
    Object.entries(entries)
      .filter(([, value]) => present([value]).length)
      .map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value))),
  );

/**
 * A column is `{title, cell, kind}`, or null or false for none. Of its kinds, `number` is set right,
 * `wide` skips phones, and `widest` skips small laptops too.
 */
export function table(offered, rows, attributes = { "data-list": true }) {
  const columns = present(offered);
  const head = columns.map(({ title, kind }) => h("th", { class: kind, scope: "col" }, title));
  const cells = (row) => columns.map(({ cell, kind }) => h("td", { class: kind }, cell(row)));
  return h(
    "table",
    attributes,
    h("thead", {}, h("tr", {}, head)),
    h(
      "tbody",
      {},
      rows.map((row) => h("tr", {}, cells(row))),
    ),
  );
}

/** The links beside a list that narrow it. An entry is `{href, title, size, detail, isCurrent}`. */
export function index(label, entries, ...footer) {
  const link = ({ href, title, size, detail, isCurrent }) =>
    h(
      "a",
      { href, "data-item": true, "aria-current": isCurrent && "true" },
      h("span", {}, title),
      h("span.number", {}, count(size)),
      detail && h("small", {}, detail),
    );
  return h(
    "nav.index",
    { "aria-label": label, "data-list": true },
    present(entries).map(link),
    footer,
  );
}

/** The links below a list that is paged by the cursor `after`. */
export const pager = (shown, { total, next }, after) =>
  Boolean(after || next) &&
  h(
    "nav.pager",
    { "aria-label": "Pages" },
    h("span.quiet", {}, `${count(shown)} of ${count(total)}`),
    after && h("a", { href: hrefWith({ after: null }) }, "First page"),
    next && h("a", { href: hrefWith({ after: next }) }, "Next page"),
  );

/** Each choice is a value, or `[value, text]`. A `chosen` that is none of them is shown too. */
export function select(label, choices, chosen, onChoose) {
  const pairs = choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]));
  const isChosen = ([value]) => String(value) === String(chosen);
  if (!pairs.some(isChosen)) pairs.push([chosen, chosen]);
  const options = pairs.map((pair) =>
    h("option", { value: pair[0], selected: isChosen(pair) }, withoutControls(`${pair[1]}`)),
  );
  const id = `choose-${label.toLowerCase().replaceAll(" ", "-")}`;
  const onchange = (event) => onChoose?.(event.target.value);
  return h(
    "span.choice",
    {},
    h("label", { for: id }, label),
    h("select", { id, name: label.toLowerCase(), onchange }, options),
  );
}

export const checkbox = (id, label, checked, onToggle) =>
  h(
    "label.choice",
    {},
    h("input", { id, type: "checkbox", checked, onchange: (e) => onToggle(e.target.checked) }),
    label,
  );
