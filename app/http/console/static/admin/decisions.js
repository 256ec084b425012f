// The Decisions page: what a router decided for real requests, to label and export as training examples.
//
// The list changes only when the user asks, because a click on a row that had just moved would label the wrong one.

import { change, download, read, withQuery } from "../api.js";
import { announce, byId, html, onAction, update } from "../dom.js";
import { Feed } from "../feed.js";
import { actionButton, dotted, labelName, moment, percent, tag } from "../widgets.js";
import { ask, report, suggesting } from "./dialog.js";

const PAGE = 25;
const OUT_OF_SCOPE = "out_of_scope";
const MAX_CHIPS = 6; // a router with more labels gets a search field for them

const options = byId("decision-options");
const { router, labelled } = options.elements;
const feed = new Feed(
  () => fetchPage(),
  replaceList,
  ({ message }) => report(message, "error"),
);
let decisions = [];
let labels = [];

/** While the list is empty, each poll looks for decisions. */
export async function load({ models }) {
  const chosen = router.value;
  const routers = Object.keys(models).filter((name) => models[name].logs_decisions);
  update(
    router,
    routers.map((name) => html("option", {}, name)),
  );
  if (router.value !== chosen) decisions = [];
  return decisions.length > 0 ? null : fetchPage();
}

export function draw(page) {
  byId("decision-tools").hidden = !router.value;
  if (page && decisions.length === 0) replaceList(page);
}

async function fetchPage(before) {
  const query = { router: router.value, labelled: labelled.value, limit: PAGE, before };
  return { ...(await read(withQuery("v1/decisions", query))), query };
}

function replaceList(page) {
  if (isCurrent(page.query)) showPage([], page);
}

const isCurrent = (query) => query.router === router.value && query.labelled === labelled.value;

function showPage(earlier, { data, labels: labelsByRouter, has_more: hasMore }) {
  decisions = router.value ? [...earlier, ...data] : [];
  labels = labelsByRouter[router.value] ?? [];
  byId("more-decisions").hidden = !hasMore || !router.value;
  drawList();
}

function drawList() {
  const absence = router.value
    ? `${router.value} has no ${{ true: "labelled ", false: "unlabelled " }[labelled.value] ?? ""}decisions in its log.`
    : "No router logs its decisions. Set decision_log: true on one in the config.";
  update(
    byId("decision-list"),
    decisions.map(item),
    decisions.length === 0 && html("li", { class: "card empty" }, absence),
  );
}

function item({ id, created, text, label, confidence, model, fell_back: fellBack, feedback }) {
  const offered = new Set(
    [...(labels.length <= MAX_CHIPS ? labels : []), label, OUT_OF_SCOPE, feedback].filter(Boolean),
  );
  const chip = (each) => {
    const button = actionButton(feedbackName(each), { action: "toggle", id, label: each }, { style: "chip" });
    button.ariaPressed = String(each === feedback);
    return button;
  };
  return html(
    "li",
    { class: "card stack decision" },
    html("p", { class: "text" }, text),
    html(
      "div",
      { class: "row" },
      tag(`${labelName(label)} ${percent(confidence)}${fellBack ? ", fell back" : ""}`, fellBack ? "warning" : ""),
      html("span", { class: "muted" }, dotted(model && `went to ${model}`, moment(created))),
    ),
    html(
      "div",
      { class: "row", role: "group", "aria-label": "The right label" },
      html("span", { class: "muted", "aria-hidden": "true" }, "Right label"),
      [...offered].map(chip),
      actionButton("Another label…", { action: "other", id }, { style: "quiet" }),
    ),
  );
}

const feedbackName = (label) => (label === OUT_OF_SCOPE ? "Out of scope" : label);

const decisionOf = (id) => decisions.find((decision) => decision.id === id);

async function setLabel(decision, label) {
  decision.feedback = (await change("POST", "v1/feedback", { decision_id: decision.id, label })).label;
  drawList();
  return label ? `Labelled as ${feedbackName(decision.feedback)}.` : "The label is removed.";
}

const reportFailure = ({ message }) => report(message, "error");

onAction(byId("admin-decisions"), {
  toggle({ id, label }) {
    const decision = decisionOf(id);
    setLabel(decision, decision.feedback === label ? null : label).then(announce, reportFailure);
  },
  other({ id }) {
    const decision = decisionOf(id);
    const known = new Set([...labels, ...decisions.map(({ feedback }) => feedback)].filter(Boolean));
    const input = suggesting({ name: "label", required: true }, [...known]);
    ask({
      title: "The right label",
      content: [
        html("p", { class: "text" }, decision.text),
        html("label", {}, "One of the router's labels, or a new one", input),
      ],
      verb: "Save",
      submit: async ({ label }) => {
        if (!label.value.trim()) throw new Error("Write a label.");
        return setLabel(decision, label.value);
      },
    });
  },
  reload: () => feed.reload(),
  async more() {
    const last = decisions.at(-1);
    const page = await fetchPage(last.id).catch(reportFailure);
    if (page && last === decisions.at(-1)) showPage(decisions, page);
  },
  export() {
    const filename = `${router.value.replace(/\W/g, "-")}-examples.jsonl`;
    download(withQuery("v1/decisions/export", { router: router.value }), filename).then(
      (bytes) => report(bytes ? `Saved ${filename}, for roundhouse train-router.` : "No decision has a label yet."),
      reportFailure,
    );
  },
});
options.addEventListener("change", () => feed.reload());
