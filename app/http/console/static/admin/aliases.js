// The Aliases page: each alias's split, with the traffic, errors and latency of every side.

import { read } from "../api.js";
import { byId, html, onAction, svg, update } from "../dom.js";
import { actionButton, counted, duration, percent, swatch, table, whole } from "../widgets.js";
import { ask, outcome, paragraph } from "./dialog.js";
import { changeAlias, editSplit } from "./split.js";

const COLOURS = 6;

let aliases = [];
let snapshot;

export const load = () => read("v1/aliases");

export function draw({ data }, latest) {
  [aliases, snapshot] = [data, latest];
  const absence = "There are no aliases yet. Create one, or press Canary beside a version.";
  update(byId("alias-cards"), aliases.map(card), aliases.length === 0 && html("p", { class: "card empty" }, absence));
}

function card({ name, etag, targets }) {
  const total = targets.reduce((sum, { requests }) => sum + requests, 0);
  const row = ({ model, share, requests, errors, mean_seconds: mean, p95_seconds: p95 }, index) => [
    [swatch(index % COLOURS), model],
    percent(share),
    countAndShare(requests, total),
    html("span", { class: errors > 0 && "failing" }, countAndShare(errors, requests)),
    latency(mean),
    latency(p95),
    targets.length > 1 &&
      actionButton("Send all here", { action: "choose", name, etag, model }, { label: `Send all here: ${model}` }),
  ];
  return html(
    "article",
    { class: "card entry", "aria-label": name },
    html(
      "header",
      { class: "row" },
      html("h2", {}, name),
      html("span", { class: "muted lead" }, counted(total, "request")),
      html(
        "div",
        { class: "row" },
        actionButton("Edit split", { action: "edit", name }),
        actionButton("Remove", { action: "remove", name, etag }, { style: "quiet" }),
      ),
    ),
    splitBar(targets),
    table(["Model", "Split", "Requests", "Errors", "Mean latency", "p95 latency", ""], targets.map(row), 1),
  );
}

const countAndShare = (count, total) => [
  whole(count),
  count > 0 && html("span", { class: "muted" }, ` (${percent(count / total)})`),
];

const latency = (seconds) => (seconds === null ? "–" : duration(1000 * seconds));

function splitBar(targets) {
  let x = 0;
  const part = ({ share }, index) => {
    x += share;
    return svg("rect", { x: x - share, width: share, height: 1, "data-series": index % COLOURS });
  };
  return svg(
    "svg",
    { class: "split", viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": "true" },
    targets.map(part),
  );
}

onAction(byId("admin-aliases"), {
  create: () =>
    editSplit(
      {
        name: "",
        isNew: true,
        weights: [
          ["", 90],
          ["", 10],
        ],
      },
      aliases,
      snapshot,
    ),
  edit({ name }) {
    const { targets } = aliases.find((alias) => alias.name === name);
    const weights = targets.map(({ model, weight }) => [model, weight]);
    editSplit({ name, isNew: false, weights }, aliases, snapshot);
  },
  choose: ({ name, etag, model }) =>
    ask({
      title: `Send all of ${name} to ${model}?`,
      content: paragraph("The other models leave the alias, and its figures start again."),
      verb: "Send all",
      submit: async () =>
        outcome(`All requests for ${name} now go to ${model}.`, await changeAlias(name, etag, { [model]: 100 })),
    }),
  remove: ({ name, etag }) =>
    ask({
      title: `Remove ${name}?`,
      content: paragraph("Requests for this name will fail. Its models stay."),
      verb: "Remove",
      isDangerous: true,
      submit: async () => outcome(`Removed ${name}.`, await changeAlias(name, etag)),
    }),
});
