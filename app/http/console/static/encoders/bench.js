// A form that tries a model, and the ranked bars that it answers with.

import { announce, html, svg, update } from "../dom.js";
import { keepFields, load } from "../storage.js";
import { notice } from "../widgets.js";

export class Bench {
  #form;
  #kinds;
  #run;
  #names = new Map();
  #pending = null;

  /** `run(fields, kind, signal)` gives the elements of the result, of which the first sums it up. */
  constructor(form, kinds, run) {
    [this.#form, this.#kinds, this.#run] = [form, kinds, run];
    keepFields(form);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit();
    });
    form.addEventListener("input", () => this.#discardResult());
  }

  offer(names) {
    this.#names = names;
    const fitting = [...names.keys()].filter((name) => this.#kinds.includes(names.get(name).kind));
    const select = this.#form.elements.model;
    const chosen = select.value || load(this.#form.id).model;
    update(select, fitting.map((name) => html("option", {}, name)));
    if (fitting.includes(chosen)) select.value = chosen;
    else this.#discardResult();
    this.#form.querySelector("fieldset").hidden = fitting.length === 0;
    this.#form.querySelector(".absent").hidden = fitting.length > 0;
  }

  /** Clears the scores after an edit, so that they are not mistaken for those of the new input. */
  #discardResult() {
    this.#pending?.abort();
    const [result, button] = [".result", "button"].map((selector) => this.#form.querySelector(selector));
    result.ariaBusy = "false";
    if (!result.hasChildNodes()) return;
    update(result, html("p", { class: "muted" }, `The input has changed. Press ${button.textContent} again.`));
  }

  async #submit() {
    this.#pending?.abort();
    const { signal } = (this.#pending = new AbortController());
    const fields = Object.fromEntries(new FormData(this.#form));
    const result = this.#form.querySelector(".result");
    result.ariaBusy = "true";
    if (!result.querySelector("ol")) update(result, html("p", { class: "muted" }, "Working…"));

    const outcome = this.#run(fields, this.#names.get(fields.model).kind, signal);
    const elements = await outcome.catch((error) => [notice("error", error.message)]);
    if (signal.aborted) return;
    result.ariaBusy = "false";
    update(result, elements);
    announce(result.firstChild.textContent);
  }
}

/** Best first. A bar is full at 1, or at the best score if that is higher. */
export function ranking(texts, scores, format) {
  const full = Math.max(1, ...scores);
  const entry = ({ text, score }) =>
    html("li", {}, html("span", {}, text), html("span", { class: "number" }, format(score)), bar(score / full));
  const ranked = texts.map((text, index) => ({ text, score: scores[index] })).sort((a, b) => b.score - a.score);
  return html("ol", { class: "ranking stack" }, ranked.map(entry));
}

const bar = (share) =>
  svg("svg", { "aria-hidden": "true" }, svg("rect", { width: `${100 * Math.max(0, share)}%`, height: "100%" }));
