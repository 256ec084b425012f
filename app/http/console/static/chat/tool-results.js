// The console runs no tools. The user plays their part.

import { html } from "../dom.js";

/** A form that gives `onResults` a text for each call. */
export function resultsForm(calls, onResults) {
  const fields = calls.map(() => html("input", { required: true, autocomplete: "off" }));
  const labels = calls.map((call, index) => html("label", {}, `Result of ${call.function.name}`, fields[index]));
  const form = html("form", { class: "stack last-turn-only" }, labels, html("button", {}, "Send results"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    onResults(fields.map((field) => field.value));
  });
  return form;
}
