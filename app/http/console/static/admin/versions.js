// The Versions page: each adapter's and router's versions, to promote, roll back, try as a canary and delete.

import { change, read } from "../api.js";
import { byId, html, onAction, update } from "../dom.js";
import { actionButton, counted, field, moment, size, table, tag } from "../widgets.js";
import { ask, paragraph } from "./dialog.js";
import { editSplit } from "./split.js";
import { askForUpload } from "./upload.js";

const PAGE = 20;

const filter = byId("version-filter");
let entries = []; // each with its `kind`
let snapshot;
let limit = PAGE;

export async function load() {
  const listed = async (kind) => (await read(`v1/${kind}s`)).data.map((entry) => ({ ...entry, kind }));
  return (await Promise.all(["adapter", "router"].map(listed))).flat();
}

export function draw(data, latest) {
  const isPushed = ({ versions }) => versions.some(({ version }) => version > 0);
  [entries, snapshot] = [data.toSorted((a, b) => isPushed(b) - isPushed(a)), latest];
  drawCards();
}

function drawCards() {
  filter.hidden = entries.length <= 5;
  const sought = filter.hidden ? "" : filter.value.trim().toLowerCase();
  const found = entries.filter(({ name }) => name.toLowerCase().includes(sought));
  const absence = sought
    ? "Nothing has such a name."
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
    table(["Version", "Uploaded", "Size", "Digest", ""], rows),
  );
}

function row({ name, kind, current }, { version, created, bytes, digest }) {
  const button = (text, action, style) =>
    actionButton(text, { action, name, version }, { style, label: `${text}: ${versionName(version)}` });
  return [
    [version === 0 ? "Original" : `Version ${version}`, version === current && tag("current")],
    created && moment(created),
    bytes && size(bytes),
    digest && html("span", { class: "code", title: digest }, digest.slice(0, 10)),
    version !== current && [
      button("Make current", "promote"),
      kind === "adapter" && current !== null && button("Canary", "canary"),
      version > 0 && button("Delete", "delete", "quiet"),
    ],
  ];
}

const versionName = (version) => (Number(version) === 0 ? "the original" : `version ${version}`);

const entryOf = (name) => entries.find((entry) => entry.name === name);

const pathOf = (name) => `v1/${entryOf(name).kind}s/${encodeURIComponent(name)}`;

function askToSwitch(name, version, verb, request) {
  const { current } = entryOf(name);
  const replaced = current === null ? "" : ` in place of ${versionName(current)}, which is kept`;
  ask({
    title: `Serve ${versionName(version)} of ${name}?`,
    content: paragraph(`New requests for ${name} will get it${replaced}.`),
    verb,
    submit: async () => `${name} now serves ${versionName((await request()).current)}.`,
  });
}

async function prune(name, body) {
  const { pruned } = await change("POST", `${pathOf(name)}/prune`, body);
  return `Deleted ${counted(pruned.length, "version")} of ${name}.`;
}

onAction(byId("admin-versions"), {
  upload: ({ name }) => askForUpload(entries, snapshot, entryOf(name)),
  rollBack: ({ name }) =>
    askToSwitch(name, entryOf(name).previous, "Roll back", () => change("POST", `${pathOf(name)}/rollback`, {})),
  promote: ({ name, version }) =>
    askToSwitch(name, version, "Make current", () =>
      change("POST", `${pathOf(name)}/promote`, { version: Number(version) }),
    ),
  canary({ name, version }) {
    const { versions, current } = entryOf(name);
    const modelOf = (number) => versions.find((each) => each.version === Number(number)).model;
    editSplit(
      {
        name: `${name}-canary`,
        isNew: true,
        weights: [
          [modelOf(current), 90],
          [modelOf(version), 10],
        ],
      },
      snapshot,
    );
  },
  delete: ({ name, version }) =>
    ask({
      title: `Delete version ${version} of ${name}?`,
      content: paragraph("Its files are deleted from the server. This cannot be undone."),
      verb: "Delete",
      isDangerous: true,
      submit: () => prune(name, { versions: [Number(version)] }),
    }),
  prune: ({ name }) =>
    ask({
      title: `Delete the old versions of ${name}?`,
      content: [
        field(
          "Newest versions to keep",
          html("input", { name: "keep", type: "number", min: 0, value: 3, required: true }),
        ),
        paragraph("The current version stays too, as does any that an alias or a route uses."),
      ],
      verb: "Prune",
      isDangerous: true,
      submit: ({ keep }) => prune(name, { keep: keep.valueAsNumber }),
    }),
  remove: ({ name }) =>
    ask({
      title: `Remove ${name}?`,
      content: paragraph("All its versions are deleted, and requests for it will fail. This cannot be undone."),
      verb: "Remove",
      isDangerous: true,
      submit: () => change("DELETE", pathOf(name)).then(() => `Removed ${name}.`),
    }),
  more() {
    limit += 4 * PAGE;
    drawCards();
  },
});
filter.addEventListener("input", () => {
  limit = PAGE;
  drawCards();
});
