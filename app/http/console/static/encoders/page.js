// The Encoders page: documents scored against a query, and a classifier's view of a text.

import { post } from "../api.js";
import { byId, html } from "../dom.js";
import { counted, dotted, duration, labelName, percent } from "../widgets.js";
import { Bench, ranking } from "./bench.js";

const similarity = new Bench(byId("similarity"), ["embedder", "reranker"], compare);
const classification = new Bench(byId("classification"), ["router", "classifier"], classify);

export function show({ names }) {
  similarity.offer(names);
  classification.offer(names);
}

async function compare({ model, query, documents: lines }, kind, signal) {
  const documents = lines.split("\n").filter((line) => line.trim());
  if (!query.trim()) throw new Error("Write a query.");
  if (documents.length === 0) throw new Error("Write at least one document, each on a line of its own.");
  const path = kind === "reranker" ? "v1/rerank" : "similarity";
  const reply = await (await post(path, { model, query, documents, truncate: true }, signal)).json();
  const scores = reply.scores ?? reply.results.sort((a, b) => a.index - b.index).map((one) => one.relevance_score);
  const summary = dotted(
    `${kind === "reranker" ? "Relevance" : "Cosine similarity"} of ${counted(documents.length, "document")}`,
    reply.time_ms && duration(reply.time_ms),
    reply.truncated && `${counted(reply.truncated, "text")} cut to fit`,
  );
  return [html("p", { class: "muted" }, summary), ranking(documents, scores, (score) => score.toFixed(3))];
}

async function classify({ model, input }, kind, signal) {
  if (!input.trim()) throw new Error("Write a text to classify.");
  const response = await post("classify", { model, input, truncate: true }, signal); // as for a chat that it routes
  const { labels, data } = await response.json();
  const [{ label, probs, confident, route }] = data;
  const summary = dotted(
    labelName(label),
    confident ? "confident" : "not confident",
    route && `goes to ${route}`,
    Number(response.headers.get("X-Truncated")) && "the middle of the text was cut to fit",
  );
  return [html("p", { class: "muted" }, summary), ranking(labels.map(labelName), probs, percent)];
}
