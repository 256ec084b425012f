// An answer's text. The server renders and sanitises its Markdown; until then, or if it cannot, it is plain text.

import { post } from "../api.js";
import { html, update } from "../dom.js";

const MAX_CHARACTERS = 32_000; // the server's limit
const PAUSE_MS = 200; // between two renderings of a growing answer
const TIMEOUT_MS = 8000;
const MARKUP = /`|\*\*\p{L}|\]\(|<https?:|^ *(\||(#+|[>*+-]|\d+[.)]) )/mu;

// The Content-Security-Policy allows this one policy, and only this module can use it.
const rules = { createHTML: (sanitised) => sanitised };
const policy = globalThis.trustedTypes?.createPolicy("markdown", rules) ?? rules;
let queue = Promise.resolve(); // one request at a time, as the streams have most of the connections

export class Answer {
  element = html("div", { class: "answer", hidden: true });
  toggle = html("button", { class: "quiet small", "aria-pressed": "false", hidden: true }, "Plain text");
  #text = "";
  #rendered = null; // nodes, which lag behind the text while it grows
  #isRendering = false;

  constructor() {
    this.toggle.addEventListener("click", () => {
      this.toggle.ariaPressed = String(this.toggle.ariaPressed === "false");
      this.#draw();
    });
  }

  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    if (!this.#isRendering) this.#render();
    if (!this.#rendered) this.#draw();
  }

  async #render() {
    this.#isRendering = true;
    for (let source; source !== this.#text; ) {
      source = this.#text;
      this.#rendered = isMarkdown(source) ? await rendered(source) : null;
      this.#draw();
      if (this.#rendered) await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
    this.#isRendering = false;
  }

  #draw() {
    const isPlain = !this.#rendered || this.toggle.ariaPressed === "true";
    const plain = html("p", { class: isBareCode(this.#text) ? "prose code" : "prose" }, this.#text);
    this.element.hidden = this.#text === "";
    this.toggle.hidden = !this.#rendered;
    update(this.element, isPlain ? plain : this.#rendered.cloneNode(true));
  }
}

/** This looks only at the start of the text, because the answer may be unfinished. */
const isJson = (text) => /^(\[\s*)*(\{\s*"|\[\s*["{])/.test(text.slice(0, 100));

/** A line that opens a block, and under it an indented one that is no item of a list. */
const hasIndentedBlock = (text) => /[:{]\n(\t| {2})[ \t]*(?![*+-] |\d+[.)] )\S/.test(text);

/** Code without a fence. Markdown would drop its indentation and escapes, and make headings of its comments. */
const isBareCode = (text) => isJson(text) || (hasIndentedBlock(text) && !text.includes("```"));

const isMarkdown = (text) => text.length <= MAX_CHARACTERS && MARKUP.test(text) && !isBareCode(text);

function rendered(text) {
  queue = queue
    .then(async () => {
      const reply = await (await post("console/markdown", { text }, AbortSignal.timeout(TIMEOUT_MS))).json();
      const element = html("div", { class: "markdown" });
      element.innerHTML = policy.createHTML(reply.html);
      return element;
    })
    .catch(() => null);
  return queue;
}
