// The dialog that uploads a folder, some files or an archive as a new version of an adapter or a router.

import { upload, withQuery } from "../api.js";
import { html, update } from "../dom.js";
import { counted, dotted, field, percent, size } from "../widgets.js";
import { ask, outcome, suggesting } from "./dialog.js";

// Files that are not uploaded. They are most of a trainer's folder, and the server would discard them.
const TRAINING_STATE = /(^|\/)(\.|(optimizer|scheduler|scaler|rng_state|training_args)[^/]*$)/;
const CHECKPOINT = /^checkpoint-[^/]*\//;
const MODEL_CONFIG = /^(adapter_config|router|config)\.json$/;

/** `entries` are the adapters and routers that exist. `entry` is the one to add a version to, if that is known. */
export function askForUpload(entries, { models }, entry) {
  const ofKind = (kind) => Object.keys(models).filter((name) => models[name].kind === kind);
  const bases = ["generator", "embedder", "reranker", "router"].flatMap(ofKind);
  const [name, names] = suggesting(
    { name: "name", required: true, value: entry?.name },
    entries.map((each) => each.name),
  );
  const base = html(
    "select",
    {},
    bases.map((model) => html("option", {}, model)),
  );
  const baseField = field("Base model", base);
  const promote = html("input", { type: "checkbox", checked: true });
  const progress = html("progress", { hidden: true, "aria-label": "Upload" });
  const activity = html("p", { class: "muted" });
  let files = new Map(); // by path
  let isSent = false;

  const existing = () => entries.find((each) => each.name === name.value.trim());
  const showBase = () => (baseField.hidden = Boolean(existing()) || bases.length === 0);
  const onChoice = (chosen) => {
    files = filesToSend(chosen);
    const bytes = [...files.values()].reduce((sum, file) => sum + file.size, 0);
    const origin = chosen[0].webkitRelativePath.split("/")[0] || (chosen.length === 1 && chosen[0].name);
    const skipped = chosen.length - files.size;
    update(
      activity,
      dotted(origin, counted(files.size, "file"), size(bytes), skipped && `${skipped} not needed for serving`),
    );
  };
  const onProgress = (share) => {
    isSent = share === 1;
    if (isSent) progress.removeAttribute("value");
    else progress.value = share;
    update(activity, isSent ? "Loading it on a replica…" : `Uploading, ${percent(share)}`);
  };

  async function submit(_, signal) {
    if (files.size === 0) throw new Error("Choose a folder, its files or an archive first.");
    const form = new FormData();
    files.forEach((file, path) => form.append("files", file, path));
    const route = `v1/${existing()?.kind ?? "adapter"}s/${encodeURIComponent(name.value.trim())}`;
    const path = withQuery(route, { promote: promote.checked, base_model: baseField.hidden ? null : base.value });
    const choice = activity.textContent;
    onProgress(0);
    progress.hidden = false;
    try {
      const reply = await upload(path, form, onProgress, signal);
      const state = reply.version === reply.current ? "now serving" : "stored";
      return outcome(`Version ${reply.version} of ${reply.name} is ${state}.`, reply);
    } catch (error) {
      if (!signal.aborted) throw error;
      throw new Error(
        isSent ? "The files were sent already, so the version may still appear." : "The upload was cancelled.",
      );
    } finally {
      progress.hidden = true;
      update(activity, choice);
    }
  }

  name.addEventListener("input", showBase);
  showBase();
  update(activity, "A model's folder, its files, or a zip, tar or GGUF file.");
  const choosers = [
    chooser("Choose a folder", { webkitdirectory: true }, onChoice),
    chooser("Choose files", { multiple: true }, onChoice),
  ];
  const content = [
    field("Name of the adapter or router", [name, names]),
    baseField,
    html("div", { class: "stack files" }, html("div", { class: "row" }, choosers), activity, progress),
    html("label", { class: "check" }, promote, "Make it the current version"),
  ];
  ask({ title: "Upload a version", content, verb: "Upload", submit });
}

function chooser(text, attributes, onChoice) {
  const input = html("input", { type: "file", hidden: true, ...attributes });
  const button = html("button", { type: "button" }, text);
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    if (input.files.length > 0) onChoice([...input.files]);
    input.value = ""; // so that choosing the same files again fires an event
  });
  return [button, input];
}

/** Checkpoints are sent only from a folder that has no model of its own, so that the server can name them. */
function filesToSend(chosen) {
  const byPath = chosen.map((file) => [file.webkitRelativePath.replace(/^[^/]*\//, "") || file.name, file]);
  const hasModel = byPath.some(([path]) => MODEL_CONFIG.test(path));
  return new Map(byPath.filter(([path]) => !TRAINING_STATE.test(path) && !(hasModel && CHECKPOINT.test(path))));
}
