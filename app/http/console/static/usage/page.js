// The Usage page: requests and tokens by day, for each key or model. A team's key gets only its own.

import { read, withQuery } from "../api.js";
import { byId, html, update } from "../dom.js";
import { Feed } from "../feed.js";
import { keepFields } from "../storage.js";
import { notice, swatch, table, whole } from "../widgets.js";
import { barChart } from "./chart.js";

const COLOURED = 5; // series. All others share the next colour
const DAY_MS = 86_400_000;
const COUNTS = {
  requests: "Requests",
  prompt_tokens: "Prompt tokens",
  cached_tokens: "Of those, cached",
  completion_tokens: "Completion tokens",
};

const options = byId("usage-options");
const feed = new Feed(load, draw, ({ status, message }) =>
  update(byId("usage-problem"), status && notice("error", message)),
);

export function show() {
  if (!byId("usage").hidden) feed.poll();
}

async function load() {
  const length = Number(options.elements.days.value);
  const days = Array.from({ length }, (_, index) =>
    new Date(Date.now() - (length - 1 - index) * DAY_MS).toISOString().slice(0, 10),
  );
  const { data } = await read(withQuery("v1/usage", { since: days[0], until: days.at(-1) }));
  return { days, rows: data.map((row) => ({ ...row, tokens: row.prompt_tokens + row.completion_tokens })) };
}

function draw({ days, rows }) {
  const { measure, group } = options.elements;
  const amount = (some) => sum(some, measure.value);
  const groups = [...Map.groupBy(rows, (row) => row[group.value])].sort(([, a], [, b]) => amount(b) - amount(a));
  const others = groups.slice(COLOURED).flatMap(([, some]) => some);
  const series = [...groups.slice(0, COLOURED), ["others", others]].map(([name, some]) => {
    const byDay = Map.groupBy(some, (row) => row.day);
    return { name, values: days.map((day) => amount(byDay.get(day) ?? [])) };
  });
  const totals = groups.map(([name, some], rank) => [[swatch(Math.min(rank, COLOURED)), name], ...counts(some)]);
  const daily = [...Map.groupBy(rows, (row) => row.day)].reverse().map(([day, some]) => [day, ...counts(some)]);
  const title = `${whole(amount(rows))} ${measure.selectedOptions[0].text.toLowerCase()} in ${days.length} days`;
  update(byId("usage-problem"));
  update(
    byId("usage-figures"),
    rows.length === 0
      ? html("p", { class: "card empty" }, `There were no requests in the last ${days.length} days.`)
      : [
          html("figure", { class: "card stack" }, html("h2", {}, title), barChart(days, series)),
          countsTable(group.selectedOptions[0].text, totals),
          countsTable("Day (UTC)", daily),
        ],
  );
}

const sum = (rows, count) => rows.reduce((total, row) => total + row[count], 0);

const counts = (rows) => Object.keys(COUNTS).map((count) => whole(sum(rows, count)));

const countsTable = (heading, rows) =>
  html("div", { class: "card flush" }, table([heading, ...Object.values(COUNTS)], rows, 1));

keepFields(options);
options.addEventListener("change", () => feed.reload());
