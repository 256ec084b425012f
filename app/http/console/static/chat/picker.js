// The choice of models to ask. When there are many, a search field narrows those on offer.

import { byId, html, update } from "../dom.js";

const OFFERED = 8; // besides the chosen ones

const filter = byId("model-filter");
let names = [];
let chosen = null; // a Set, once there has been something to choose

/** The chosen models that the server still has, in the order in which they were chosen. */
export const chosenModels = () => [...(chosen ?? [])].filter((name) => names.includes(name.split("@")[0]));

/** What to keep over a reload, and give back to `restoreChoice`. */
export const savedChoice = () => chosen && [...chosen];

export function restoreChoice(saved) {
  chosen = saved ? new Set(saved) : null;
}

/** These may name versions, as in `sql@2`, which are on offer only for as long as they are chosen. */
export function chooseModels(models) {
  chosen = new Set(models);
  draw();
}

export function offerModels(available) {
  names = available;
  if (names.length > 0) chosen ??= new Set([names[0]]);
  filter.hidden = names.length <= OFFERED;
  draw();
}

function draw() {
  const sought = filter.hidden ? "" : filter.value.trim().toLowerCase();
  const found = names.filter((name) => name.toLowerCase().includes(sought));
  const offered = new Set(found.slice(0, OFFERED));
  const more = found.slice(OFFERED).filter((name) => !chosen.has(name)).length;
  update(
    byId("picker"),
    names.filter((name) => offered.has(name) || chosen.has(name)).map(chip),
    chosenModels().filter((name) => !names.includes(name)).map(chip),
    more > 0 && remark(`and ${more.toLocaleString("en")} more`),
    found.length === 0 && remark(sought ? "No model has such a name." : "This server has no model that chats."),
  );
}

const chip = (name) => html("button", { class: "chip", value: name, "aria-pressed": String(chosen.has(name)) }, name);

const remark = (text) => html("span", { class: "muted" }, text);

filter.addEventListener("input", draw);
byId("picker").addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  if (!chosen.delete(target.value)) chosen.add(target.value);
  draw();
});
