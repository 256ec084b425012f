// Keeps what the user has written for as long as the tab lives, so that a reload or a visit to /docs loses nothing.

const PREFIX = `roundhouse input 2 ${import.meta.url} `; // the number is that of the format

/** Returns whether there was room. If not, the older value is removed too, so that it is not restored by mistake. */
export function save(name, state) {
  try {
    sessionStorage.setItem(PREFIX + name, JSON.stringify(state));
    return true;
  } catch {
    sessionStorage.removeItem(PREFIX + name);
    return false;
  }
}

export const load = (name) => JSON.parse(sessionStorage.getItem(PREFIX + name)) ?? {};

export function forgetAll() {
  for (const slot of Object.keys(sessionStorage)) if (slot.startsWith(PREFIX)) sessionStorage.removeItem(slot);
}

/** Gives a form's fields the values that they had, and keeps each edit. */
export function keepFields(form) {
  for (const [name, value] of Object.entries(load(form.id))) form.elements[name].value = value;
  form.addEventListener("input", () => save(form.id, Object.fromEntries(new FormData(form))));
}
