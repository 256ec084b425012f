// The card that shows one reply: who answered and why, what was thought, said and called, and how fast.

import { html, update } from "../dom.js";
import { counted, dotted, duration, figure, labelName, notice, percent, tag } from "../widgets.js";
import { Answer } from "./markdown.js";
import { isKept } from "./reply.js";
import { resultsForm } from "./tool-results.js";

const ENDINGS = { length: "cut at the token limit", stopped: "stopped" };

export class ReplyCard {
  #asked;
  #reply;
  #context;
  #actions;
  #header = html("header", { class: "row" });
  #hints = html("div", { class: "stack" });
  #thought = html("p", { class: "prose" });
  #reasoning = html("details", { open: true, hidden: true }, html("summary", {}, "Reasoning"), this.#thought);
  #answer = new Answer();
  #rest = html("div", { class: "stack grow" });
  #footer = html("footer", { class: "muted" });
  #form = null;
  #frame = null;

  /** `context` is what `contextOf` gave. `actions` has `retry`, `startOver` and `sendResults`. */
  constructor(asked, reply, context, actions) {
    [this.#asked, this.#reply, this.#context, this.#actions] = [asked, reply, context, actions];
    const ending = html("div", { class: "row ending" }, this.#footer, this.#answer.toggle);
    const parts = [this.#header, this.#hints, this.#reasoning, this.#answer.element, this.#rest, ending];
    this.element = html("article", { class: "card reply", "aria-label": `Reply of ${asked}` }, parts);
    this.element.addEventListener("click", ({ target }) => actions[target.dataset.action]?.());
    this.#draw();
  }

  /** Draws at most once a frame, because tokens may arrive faster than that. */
  refresh() {
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    const reply = this.#reply;
    this.element.ariaBusy = String(!reply.finish);
    this.#reasoning.hidden = !reply.reasoning;
    const steering = reply.steering?.map(([name, scale]) => tag(`${name} ${scale}`));
    update(this.#header, html("h2", {}, this.#asked), decision(this.#asked, reply), steering);
    update(this.#hints, hints(reply, this.#context));
    update(this.#thought, reply.reasoning.trim());
    this.#answer.show(reply.text.trim());
    update(
      this.#rest,
      reply.calls.map(({ function: call }) => html("p", { class: "call code" }, `${call.name}(${call.arguments})`)),
      reply.results?.map((result) => html("p", { class: "call code" }, `→ ${result}`)),
      reply.error && notice("error", reply.error),
      reply.finish && !isKept(reply) && leftOut(this.#asked),
    );
    update(this.#footer, progress(reply));
    this.#drawForm();
  }

  #drawForm() {
    const { finish, calls, results } = this.#reply;
    if (results) this.#form?.remove();
    else if (finish === "tool_calls" && !this.#form) {
      this.#rest.after((this.#form = resultsForm(calls, this.#actions.sendResults)));
    }
  }
}

const button = (action, text) => html("button", { class: "small last-turn-only", "data-action": action }, text);

const leftOut = (asked) => notice("hint", [`This is not part of the history of ${asked}.`, button("retry", "Retry")]);

function hints(reply, { unseen, previous }) {
  const change = previous && reply.model && changeSince(previous, reply);
  return [
    unseen > 0 && notice("hint", `It was not given ${counted(unseen, "earlier message")} of this chat.`),
    change &&
      notice("hint", [
        `${change} sees the earlier answers and may imitate them.`,
        reply.finish && button("startOver", "Ask without them"),
      ]),
  ];
}

/** The start of a sentence on why this reply should differ from the last, if it should. */
function changeSince(previous, reply) {
  const differs = (field) => String(previous[field]) !== String(reply[field]);
  if (differs("model")) return `The route changed from ${previous.model} to ${reply.model}, which`;
  const causes = { steering: "The steering has", fingerprint: "The weights have", system: "The system prompt has" };
  const field = Object.keys(causes).find(differs);
  return field && `${causes[field]} changed, but the model`;
}

function decision(asked, { model, route }) {
  if (!model || model === asked) return null;
  const shortfall = route.missedThreshold ? `, below the ${percent(route.missedThreshold)} threshold` : "";
  const reasons = dotted(
    route.label !== null && `${labelName(route.label)} ${percent(route.confidence)}${shortfall}`,
    route.passedOver && `passed over ${route.passedOver}`,
  );
  return [
    html("span", { class: "routed" }, `→ ${model}`),
    reasons !== "" && tag(reasons, shortfall && "warning"),
  ];
}

function progress({ sentAt, firstAt, lastAt, usage, chunks, finish }) {
  if (!firstAt && !finish) return sentAt ? "Waiting for the first token…" : "Waiting for a free connection…";
  const isCounted = usage?.completion_tokens > 0; // a remote model counts only at the end
  const [tokens, about] = isCounted ? [usage.completion_tokens, ""] : [chunks, "about "];
  return dotted(
    tokens > 1 && lastAt > firstAt && `${about}${figure((1000 * (tokens - 1)) / (lastAt - firstAt))} tokens/s`,
    firstAt && `first token ${duration(firstAt - sentAt)}`,
    tokens > 0 && about + counted(tokens, "token"),
    ENDINGS[finish],
  );
}
