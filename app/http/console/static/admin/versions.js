// The Versions page: each adapter's and router's versions, to promote, roll back, try as a canary and delete.

import { change, read, withQuery } from "../api.js";
import { chooseModels } from "../chat/picker.js";
import { byId, html, onAction, update } from "../dom.js";
import { actionButton, counted, field, moment, notice, size, table, tag } from "../widgets.js";
import { ask, outcome, paragraph } from "./dialog.js";
import { editSplit } from "./split.js";
import { askForUpload } from "./upload.js";

const PAGE = 20;
const CANARY_WEIGHTS = [90, 10];
const LIST = new Intl.ListFormat("en");

const filter = byId("version-filter");
let entries = []; // each with its `kind`
let aliases = [];
let snapshot;
let limit = PAGE;

export const load = () => Promise.all(["adapters", "routers", "aliases"].map((path) => read(`v1/${path}`)));

export function draw([adapters, routers, allAliases], latest) {
  const ofKind = (kind, { data }) => data.map((entry) => ({ ...entry, kind }));
  const all = [...ofKind("adapter", adapters), ...ofKind("router", routers)];
  const isPushed = ({ versions }) => versions.some(({ version }) => version > 0);
  [entries, aliases, snapshot] = [all.sort((a, b) => isPushed(b) - isPushed(a)), allAliases.data, latest];
  drawCards();
}

function drawCards() {
  filter.hidden = entries.length <= 5;
  const sought = filter.hidden ? "" : filter.value.trim().toLowerCase();
  const found = entries.filter(
    ({ name, versions }) =>
      name.toLowerCase().includes(sought) ||
      (sought.length >= 6 && versions.some(({ fingerprint }) => fingerprint?.includes(sought))),
  );
  const absence = sought
    ? "Nothing has such a name or fingerprint."
    : "There are no adapters or routers yet. Upload an adapter to begin.";
  byId("more-versions").hidden = found.length <= limit;
  update(
    byId("version-cards"),
    found.slice(0, limit).map(card),
    found.length === 0 && html("p", { class: "card empty" }, absence),
  );
}

function card(entry) {
  const { name, kind, base_model: base, previous, versions } = entry;
  const button = (text, action, style) => actionButton(text, { action, name }, { style });
  const rows = versions.toSorted((a, b) => b.version - a.version).map((version) => row(entry, version));
  return html(
    "article",
    { class: "card entry", "aria-label": name },
    html(
      "header",
      { class: "row" },
      html("h2", {}, name),
      html("span", { class: "muted lead" }, base ? `adapter of ${base}` : kind),
      html(
        "div",
        { class: "row" },
        button("New version", "upload"),
        previous !== null && button(`Roll back to ${versionName(previous)}`, "rollBack"),
        versions.length > 2 && button("Prune", "prune", "quiet"),
        kind === "adapter" && versions.every(({ version }) => version > 0) && button("Remove", "remove", "quiet"),
      ),
    ),
    table(["Version", "Uploaded", "Size", "Fingerprint", ""], rows),
  );
}

function row({ name, kind, current }, { version, created, bytes, fingerprint, used_by: users }) {
  const button = (text, action, style) =>
    actionButton(text, { action, name, version }, { style, label: `${text}: ${versionName(version)}` });
  return [
    [
      version === 0 ? "Original" : `Version ${version}`,
      version === current && tag("current"),
      users.length > 0 && html("p", { class: "muted users" }, `In ${listed(users)}`),
    ],
    created && moment(created),
    bytes && size(bytes),
    fingerprint && html("span", { class: "code" }, fingerprint),
    version !== current && [
      button("Make current", "promote"),
      kind === "adapter" && current !== null && [button("Compare", "compare"), button("Canary", "canary")],
      version > 0 && button("Delete", "delete", "quiet"),
    ],
  ];
}

const versionName = (version) => (Number(version) === 0 ? "the original" : `version ${version}`);

/** The path of a change, with the etag that makes the server refuse it if the entry has changed. */
const pathOf = ({ kind, name, etag }, action = "") =>
  withQuery(`v1/${kind}s/${encodeURIComponent(name)}${action}`, { etag });

/** The model names of an adapter's current version and of another. */
const rivals = ({ name, current }, version) => [current, version].map((number) => `${name}@${number}`);

const usersOf = ({ versions }, version) => versions.find((each) => each.version === version)?.used_by ?? [];

const listed = (users) => LIST.format(users.map(({ kind, name }) => `the ${kind} ${name}`));

/** An alias that names the current version would go on serving it, so going back moves it by default. */
function askToSwitch(entry, version, verb, action) {
  const { name, current } = entry;
  const replaced = current === null ? "" : ` in place of ${versionName(current)}, which is kept`;
  const users = usersOf(entry, current);
  const pinned = users.filter(({ kind }) => kind === "alias");
  const move = html("input", { type: "checkbox", checked: action === "rollback" || version < current });
  const remaining = html("div", { class: "stack" });
  const showRemaining = () => {
    const rest = users.filter((user) => !(move.checked && pinned.includes(user)));
    const warning = `Requests through ${listed(rest)} will still get ${versionName(current)}.`;
    update(remaining, rest.length > 0 && notice("warning", warning));
  };
  move.addEventListener("change", showRemaining);
  showRemaining();
  const offer = `Also replace ${versionName(current)} in ${listed(pinned)}`;
  ask({
    title: `Serve ${versionName(version)} of ${name}?`,
    content: [
      paragraph(`New requests for ${name} will get it${replaced}.`),
      pinned.length > 0 && html("label", { class: "check" }, move, offer),
      remaining,
    ],
    verb,
    async submit() {
      const body = { version: action === "rollback" ? null : version, move_aliases: move.checked };
      const reply = await change("POST", pathOf(entry, `/${action}`), body);
      return outcome(`${name} now serves ${versionName(reply.current)}.`, reply);
    },
  });
}

async function prune(entry, body) {
  const reply = await change("POST", pathOf(entry, "/prune"), body);
  return outcome(`Deleted ${counted(reply.pruned.length, "version")} of ${entry.name}.`, reply);
}

/** Gives a handler the entry as it was at the click, so that later polls do not affect its dialog. */
const withEntry = (handler) => (data) => handler(entries.find(({ name }) => name === data.name), Number(data.version));

onAction(byId("admin-versions"), {
  upload: withEntry((entry) => askForUpload(entries, snapshot, entry)),
  rollBack: withEntry((entry) => askToSwitch(entry, entry.previous, "Roll back", "rollback")),
  promote: withEntry((entry, version) => askToSwitch(entry, version, "Make current", "promote")),
  compare: withEntry((entry, version) => {
    chooseModels(rivals(entry, version));
    location.hash = "chat";
  }),
  canary: withEntry((entry, version) => {
    const weights = rivals(entry, version).map((model, index) => [model, CANARY_WEIGHTS[index]]);
    editSplit({ name: `${entry.name}-canary`, isNew: true, weights }, aliases, snapshot);
  }),
  delete: withEntry((entry, version) =>
    ask({
      title: `Delete version ${version} of ${entry.name}?`,
      content: paragraph("Its files are deleted from the server. This cannot be undone."),
      verb: "Delete",
      isDangerous: true,
      submit: () => prune(entry, { versions: [version] }),
    }),
  ),
  prune: withEntry((entry) =>
    ask({
      title: `Delete the old versions of ${entry.name}?`,
      content: [
        field(
          "Newest versions to keep",
          html("input", { name: "keep", type: "number", min: 0, value: 3, required: true }),
        ),
        paragraph("The current version stays too, as do the one that a rollback goes to and any that is in use."),
      ],
      verb: "Prune",
      isDangerous: true,
      submit: ({ keep }) => prune(entry, { keep: keep.valueAsNumber }),
    }),
  ),
  remove: withEntry((entry) =>
    ask({
      title: `Remove ${entry.name}?`,
      content: paragraph("All its versions are deleted, and requests for it will fail. This cannot be undone."),
      verb: "Remove",
      isDangerous: true,
      submit: async () => outcome(`Removed ${entry.name}.`, await change("DELETE", pathOf(entry))),
    }),
  ),
  more() {
    limit += 4 * PAGE;
    drawCards();
  },
});
filter.addEventListener("input", () => {
  limit = PAGE;
  drawCards();
});
