// Requests to the server. Every failure is an Error whose message can be shown as it is.
// If the server refused the request, the error also has its `status`, and for a refused key the `reason`.

import { askForKey, currentKey, isAskingForKey, keyAccepted, keyUnchecked } from "./key.js";

export const ROOT = new URL("..", import.meta.url); // whatever prefix or proxy stands before it

const TIMEOUT_MS = 8000;

/** Gets a path, and asks the user for a key after a 401. `post` does not ask, as its 401 may be a remote model's. */
export async function get(path) {
  for (;;) {
    const key = currentKey();
    let response;
    try {
      response = await send(path, { signal: AbortSignal.timeout(TIMEOUT_MS), cache: "no-store" }, key);
    } catch (error) {
      if (!isAskingForKey()) throw error;
      await keyUnchecked(error); // the dialog would hide an error on the page
      continue;
    }
    if (response.status !== 401) {
      keyAccepted();
      return checked(response);
    }
    const refusal = await checked(response).catch((error) => error);
    if (key === currentKey()) await askForKey(refusal); // if the key has changed meanwhile, try the new one
  }
}

export async function post(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return checked(await send(path, { method: "POST", headers, body: JSON.stringify(body), signal }));
}

/** The JSON at `path`. A wrong key is an error like any other. */
export async function read(path, key = currentKey()) {
  const response = await send(path, { signal: AbortSignal.timeout(TIMEOUT_MS), cache: "no-store" }, key);
  return (await checked(response)).json();
}

/** Changes something on the server, and gives the JSON of its reply. */
export async function change(method, path, body) {
  const json = body && { headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return (await checked(await send(path, { method, ...json }))).json();
}

/** Puts a FormData, and tells `onProgress` the share that has been sent. `fetch` cannot report that. */
export async function upload(path, form, onProgress, signal) {
  const request = new XMLHttpRequest();
  request.open("PUT", new URL(path, ROOT));
  if (currentKey()) request.setRequestHeader("Authorization", `Bearer ${currentKey()}`);
  request.upload.addEventListener("progress", ({ loaded, total }) => onProgress(loaded / total));
  signal.addEventListener("abort", () => request.abort());
  request.send(form);
  await new Promise((resolve) => request.addEventListener("loadend", resolve));
  if (request.status === 0) throw new Error("The upload broke off. The connection was lost, or a file has changed.");
  return (await checked(new Response(request.response, { status: request.status }))).json();
}

/** Saves what is at `path` as a file, and gives its size. A plain link would not carry the key. */
export async function download(path, filename) {
  const content = await (await checked(await send(path, { cache: "no-store" }))).blob();
  if (content.size === 0) return 0;
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(content), download: filename });
  link.click();
  URL.revokeObjectURL(link.href);
  return content.size;
}

/** A path with a query, from which null, undefined and empty values are left out. */
export const withQuery = (path, values) =>
  `${path}?${new URLSearchParams(Object.entries(values).filter(([, value]) => (value ?? "") !== ""))}`;

/** The objects of a stream of server-sent events. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      const data = line.slice("data: ".length);
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function send(path, options, key = currentKey()) {
  const authorization = key ? { Authorization: `Bearer ${key}` } : {};
  try {
    return await fetch(new URL(path, ROOT), { ...options, headers: { ...options.headers, ...authorization } });
  } catch (cause) {
    throw new Error("The server does not answer.", { cause });
  }
}

async function checked(response) {
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({})); // a proxy's error is no JSON
  const message = error?.message ?? error ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, reason: error?.reason });
}
