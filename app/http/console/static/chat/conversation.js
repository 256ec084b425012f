// One model's side of the chat: what it has been told and has said, and the streaming of its next reply.

import { events, post } from "../api.js";
import { withConnection } from "./connections.js";

/** A reply as far as it has come. Its times are those of `performance.now`. */
class Reply {
  model = null; // the one that answers, which is never a router or an alias
  route = null;
  reasoning = "";
  text = "";
  calls = [];
  usage = null;
  finish = null; // the server's reason, or "stopped" or "error"
  error = null;
  sentAt = null;
  firstAt = null;
  lastAt = null;

  add({ model, usage, choices: [choice] }) {
    this.model = model;
    this.usage = usage ?? this.usage;
    if (!choice) return;
    this.lastAt = performance.now();
    this.firstAt ??= this.lastAt; // the server holds back the first chunk until it has a token
    this.finish = choice.finish_reason;
    this.reasoning += choice.delta.reasoning_content ?? "";
    this.text += choice.delta.content ?? "";
    for (const { index, id, function: piece } of choice.delta.tool_calls ?? []) {
      this.calls[index] ??= { id, type: "function", function: { name: piece.name, arguments: "" } };
      this.calls[index].function.arguments += piece.arguments;
    }
  }
}

export class Conversation {
  #history = [];
  #calls = []; // of the last message; they join it only with their results, or templates would refuse it

  constructor(model) {
    this.model = model;
  }

  /** Sends `messages` after the history, and calls `onChange` with the reply whenever that grows. */
  async ask(messages, { system, parameters }, signal, onChange) {
    const history = structuredClone(this.#history);
    if (messages[0].role === "tool") history.at(-1).tool_calls = this.#calls;
    history.push(...messages);
    const request = {
      model: this.model,
      messages: system ? [{ role: "system", content: system }, ...history] : history,
      stream: true,
      stream_options: { include_usage: true },
      ...parameters,
    };

    const reply = new Reply();
    onChange(reply);
    try {
      await withConnection(() => stream(request, reply, signal, onChange));
    } catch (error) {
      Object.assign(reply, signal.aborted ? { finish: "stopped" } : { finish: "error", error: error.message });
    }
    onChange(reply);

    if (!reply.error && reply.firstAt) {
      const said = { role: "assistant", content: reply.text, reasoning_content: reply.reasoning || undefined };
      this.#history = [...history, said];
      this.#calls = reply.calls;
    }
    return reply;
  }
}

async function stream(request, reply, signal, onChange) {
  reply.sentAt = performance.now();
  onChange(reply);
  const response = await post("v1/chat/completions", request, signal);
  reply.route = routeIn(response.headers);
  for await (const chunk of events(response)) {
    reply.add(chunk);
    onChange(reply);
  }
}

function routeIn(headers) {
  const label = headers.get("X-Route-Label");
  return {
    label: label && decodeURIComponent(label),
    confidence: Number(headers.get("X-Route-Confidence")),
    passedOver: headers.get("X-Route-Fallback"),
  };
}
