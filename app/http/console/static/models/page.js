// The Models page: a card for each model, and tables of the adapters and aliases.

import { byId, html, update } from "../dom.js";
import { dotted, notice, percent } from "../widgets.js";
import { showAdapters } from "./adapters.js";
import { modelCard } from "./card.js";
import { buttonsOf, poll } from "./manage.js";

export function show(snapshot) {
  const { aliases, warnings } = snapshot;
  update(byId("warnings"), warnings.map((warning) => notice("warning", warning)));
  showCards(snapshot);
  poll(() => showCards(snapshot));
  showAdapters(snapshot);
  byId("aliases").hidden = Object.keys(aliases).length === 0;
  update(byId("alias-rows"), Object.entries(aliases).map(aliasRow));
}

function showCards(snapshot) {
  const card = ([name, model]) => modelCard(name, model, snapshot, buttonsOf(name));
  update(byId("model-cards"), Object.entries(snapshot.models).map(card));
}

function aliasRow([name, weights]) {
  const total = Object.values(weights).reduce((sum, weight) => sum + weight);
  const shares = Object.entries(weights).map(([target, weight]) => `${target} ${percent(weight / total)}`);
  return html("tr", {}, html("th", { scope: "row" }, name), html("td", {}, dotted(...shares)));
}
