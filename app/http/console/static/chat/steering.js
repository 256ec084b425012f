// A slider for each steering direction. One at 0 is left out of requests, so each model keeps its own default.

import { byId, html, update } from "../dom.js";

const LIMIT = 2; // of a slider, either way

const sliders = byId("steering");
let models = new Map(); // what is behind each name
let scales = new Map();

/** `steering` for a request to `name`, with only the directions that it has. */
export function steeringFor(name) {
  const moved = directionsOf(name).filter((direction) => scales.get(direction));
  return moved.length > 0 ? Object.fromEntries(moved.map((each) => [each, scales.get(each)])) : undefined;
}

/** What to keep over a reload, and give back to `restoreSteering`. */
export const savedSteering = () => [...scales];

export function restoreSteering(saved = []) {
  scales = new Map(saved);
  draw();
}

export function offerSteering(names) {
  models = names;
  draw();
}

/** A router has the directions that all of its routes' models have, because any of them may answer. */
function directionsOf(name) {
  const { steering, routing } = models.get(name.split("@")[0]) ?? {};
  if (!routing?.default) return Object.keys(steering ?? {});
  return [routing.default, ...Object.values(routing.routes ?? {})]
    .flatMap(({ model, fallbacks = [] }) => [model, ...fallbacks])
    .map(directionsOf)
    .reduce((shared, own) => shared.filter((direction) => own.includes(direction)));
}

function draw() {
  const generators = [...new Set(models.values())];
  const directions = [...new Set(generators.flatMap(({ steering }) => Object.keys(steering ?? {})))].sort();
  sliders.hidden = directions.length === 0;
  update(sliders, directions.map(slider));
  for (const input of sliders.querySelectorAll("input")) input.value = scales.get(input.dataset.direction) ?? 0;
}

function slider(direction) {
  const range = { type: "range", min: -LIMIT, max: LIMIT, step: 0.25, "data-direction": direction };
  const value = html("span", { class: "muted", "aria-hidden": "true" }, String(scales.get(direction) || "default"));
  return html("label", {}, html("span", {}, `Steer ${direction} `, value), html("input", range));
}

sliders.addEventListener("input", ({ target }) => {
  scales.set(target.dataset.direction, target.valueAsNumber);
  draw();
});
