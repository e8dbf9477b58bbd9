// Loads content into an element, which is marked busy until then and shows any error.

import { keyPrompt } from "./api-key.js";
import { ApiError } from "./api.js";
import { sentence } from "./components.js";
import { h, present } from "./dom.js";
import { refresh } from "./router.js";

const latest = new WeakMap();

/** Put what `load` gives into `host`, unless a later fill has begun. Says whether it did. */
export async function fill(host, load) {
  const token = Symbol();
  latest.set(host, token);
  host.ariaBusy = "true";
  let content;
  try {
    content = await load();
  } catch (error) {
    content = failure(error);
  }
  if (latest.get(host) !== token) return false;
  host.replaceChildren(...present([content]));
  host.ariaBusy = null;
  return true;
}

/** A part of a view that loads, and may fail, by itself. */
export function later(load) {
  const host = h("div");
  fill(host, load);
  return host;
}

export function problem(error) {
  if (error instanceof ApiError) return h("p.problem", { role: "alert" }, sentence(error.message));
  if (error.name === "AbortError") return null; // Its view is being left.
  console.error(error);
  return h("p.problem", { role: "alert" }, `The explorer could not show this: ${error.message}`);
}

function failure(error) {
  if (error.status === 401) return keyPrompt();
  const notice = problem(error);
  const mayPass = error instanceof ApiError && !(error.status < 500);
  if (mayPass) notice.append(" ", h("button.plain", { onclick: refresh }, "Try again"));
  return notice;
}
