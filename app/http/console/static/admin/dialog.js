// The dialog in which every change to the server is confirmed, and the line that reports how it went.

import { byId, html, update } from "../dom.js";
import { notice } from "../widgets.js";

const OUTCOME_MS = 4000;
const READING_MS = 50; // added for each character of the text

const reloads = [];
let outcomeTimer;

/** A dialog stays until `reload` has resolved, so that the page behind it offers nothing from before the change. */
export function afterEachChange(reload) {
  reloads.push(reload);
}

const refresh = () => Promise.all(reloads.map((reload) => reload()));

export function report(text, level = "") {
  byId("outcome").className = level;
  byId("outcome").replaceChildren(text);
  clearTimeout(outcomeTimer);
  outcomeTimer = setTimeout(() => byId("outcome").replaceChildren(), OUTCOME_MS + READING_MS * text.length);
}

/**
 * Opens a form. `submit(elements, signal)` makes the change and gives a sentence to report. If it fails, the form
 * stays open and shows why. `signal` is aborted when the dialog closes. Without `submit`, it only informs.
 * `onDone` is called after a change, once the dialog has closed and given its focus back.
 * With `preview()`, which gives content, the change can be confirmed only after that has been shown for the form as it is.
 */
export function ask({ title, content, verb, isDangerous = false, isWide = false, preview, submit, onDone }) {
  const closing = new AbortController();
  const complaint = html("div", { class: "stack", role: "alert" });
  const cancel = html("button", { type: "button" }, submit ? "Cancel" : "Done");
  const confirm = submit && html("button", { class: isDangerous ? "primary danger" : "primary" }, verb);
  const previewed = html("div", { class: "stack preview" });
  const buttons = html("div", { class: "row buttons" }, cancel, confirm);
  const form = html("form", { class: "stack" }, html("h2", {}, title), content, previewed, complaint, buttons);
  const dialog = html("dialog", { class: `card change ${isWide ? "roomy" : ""}`, "aria-label": title }, form);

  let edits = 0;
  function showPreview(shown) {
    previewed.replaceChildren();
    update(previewed, shown);
    update(confirm, shown ? verb : "Preview");
  }
  if (preview) {
    showPreview(null);
    form.addEventListener("input", () => {
      edits += 1;
      showPreview(null);
    });
  }

  cancel.addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => {
    closing.abort();
    dialog.remove();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (!submit || confirm.ariaDisabled) return;
    confirm.ariaDisabled = "true"; // `disabled` would take its focus away
    update(complaint);
    try {
      if (preview && !previewed.hasChildNodes()) {
        const [before, shown] = [edits, await preview()];
        if (edits === before) showPreview(shown);
      } else {
        if (preview) update(cancel, "Close"); // the change has been sent, and cannot be taken back
        const sentence = await submit(form.elements, closing.signal).finally(refresh);
        dialog.close();
        report(sentence);
        onDone?.();
      }
    } catch (error) {
      if (dialog.open) update(complaint, notice("error", error.message));
      else report(error.message, "error");
    }
    confirm.ariaDisabled = null;
    confirm.scrollIntoView({ block: "nearest" }); // a preview or an error may have pushed it out of sight
  });
  document.body.append(dialog);
  dialog.showModal();
}

/** A sentence to report, with any warning in the server's reply. */
export const outcome = (sentence, { warning }) => (warning ? `${sentence} ${warning}` : sentence);

export const paragraph = (text) => html("p", {}, text);

/** A text field that offers `suggestions`. */
export function suggesting(attributes, suggestions) {
  const list = `${attributes.name}-suggestions`;
  return [
    html("input", { autocomplete: "off", autocapitalize: "none", spellcheck: "false", list, ...attributes }),
    html(
      "datalist",
      { id: list },
      suggestions.map((value) => html("option", { value })),
    ),
  ];
}
