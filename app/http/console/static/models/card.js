// One model: what it is, how it is, and how busy.

import { html, svg } from "../dom.js";
import { HISTORY } from "../throughput.js";
import { counted, dotted, duration, figure, labelName, notice, percent, stateBadge, tag } from "../widgets.js";

export function modelCard(name, model, { throughput, stopping }, buttons) {
  const generates = ["generator", "remote"].includes(model.kind);
  const adapters = [...Object.keys(model.adapters), ...model.adapters_without_current];
  const rates = throughput.history(generates ? "generated_tokens" : "requests", name, ...adapters);
  const statistics = {
    Replicas: model.replicas,
    Running: model.running,
    Queued: model.queued,
    [generates ? "Tokens/s" : "Requests/s"]: figure(rates.at(-1)),
  };
  return html(
    "article",
    { class: "card model", "aria-label": name },
    html(
      "header",
      {},
      html("h2", {}, name),
      html("span", { class: "muted kind" }, model.kind),
      stateBadge(stopping ? "stopping" : model.state),
    ),
    html("p", { class: "source" }, model.source),
    html("p", { class: "muted" }, particulars(model)),
    model.routing?.default && html("p", { class: "muted" }, routes(model.routing)),
    html("div", { class: "stack grow" }, problems(model)),
    html("dl", {}, Object.entries(statistics).map(statistic)),
    sparkline(rates),
    html("footer", { class: "row" }, html("span", { class: "grow" }, origin(model)), buttons),
  );
}

const origin = (model) => (model.origin === "live" ? tag("set live") : tag("from the config file", "plain"));

const statistic = ([term, value]) => html("div", {}, html("dt", {}, term), html("dd", {}, value));

const particulars = ({ engine, ...model }) =>
  dotted(
    model.device,
    model.dtype,
    model.runtime,
    model.max_length && counted(model.max_length, "token"),
    model.dim && counted(model.dim, "dimension"),
    model.load_seconds && `loaded in ${duration(1000 * model.load_seconds)}`,
    engine.kv_blocks_total && `KV cache ${percent(engine.kv_blocks_used / engine.kv_blocks_total)} in use`,
  );

const routes = (routing) =>
  dotted(
    ...Object.entries(routing.routes ?? {}).map(([label, route]) => `${labelName(label)} → ${route.model}`),
    `otherwise → ${routing.default.model}`,
  );

const problems = (model) => [
  model.pending === "loading" &&
    notice("hint", `A new version is loading.${model.state === "ready" ? " The old one serves until it is ready." : ""}`),
  model.load_error && notice("error", model.load_error),
  model.missing_layers?.length > 0 && notice("error", `Missing layers: ${model.missing_layers.join(", ")}`),
  model.warnings?.map((warning) => notice("warning", warning)),
];

/** The newest rate is at the right edge, and the highest at the top. */
function sparkline(rates) {
  const peak = Math.max(...rates, 1);
  const padded = [...Array(HISTORY - rates.length).fill(0), ...rates];
  const line = padded.map((rate, index) => `${index},${(1 - rate / peak).toFixed(3)}`).join(" ");
  return svg(
    "svg",
    { viewBox: `0 0 ${HISTORY - 1} 1`, preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("polygon", { points: `0,1 ${line} ${HISTORY - 1},1` }),
    svg("polyline", { points: line }),
  );
}
