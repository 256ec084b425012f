// The last requests to models: where each went, how it ended, and what it spent its time on.

import { read, withQuery } from "../api.js";
import { byId, html, update } from "../dom.js";
import { Feed } from "../feed.js";
import { dotted, duration, notice, table, tag, whole } from "../widgets.js";

const TIME = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });
const HEADINGS = ["Request", "Route", "Outcome", "Tokens in", "Tokens out", "Total"];

const options = byId("recent-options");
const { name, paused } = options.elements;
const feed = new Feed(
  () => read(withQuery("v1/requests", { name: name.value.trim(), limit: 50 })),
  draw,
  ({ status, message }) => update(byId("recent-list"), status && notice("error", message)),
);

export function poll() {
  if (!paused.checked) feed.poll();
}

function draw({ data }) {
  const absence = name.value.trim() ? "No recent request has that id or name." : "There has been no request yet.";
  update(
    byId("recent-list"),
    data.length === 0
      ? html("p", { class: "card empty" }, absence)
      : html("div", { class: "card flush" }, table(HEADINGS, data.map(row), 3)),
  );
}

function row(record) {
  const { id, time, key, route, version, fingerprint, outcome, ms, total_ms: total } = record;
  const phases = Object.entries(ms).filter(([, spent]) => spent >= Math.max(0.5, total / 100));
  return [
    [dotted(TIME.format(new Date(time)), key), detail(id)],
    [route.join(" → "), detail(dotted(version != null && `version ${version}`, fingerprint))],
    [
      tag(outcome, outcome === "ok" ? "" : "warning"),
      detail(dotted(...phases.map(([phase, spent]) => `${phase.replace("_", " ")} ${duration(spent)}`))),
    ],
    whole(record.prompt_tokens ?? 0),
    whole(record.completion_tokens ?? 0),
    duration(total),
  ];
}

const detail = (text) => html("div", { class: "muted detail" }, text);

options.addEventListener("input", () => feed.reload());
options.addEventListener("submit", (event) => event.preventDefault());
