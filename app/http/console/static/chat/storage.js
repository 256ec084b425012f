// Keeps the chat for as long as the tab lives, so that a reload or a visit to another page loses nothing.

const SLOT = `roundhouse chat 1 ${import.meta.url}`; // the number is that of the format

/** Returns whether there was room. Otherwise nothing is kept, because an older chat would pass for this one. */
export function save(state) {
  try {
    sessionStorage.setItem(SLOT, JSON.stringify(state));
    return true;
  } catch {
    sessionStorage.removeItem(SLOT);
    return false;
  }
}

export const load = () => JSON.parse(sessionStorage.getItem(SLOT)) ?? {};
