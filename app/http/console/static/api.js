// Requests to the server. Every failure is an Error whose message can be shown as it is.

import { askForKey, currentKey, isAskingForKey, keyAccepted, keyUnchecked } from "./key.js";

export const ROOT = new URL("..", import.meta.url); // whatever prefix or proxy stands before it

const TIMEOUT_MS = 8000;

/** Only this asks for the key: a 401 to a POST may be a remote model's. */
export async function get(path) {
  for (;;) {
    let response;
    try {
      response = await send(path, { signal: AbortSignal.timeout(TIMEOUT_MS), cache: "no-store" });
    } catch (error) {
      if (!isAskingForKey()) throw error;
      await keyUnchecked(error); // the dialog would hide an error on the page
      continue;
    }
    if (response.status !== 401) {
      keyAccepted();
      return checked(response);
    }
    await askForKey();
  }
}

export async function post(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return checked(await send(path, { method: "POST", headers, body: JSON.stringify(body), signal }));
}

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

async function send(path, options) {
  const authorization = currentKey() ? { Authorization: `Bearer ${currentKey()}` } : {};
  try {
    return await fetch(new URL(path, ROOT), { ...options, headers: { ...options.headers, ...authorization } });
  } catch (cause) {
    throw new Error("The server does not answer.", { cause });
  }
}

async function checked(response) {
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({})); // a proxy's error is no JSON
  throw new Error(error?.message ?? error ?? `The server answered with status ${response.status}.`);
}
