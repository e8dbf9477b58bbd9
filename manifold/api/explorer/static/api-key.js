// The server's key. It lasts as long as the tab, and is never part of an address.

import { h } from "./dom.js";
import { onChange, refresh } from "./router.js";

const ITEM = "manifold.key";

const stored = () => sessionStorage.getItem(ITEM);

export function authorization() {
  if (!stored()) return {};
  // A header holds bytes, and the server compares them with its key's UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(stored()));
  return { Authorization: `Bearer ${bytes}` };
}

export function keyPrompt() {
  const input = h("input", { type: "password", required: true, autofocus: true });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(ITEM, input.value.trim());
    refresh();
  };
  return h(
    "form.key-prompt",
    { onsubmit },
    h("h1", {}, "This server wants a key"),
    h("p.note", {}, "Give its write key or its read key. It is kept until you close this tab."),
    h("label.field", {}, "Key", input),
    stored() && h("p.problem", { role: "alert" }, "The server did not accept that key."),
    h("button.primary", {}, "Continue"),
  );
}

export function watchKey(button) {
  const showButton = () => (button.hidden = !stored());
  button.addEventListener("click", () => {
    sessionStorage.removeItem(ITEM);
    refresh();
  });
  onChange(showButton);
  showButton();
}
