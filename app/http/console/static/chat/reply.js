// The card that shows one reply: who answered and why, what was thought, said and called, and how fast.

import { html, update } from "../dom.js";
import { counted, dotted, duration, figure, labelName, notice, percent } from "../widgets.js";

const ENDINGS = { length: "cut at the token limit", stopped: "stopped" };

export class ReplyCard {
  #asked;
  #header = html("header", { class: "row" });
  #thought = html("p", { class: "prose" });
  #reasoning = html("details", { open: true, hidden: true }, html("summary", {}, "Reasoning"), this.#thought);
  #body = html("div", { class: "stack grow" });
  #footer = html("footer", { class: "muted" });
  #frame = null;

  constructor(asked) {
    this.#asked = asked;
    const parts = [this.#header, this.#reasoning, this.#body, this.#footer];
    this.element = html("article", { class: "card reply", "aria-label": `Reply of ${asked}` }, parts);
  }

  /** Tokens may come faster than frames. */
  show(reply) {
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => this.#draw(reply));
  }

  #draw(reply) {
    this.element.ariaBusy = String(!reply.finish);
    this.#reasoning.hidden = !reply.reasoning;
    update(this.#header, html("h2", {}, this.#asked), decision(this.#asked, reply));
    update(this.#thought, reply.reasoning.trim());
    update(
      this.#body,
      reply.text.trim() !== "" && html("p", { class: "prose answer" }, reply.text.trim()),
      reply.calls.map(({ function: call }) => html("p", { class: "call code" }, `${call.name}(${call.arguments})`)),
      reply.error && notice("error", reply.error),
    );
    update(this.#footer, progress(reply));
  }
}

function decision(asked, { model, route }) {
  if (!model || model === asked) return null;
  const reasons = dotted(
    route.label !== null && `${labelName(route.label)} ${percent(route.confidence)}`,
    route.passedOver && `passed over ${route.passedOver}`,
  );
  return [
    html("span", { class: "routed" }, `→ ${model}`),
    reasons !== "" && html("span", { class: "tag" }, reasons),
  ];
}

function progress({ sentAt, firstAt, lastAt, usage, finish }) {
  if (!firstAt && !finish) return sentAt ? "Waiting for the first token…" : "Waiting for a free connection…";
  const tokens = usage?.completion_tokens;
  return dotted(
    tokens > 1 && lastAt > firstAt && `${figure((1000 * (tokens - 1)) / (lastAt - firstAt))} tokens/s`,
    firstAt && `first token ${duration(firstAt - sentAt)}`,
    usage && counted(tokens, "token"),
    ENDINGS[finish],
  );
}
