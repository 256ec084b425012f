// The table of adapters. There may be thousands, so it is filtered and shown a page at a time.

import { byId, html, update } from "../dom.js";
import { figure, stateBadge } from "../widgets.js";

const PAGE = 25;
const ORDER = ["failed", "loading", "loaded", "available", "unloaded"]; // what needs attention comes first

const filter = byId("adapter-filter");
let adapters = [];
let throughput;
let limit = PAGE;

export function showAdapters(snapshot) {
  adapters = Object.entries(snapshot.models)
    .flatMap(([base, model]) => adaptersOf(base, model))
    .sort((a, b) => ORDER.indexOf(a.state) - ORDER.indexOf(b.state));
  throughput = snapshot.throughput;
  draw();
}

/** A model's adapters. One that is not in memory is shown as available if the model can load it. */
function adaptersOf(base, model) {
  const canLoad = !["failed", "unloading", "unloaded"].includes(model.state);
  return Object.entries(model.adapter_states).map(([name, adapter]) => {
    const onDemand = canLoad && adapter.state === "unloaded";
    return { name, base, ...adapter, ...(onDemand && { state: "available", note: adapter.note ?? "Loads on first use." }) };
  });
}

function draw() {
  const sought = filter.value.trim().toLowerCase();
  const found = adapters.filter(({ name, base, state }) => `${name} ${base} ${state}`.toLowerCase().includes(sought));
  const shown = found.slice(0, limit);
  const total = adapters.length.toLocaleString("en");
  byId("adapters").hidden = adapters.length === 0;
  byId("more-adapters").hidden = shown.length === found.length;
  update(byId("adapter-count"), shown.length < adapters.length ? `${shown.length} of ${total}` : total);
  update(byId("adapter-rows"), shown.map(row));
}

const row = ({ name, base, state, note, source }) =>
  html(
    "tr",
    {},
    html("th", { scope: "row" }, name),
    html("td", { class: "wide" }, base),
    html("td", {}, stateBadge(state), note && html("p", { class: "muted" }, note)),
    html("td", { class: "wide source" }, source),
    html("td", { class: "number wide" }, figure(throughput.history("requests", name).at(-1))),
    html("td", { class: "number" }, figure(throughput.history("generated_tokens", name).at(-1))),
  );

filter.addEventListener("input", () => {
  limit = PAGE;
  draw();
});
byId("more-adapters").addEventListener("click", () => {
  limit += 4 * PAGE;
  draw();
});
