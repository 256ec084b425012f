// What an admin can do on the Models page: add, edit, remove and restore models.

import { afterEachChange, ask, outcome, paragraph } from "../admin/dialog.js";
import { unlockWith } from "../admin/unlock.js";
import { change, read } from "../api.js";
import { byId, html, onAction, update } from "../dom.js";
import { Feed } from "../feed.js";
import { currentKey } from "../key.js";
import { actionButton, field, notice, table } from "../widgets.js";
import { editModel, modelPath } from "./editor.js";

const feed = new Feed(() => read("v1/config", (askedWith = currentKey())), receive, refuse);
let config = null; // the server's, if this tab has the admin key
let refusedKey = ""; // so that a key which is not the admin's is tried only once
let askedWith;
let redraw;

/** Asks for the config while the page is shown, and calls `onChange` with each reply. */
export function poll(onChange) {
  redraw = onChange;
  if (mayAsk()) feed.poll();
  draw();
}

const mayAsk = () => !byId("models").hidden && currentKey() !== refusedKey;

/** The buttons of a model's card. */
export const buttonsOf = (name) =>
  config &&
  Object.hasOwn(config.models, name) && [
    actionButton("Edit", { action: "edit", name }, { label: `Edit ${name}` }),
    actionButton("Remove", { action: "remove", name }, { style: "quiet", label: `Remove ${name}` }),
  ];

function receive(latest) {
  config = latest;
  draw();
  redraw?.();
}

/** After any other error, the page keeps the config that it has. */
function refuse({ status }) {
  if (status !== 401) return;
  refusedKey = askedWith;
  receive(null);
}

function draw() {
  byId("add-model").hidden = !config;
  byId("unlock-models").hidden = Boolean(config);
  const removed = Object.entries(config?.removed ?? {});
  byId("removed").hidden = removed.length === 0;
  update(byId("removed-list"), table(["Name", "Kind", "Source", ""], removed.map(removedRow)));
}

const removedRow = ([name, { kind, source, base_url: url }]) => [
  name,
  kind,
  html("span", { class: "source" }, source ?? url),
  actionButton("Restore", { action: "restore", name }, { label: `Restore ${name}` }),
];

function edit(options) {
  update(byId("model-failure"));
  editModel({ ...options, onLateFailure: (message) => update(byId("model-failure"), notice("error", message)) });
}

function remove({ name }) {
  const { etag, config: body } = config.models[name];
  const names = body.kind === "remote" ? "it" : "it and its adapters";
  ask({
    title: `Remove ${name}?`,
    content: [
      paragraph(`Its open requests finish, and new requests for ${names} will fail.`),
      paragraph("It stays removed after a restart. A model from the server's config file can be restored here."),
    ],
    verb: "Remove",
    isDangerous: true,
    submit: async () => outcome(`Removed ${name}.`, await change("DELETE", modelPath(name, { etag }))),
  });
}

function unlock() {
  const key = html("input", { type: "password", autocomplete: "current-password", required: true });
  ask({
    title: "Changing models needs the admin key",
    content: field("The server's ROUNDHOUSE_ADMIN_KEY", key),
    verb: "Unlock",
    submit: () => unlockWith(key.value.trim()).then(() => "This tab now uses the admin key."),
  });
}

onAction(byId("models"), {
  unlock,
  remove,
  add: () => edit({ title: "Add a model", verb: "Add", config: { kind: "generator", source: "" } }),
  edit: ({ name }) => edit({ title: `Edit ${name}`, verb: "Apply", name, ...config.models[name] }),
  restore: ({ name }) => edit({ title: `Restore ${name}`, verb: "Restore", name, config: config.removed[name] }),
});
afterEachChange(() => mayAsk() && feed.reload());
