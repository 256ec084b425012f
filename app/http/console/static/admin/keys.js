// The Keys page: the teams' keys, to create, revoke and delete.

import { change, read, withQuery } from "../api.js";
import { byId, html, onAction, update } from "../dom.js";
import { actionButton, field, moment, notice, table, tag, whole } from "../widgets.js";
import { ask, outcome, paragraph } from "./dialog.js";

let keys = [];

export const load = () => read("v1/keys");

export function draw({ data }) {
  keys = data;
  const headings = ["Name", "Key", "Models", "Requests/min", "Tokens/min", "Created", ""];
  update(
    byId("key-list"),
    keys.length === 0
      ? html("p", { class: "card empty" }, "There are no team keys yet.")
      : html("div", { class: "card flush" }, table(headings, keys.map(row))),
  );
}

function row({ name, etag, hint, models, created, revoked, ...limits }) {
  const { requests_per_minute: requests, tokens_per_minute: tokens } = limits;
  const [text, action] = revoked ? ["Delete", "delete"] : ["Revoke", "revoke"];
  return [
    [name, revoked && tag("revoked", "plain")],
    html("span", { class: "code" }, `…${hint}`),
    models ? models.join(", ") : "all",
    requests ? whole(requests) : "no limit",
    tokens ? whole(tokens) : "no limit",
    moment(created),
    actionButton(text, { action, name, etag }, { style: revoked ? "quiet" : "danger", label: `${text} ${name}` }),
  ];
}

function askForNewKey() {
  const text = (name, attributes) =>
    html("input", { name, autocomplete: "off", autocapitalize: "none", ...attributes });
  const limit = (name) => html("input", { name, type: "number", min: 1, placeholder: "no limit" });
  const content = [
    field("Name", text("team", { required: true })),
    field("Models, separated by commas", text("models", { placeholder: "all" })),
    html(
      "div",
      { class: "pairs" },
      field("Requests per minute", limit("requests")),
      field("Tokens per minute", limit("tokens")),
    ),
    keys.length === 0 && html("p", { class: "muted" }, "Once a key exists, every request to this server needs one."),
  ];
  let created;
  const submit = async (fields) => `Created the key ${(created = await create(fields)).name}.`;
  ask({ title: "New key", content, verb: "Create", submit, onDone: () => showSecret(created) });
}

function create({ team, models, requests, tokens }) {
  const names = models.value.match(/[^\s,]+/g);
  if (models.value.trim() && !names) throw new Error("Name the key's models, or leave the field empty for all.");
  return change("POST", "v1/keys", {
    name: team.value.trim(),
    models: names,
    requests_per_minute: requests.valueAsNumber || null,
    tokens_per_minute: tokens.valueAsNumber || null,
  });
}

function showSecret({ name, key: secret, warning }) {
  const shown = html("input", { class: "code", value: secret, readonly: true });
  const copy = navigator.clipboard && html("button", { type: "button" }, "Copy"); // it needs HTTPS or localhost
  shown.addEventListener("focus", () => shown.select());
  copy?.addEventListener("click", () =>
    navigator.clipboard.writeText(secret).then(
      () => update(copy, "Copied"),
      () => shown.focus(),
    ),
  );
  const advice = paragraph("Copy it now. The server keeps only its hash, so it cannot be shown again.");
  ask({
    title: `The key of ${name}`,
    content: [advice, field("Secret", shown), copy, warning && notice("warning", warning)],
  });
}

const revoke = (name, query) => change("DELETE", withQuery(`v1/keys/${encodeURIComponent(name)}`, query));

onAction(byId("admin-keys"), {
  create: askForNewKey,
  revoke: ({ name, etag }) =>
    ask({
      title: `Revoke the key of ${name}?`,
      content: paragraph(
        "Its requests are refused at once, and its open requests and batches end. This cannot be undone.",
      ),
      verb: "Revoke",
      isDangerous: true,
      submit: async () => outcome(`Revoked the key ${name}.`, await revoke(name, { etag })),
    }),
  delete: ({ name, etag }) =>
    ask({
      title: `Delete the key of ${name}?`,
      content: paragraph(
        keys.length > 1
          ? "It leaves this list. Its usage is kept."
          : "It is the last key. Unless ROUNDHOUSE_API_KEY is set, a server on loopback or with allow_anonymous will then answer requests without a key.",
      ),
      verb: "Delete",
      isDangerous: true,
      submit: async () => outcome(`Deleted the key ${name}.`, await revoke(name, { etag, purge: true })),
    }),
});
