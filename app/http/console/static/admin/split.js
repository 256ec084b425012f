// The dialog that creates an alias, or changes how it splits its requests.

import { change } from "../api.js";
import { html, update } from "../dom.js";
import { field, notice, percent } from "../widgets.js";
import { ask } from "./dialog.js";

/** `weights` is a list of `[model, weight]`. */
export function editSplit({ name, isNew, weights }, { names, aliases }) {
  const nameField = html("input", { value: name, required: true, autocomplete: "off", autocapitalize: "none" });
  const taken = notice("warning", "An alias with this name exists. Saving replaces its split.");
  const showTaken = () => (taken.hidden = !Object.hasOwn(aliases, nameField.value.trim()));
  const rows = html("div", { class: "stack" }, weights.map(targetRow));
  const add = html("button", { type: "button", class: "small" }, "Add a model");
  const models = [...names.keys()].filter((each) => !Object.hasOwn(aliases, each));

  function showShares() {
    const total = targetsIn(rows).reduce((sum, [, weight]) => sum + weight, 0);
    for (const row of rows.children) {
      const [model, weight] = targetOf(row);
      update(row.querySelector("output"), percent(model && weight > 0 ? weight / total : 0));
    }
  }

  async function submit() {
    const [alias, targets] = [nameField.value.trim(), targetsIn(rows)];
    if (targets.length === 0) throw new Error("Give at least one model a weight above 0.");
    if (new Map(targets).size < targets.length) throw new Error("Name each model only once.");
    await setSplit(alias, Object.fromEntries(targets));
    return `Saved ${alias}. Requests for that name follow its split.`;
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
    isNew && [field("Name", nameField), taken],
    rows,
    html(
      "datalist",
      { id: "target-suggestions" },
      models.map((value) => html("option", { value })),
    ),
    add,
    html("p", { class: "muted" }, "NAME@2 is version 2 of an adapter. A weight of 0 takes a model out."),
  ];
  const onDone = () => (location.hash = "admin/aliases");
  ask({ title: isNew ? "New alias" : `The split of ${name}`, content, verb: "Save", submit, onDone });
}

export const aliasPath = (name) => `v1/aliases/${encodeURIComponent(name)}`;

export const setSplit = (name, targets) => change("PUT", aliasPath(name), { targets });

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
