// Checking the admin key, which the Admin and Models pages both ask for.

import { read } from "../api.js";
import { forHeader, keepKey } from "../key.js";

/** A server without an admin key refuses every key, and its message names the variable to set. */
export const isWrongKey = ({ status, reason }) => status === 401 && reason !== "admin_disabled";

/** Keeps `key` if it is the admin key, or throws. A wrong key must not replace one that works for the other pages. */
export async function unlockWith(key) {
  try {
    await read("v1/aliases", forHeader(key));
  } catch (error) {
    throw isWrongKey(error) ? new Error("That is not the admin key.") : error;
  }
  keepKey(key);
}
