// The dialog that creates an alias, or changes how it splits its requests.

import { change, withQuery } from "../api.js";
import { html, update } from "../dom.js";
import { field, notice, percent } from "../widgets.js";
import { ask, outcome, paragraph } from "./dialog.js";

const WHO_IS_SPLIT =
  "Only clients that ask for the alias by its name are split. Those that ask for a model still get that model. " +
  "A key that is limited to some models cannot use the alias unless it is among them.";

/** `weights` is a list of `[model, weight]`. `aliases` are those that `v1/aliases` listed. */
export function editSplit({ name, isNew, weights }, aliases, { names }) {
  const etags = new Map(aliases.map((alias) => [alias.name, alias.etag]));
  const nameField = html("input", { value: name, required: true, autocomplete: "off", autocapitalize: "none" });
  const taken = notice("warning", "An alias with this name exists. Saving replaces its split.");
  const showTaken = () => (taken.hidden = !etags.has(nameField.value.trim()));
  const rows = html("div", { class: "stack" }, weights.map(targetRow));
  const add = html("button", { type: "button", class: "small" }, "Add a model");
  const mix = html("input", { type: "checkbox" });
  const mixField = html("label", { class: "check" }, mix, "Allow embedders whose vectors cannot be compared");
  const models = [...names.keys()].filter((each) => !etags.has(each));

  function showShares() {
    const total = targetsIn(rows).reduce((sum, [, weight]) => sum + weight, 0);
    mixField.hidden = targetsIn(rows).filter(([model]) => names.get(model.split("@")[0])?.kind === "embedder").length < 2;
    for (const row of rows.children) {
      const [model, weight] = targetOf(row);
      update(row.querySelector("output"), percent(model && weight > 0 ? weight / total : 0));
    }
  }

  async function submit() {
    const [alias, targets] = [nameField.value.trim(), targetsIn(rows)];
    if (targets.length === 0) throw new Error("Give at least one model a weight above 0.");
    if (new Map(targets).size < targets.length) throw new Error("Name each model only once.");
    const reply = await changeAlias(alias, etags.get(alias) ?? "absent", Object.fromEntries(targets), mix.checked);
    return outcome(`Saved ${alias}. Requests for that name follow its split.`, reply);
  }

  rows.addEventListener("input", showShares);
  add.addEventListener("click", () => {
    rows.append(targetRow(["", 10]));
    rows.lastChild.querySelector("input").focus();
    showShares();
  });
  nameField.addEventListener("input", showTaken);
  showTaken();
  showShares();
  const content = [
    isNew && [paragraph(WHO_IS_SPLIT), field("Name", nameField), taken],
    rows,
    html(
      "datalist",
      { id: "target-suggestions" },
      models.map((value) => html("option", { value })),
    ),
    add,
    mixField,
    html("p", { class: "muted" }, "NAME@2 is version 2 of an adapter. A weight of 0 takes a model out."),
  ];
  const onDone = () => (location.hash = "admin/aliases");
  ask({ title: isNew ? "New alias" : `The split of ${name}`, content, verb: "Save", submit, onDone });
}

/** Sets an alias, or without `targets` removes it, unless it has changed since it had `etag`. */
export function changeAlias(name, etag, targets, mixes = false) {
  const path = withQuery(`v1/aliases/${encodeURIComponent(name)}`, { etag });
  return targets ? change("PUT", path, { targets, mix_vector_spaces: mixes }) : change("DELETE", path);
}

const targetRow = ([model, weight]) =>
  html(
    "div",
    { class: "target" },
    field(
      "Model",
      html("input", { value: model, list: "target-suggestions", autocomplete: "off", autocapitalize: "none" }),
    ),
    field("Weight", html("input", { type: "number", min: 0, step: "any", value: weight })),
    html("output", { class: "number" }),
  );

function targetOf(row) {
  const [model, weight] = row.querySelectorAll("input");
  return [model.value.trim(), weight.valueAsNumber];
}

const targetsIn = (rows) => [...rows.children].map(targetOf).filter(([model, weight]) => model && weight > 0);
