// The settings panel. An empty field is left out of requests, so each model keeps its own default.

import { byId } from "../dom.js";

const [form, toggle] = ["settings", "toggle-settings"].map(byId);

/** `{system, parameters}`, or null after pointing at the field that is wrong. */
export function readSettings() {
  const { system, tools, reasoning_effort: effort } = form.elements;
  const parameters = { tools: parseTools(tools), reasoning_effort: effort.value || undefined };
  for (const field of form.querySelectorAll("input[type=number]")) {
    if (field.value) parameters[field.name] = field.valueAsNumber;
  }
  if (form.checkValidity()) return { system: system.value.trim(), parameters };
  expand(true);
  form.reportValidity();
  return null;
}

/** The fields as they are typed, to keep over a reload and give back to `restoreSettings`. */
export const savedSettings = () => ({ fields: Object.fromEntries(new FormData(form)), expanded: !form.hidden });

export function restoreSettings({ fields = {}, expanded = false } = {}) {
  for (const field of form.elements) field.value = fields[field.name] ?? "";
  expand(expanded);
}

function parseTools(field) {
  field.setCustomValidity("");
  try {
    return field.value.trim() ? [JSON.parse(field.value)].flat() : undefined;
  } catch (error) {
    field.setCustomValidity(`The tools are not valid JSON. ${error.message}`);
  }
}

function expand(expanded) {
  form.hidden = !expanded;
  toggle.ariaExpanded = String(expanded);
}

toggle.addEventListener("click", () => expand(form.hidden));
form.elements.tools.addEventListener("input", ({ target }) => parseTools(target));
