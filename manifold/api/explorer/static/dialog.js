// Dialogs and download buttons. Each shows the server's error beside the action that failed.

import { download } from "./api.js";
import { h } from "./dom.js";
import { problem } from "./loading.js";

/** Opens a form, which stays open until `submit(values)` succeeds or the user cancels. */
export function openDialog(title, fields, verb, submit) {
  const outcome = h("div");
  const confirm = h("button.primary", {}, verb);
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");

  async function onsubmit(event) {
    event.preventDefault();
    confirm.disabled = true;
    try {
      await submit(Object.fromEntries(new FormData(event.target)));
      dialog.close();
    } catch (error) {
      outcome.replaceChildren(problem(error));
    }
    confirm.disabled = false;
  }

  const buttons = h("div.controls", {}, cancel, confirm);
  const dialog = h(
    "dialog",
    { "aria-label": title, onclose: () => dialog.remove() },
    h("form", { onsubmit }, h("h2", {}, title), fields, outcome, buttons),
  );
  // A link in it, or Back, leads to a view that it is not about.
  addEventListener("hashchange", () => dialog.close(), { once: true });
  document.body.append(dialog);
  dialog.showModal();
  // Typing replaces what the field holds. Without a field, a link must not take the focus.
  const first = dialog.querySelector("input, select") ?? cancel;
  first.focus();
  first.select?.();
}

export const field = (label, attributes) =>
  h("label.field", {}, label, h("input", { autocomplete: "off", ...attributes }));

/** Buttons that each save a file, given as `{label: [path, query, name]}`. */
export function downloads(files) {
  const outcome = h("div");
  const buttons = Object.entries(files).map(([label, file]) => {
    async function onclick({ target }) {
      outcome.replaceChildren();
      target.disabled = true;
      await download(...file).catch((error) => outcome.replaceChildren(problem(error)));
      target.disabled = false;
    }
    return h("button", { onclick }, label);
  });
  return h("div.downloads", {}, h("div.controls", {}, buttons), outcome);
}
