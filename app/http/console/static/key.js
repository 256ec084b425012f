// The API key: kept for as long as the tab lives, and asked for when the server refuses a request.

import { html } from "./dom.js";

const SLOT = `roundhouse key ${import.meta.url}`; // one origin may have several servers, under prefixes
const RETRY_MS = 2000;

const field = html("input", { type: "password", required: true, autocomplete: "current-password" });
const complaint = html("p", { role: "alert" });
const form = html(
  "form",
  {},
  html("h2", { id: "key-title" }, "This server needs a key"),
  html("p", {}, "Enter your team's key, its ROUNDHOUSE_API_KEY or its admin key. Only this tab keeps it."),
  html("label", {}, "API key", field),
  complaint,
  html("button", {}, "Continue"),
);
const dialog = html("dialog", { id: "key", closedby: "none", "aria-labelledby": "key-title" }, form);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  complaint.textContent = "";
  keepKey(field.value.trim());
});
dialog.addEventListener("cancel", (event) => event.preventDefault()); // the console is of no use without a key
document.body.append(dialog);

/** A character for each of its UTF-8 bytes, which is the only way that a header can carry them. */
export const forHeader = (key) => String.fromCharCode(...new TextEncoder().encode(key));

export const currentKey = () => forHeader(sessionStorage.getItem(SLOT) ?? "");

export const keepKey = (key) => sessionStorage.setItem(SLOT, key);

export const forgetKey = () => sessionStorage.removeItem(SLOT);

/** Resolves when a key is entered. The dialog stays until `keyAccepted`, because that key may be wrong too. */
export async function askForKey({ message, reason }) {
  complaint.textContent = currentKey() && (reason === "revoked_key" ? message : "That key is wrong.");
  forgetKey();
  if (!dialog.open) dialog.showModal();
  field.select();
  await submitted();
}

export const isAskingForKey = () => dialog.open;

/** Says why the key could not be checked, and resolves when it is time to try again. */
export async function keyUnchecked(error) {
  complaint.textContent = `${error.message} Trying again…`;
  await Promise.race([submitted(), new Promise((resolve) => setTimeout(resolve, RETRY_MS))]);
}

const submitted = () => new Promise((resolve) => form.addEventListener("submit", resolve, { once: true }));

export function keyAccepted() {
  dialog.close();
  form.reset();
}
