// The server's public routes. Paths are relative, so that a proxy may add a prefix.

import { authorization } from "./api-key.js";
import { h } from "./dom.js";
import { queryOf } from "./router.js";

/** Its message is a sentence for the user, and the server's own wherever there is one. */
export class ApiError extends Error {
  constructor(message, status, { code, candidates = [] } = {}) {
    super(message);
    this.status = status;
    this.code = code;
    this.candidates = candidates;
  }
}

let reads = new AbortController();

/** Stop what an earlier view asked for. Writes and downloads go on. */
export function abortReads() {
  reads.abort();
  reads = new AbortController();
}

export const statePath = (ref, part) =>
  `states/${encodeURIComponent(ref)}${part ? `/${part}` : ""}`;

export async function get(path, query) {
  return (await request("GET", path, { query, signal: reads.signal })).json();
}

export async function getText(path) {
  return (await request("GET", path, { signal: reads.signal })).text();
}

/** A POST that only reads. */
export async function ask(path, body) {
  return (await request("POST", path, { body, signal: reads.signal })).json();
}

export async function write(method, path, body) {
  return (await request(method, path, { body })).json();
}

/** A plain link could not carry the key. `name` gains a suffix if the server gives one. */
export async function download(path, query, name) {
  const reply = await request("GET", path, { query });
  const suffix = reply.headers.get("Content-Disposition")?.match(/(\.\w+)"$/)?.[1] ?? "";
  const url = URL.createObjectURL(await reply.blob());
  h("a", { href: url, download: name + suffix }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

async function request(method, path, { query = {}, body, signal }) {
  const headers = { ...authorization(), ...(body && { "Content-Type": "application/json" }) };
  const options = { method, headers, signal, body: body && JSON.stringify(body) };
  const reply = await fetch(`v1/${path}${queryOf(query)}`, options).catch((error) => {
    if (signal?.aborted) throw error;
    throw new ApiError("The server does not answer. Is `manifold serve` still running?");
  });
  if (reply.ok) return reply;
  const failure = await reply.json().catch(() => null); // A proxy's errors have another shape.
  const message = failure?.error?.message ?? `The server answered ${reply.status}.`;
  throw new ApiError(message, reply.status, failure?.error);
}
