// The dialog that adds or changes a model: fields for the common keys, the whole config as text, and a preview.

import { ask, outcome, paragraph } from "../admin/dialog.js";
import { change, withQuery } from "../api.js";
import { html } from "../dom.js";
import { field, notice, table } from "../widgets.js";

const KINDS = ["generator", "embedder", "reranker", "router", "remote"];
const EFFECTS = {
  added: "The model will be loaded, and will serve once it is ready.",
  replaced: "A new version will be loaded. It takes over once it is ready, and if it fails, the old one stays.",
  updated: "This takes effect without reloading the model.",
  unchanged: "Nothing would change.",
};

export const modelPath = (name, query) => withQuery(`v1/models/${encodeURIComponent(name)}`, query);

/** Without an `etag`, it only adds a model. `onLateFailure` gets an error that came after the dialog was closed. */
export function editModel({ title, verb, name = "", config, etag = "absent", onLateFailure }) {
  const input = (attributes) =>
    html("input", { autocomplete: "off", autocapitalize: "none", spellcheck: "false", ...attributes });
  const nameField = input({ name: "model", value: name, required: true, readonly: name !== "" });
  const kind = html("select", {}, KINDS.map((each) => html("option", {}, each)));
  const source = input({ class: "code", autofocus: name !== "" });
  const text = html("textarea", { class: "code", rows: 10, spellcheck: "false" }, format(config));
  const progress = html("div", { class: "stack", role: "status" });
  keepInStep(kind, source, text);

  // The server would keep a model's Ray keys if "deployment" were left out, but the text is the whole config.
  const put = (query) =>
    change("PUT", modelPath(nameField.value.trim(), { etag, ...query }), { deployment: {}, ...parse(text.value) });

  async function submit(_, closing) {
    const model = nameField.value.trim();
    progress.append(notice("hint", "Loading can take minutes. The change goes on if you close this."));
    try {
      const reply = await put({});
      return outcome(reply.action === "unchanged" ? `${model} is unchanged.` : `${model} is serving.`, reply);
    } catch (error) {
      if (closing.aborted) onLateFailure(`${model}: ${error.message}`);
      throw error;
    } finally {
      progress.replaceChildren();
    }
  }

  const content = [
    html("div", { class: "pairs" }, field("Name", nameField), field("Kind", kind)),
    field("Source", source),
    field("The whole config, as JSON", text),
  ];
  const preview = async () => [describe(await put({ dry_run: true })), progress];
  ask({ title, content, verb, preview, submit, isWide: true });
}

const format = (config) => JSON.stringify(config, null, 2);

function parse(text) {
  let config;
  try {
    config = JSON.parse(text);
  } catch (error) {
    throw new Error(`The config is not valid JSON. ${error.message}`);
  }
  if (typeof config !== "object" || config === null || Array.isArray(config)) {
    throw new Error("The config must be a JSON object.");
  }
  return config;
}

/** The text is what is sent. The fields show and edit it, and are disabled while it is not valid JSON. */
function keepInStep(kind, source, text) {
  const sourceKey = (config) => (config.kind === "remote" ? "base_url" : "source");

  function showFields() {
    let config = null;
    try {
      config = parse(text.value);
      [kind.value, source.value] = [config.kind, config[sourceKey(config)] ?? ""];
      source.placeholder = config.kind === "remote" ? "The URL of its API" : "A Hub id, or a path on the server";
    } catch {} // the preview says what is wrong
    kind.disabled = source.disabled = !config;
  }

  function writeText() {
    const config = parse(text.value);
    const { kind: _, [sourceKey(config)]: __, ...rest } = config;
    text.value = format({ kind: kind.value, [sourceKey({ kind: kind.value })]: source.value.trim(), ...rest });
  }

  text.addEventListener("input", showFields);
  source.addEventListener("input", writeText);
  kind.addEventListener("input", () => {
    writeText();
    showFields();
  });
  showFields();
}

function describe({ action, changes }) {
  const shown = (value) =>
    value === null ? html("span", { class: "muted" }, "not set") : html("span", { class: "code" }, JSON.stringify(value));
  const rows = Object.entries(changes).map(([key, values]) => [key, ...values.map(shown)]);
  return [paragraph(EFFECTS[action]), action !== "added" && rows.length > 0 && table(["Key", "Now", "After"], rows)];
}
