// The console runs no tools. The user plays their part.

import { html } from "../dom.js";

/** Adds a form to `parent`, and resolves with a tool message for each call once that is sent. */
export async function askForResults(calls, parent) {
  const fields = calls.map(() => html("input", { required: true, autocomplete: "off" }));
  const labels = calls.map((call, index) => html("label", {}, `Result of ${call.function.name}`, fields[index]));
  const form = html("form", { class: "stack" }, labels, html("button", {}, "Send results"));
  parent.append(form);

  const event = await new Promise((resolve) => form.addEventListener("submit", resolve));
  event.preventDefault();
  form.replaceWith(...fields.map((field) => html("p", { class: "call code" }, `→ ${field.value}`)));
  return calls.map((call, index) => ({ role: "tool", tool_call_id: call.id, content: fields[index].value }));
}
