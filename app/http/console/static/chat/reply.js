// One reply of a model, and the request that streams it. A reply is plain data, so that it can be saved.

import { events, post } from "../api.js";
import { withConnection } from "./connections.js";

/** Its times are those of `performance.now`. */
export const emptyReply = (system) => ({
  system, // the system prompt that it was given
  model: null, // the one that answers, which is never a router or an alias
  fingerprint: null,
  route: null,
  steering: [], // the name and scale of each direction that the server applied
  reasoning: "",
  text: "",
  calls: [],
  results: null, // what the user gave for each call
  usage: null,
  chunks: 0,
  finish: null, // the server's reason, or "stopped" or "error"
  error: null,
  sentAt: null,
  firstAt: null,
  lastAt: null,
});

/** Whether it is part of its model's history. */
export const isKept = (reply) => !reply.error && reply.firstAt !== null;

/** Fills in `reply`, and calls `onChange` whenever it grows. A failure becomes its `error`. */
export async function streamInto(reply, request, signal, onChange) {
  try {
    await withConnection(async () => {
      reply.sentAt = performance.now();
      onChange();
      const options = { include_usage: true, continuous_usage_stats: true };
      const body = { ...request, stream: true, stream_options: options };
      const response = await post("v1/chat/completions", body, signal);
      reply.route = routeIn(response.headers);
      reply.steering = steeringIn(response.headers);
      for await (const chunk of events(response)) {
        addChunk(reply, chunk);
        onChange();
      }
    });
  } catch (error) {
    Object.assign(reply, signal.aborted ? { finish: "stopped" } : { finish: "error", error: error.message });
  }
}

function addChunk(reply, { model, system_fingerprint: fingerprint, usage, choices: [choice] }) {
  Object.assign(reply, { model, fingerprint });
  reply.usage = usage ?? reply.usage;
  if (!choice) return;
  reply.chunks += 1;
  reply.lastAt = performance.now();
  reply.firstAt ??= reply.lastAt; // the server holds back the first chunk until it has a token
  reply.finish = choice.finish_reason;
  reply.reasoning += choice.delta.reasoning_content ?? "";
  reply.text += choice.delta.content ?? "";
  for (const { index, id, function: piece } of choice.delta.tool_calls ?? []) {
    reply.calls[index] ??= { id, type: "function", function: { name: piece.name, arguments: "" } };
    reply.calls[index].function.arguments += piece.arguments;
  }
}

function steeringIn(headers) {
  const directions = (headers.get("X-Steering") ?? "").matchAll(/([^ ,;]+);hash=\w+;scale=([^,]+)/g);
  return [...directions].map(([, name, scale]) => [name, Number(scale)]);
}

function routeIn(headers) {
  const label = headers.get("X-Route-Label");
  return {
    label: label && decodeURIComponent(label),
    confidence: Number(headers.get("X-Route-Confidence")),
    missedThreshold: Number(headers.get("X-Route-Below-Threshold")),
    passedOver: headers.get("X-Route-Fallback"),
  };
}
