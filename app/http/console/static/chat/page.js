// The Chat page: one prompt goes to every chosen model, and their replies stand side by side.

import { announce, byId, html } from "../dom.js";
import { Conversation } from "./conversation.js";
import { chosenModels, offerModels } from "./picker.js";
import { ReplyCard } from "./reply.js";
import { readSettings } from "./settings.js";
import { askForResults } from "./tool-results.js";

const [prompt, send, stop, turns] = ["prompt", "send", "stop", "turns"].map(byId);
const conversations = new Map(); // by model
const running = new Set(); // an AbortController for each reply

export function show({ names }) {
  const canChat = (model) => ["generator", "remote"].includes(model.kind) || model.routing?.default;
  offerModels([...names.keys()].filter((name) => canChat(names.get(name))));
}

function startTurn() {
  const [text, models] = [prompt.value.trim(), chosenModels()];
  if (!text || running.size > 0) return;
  prompt.setCustomValidity(models.length > 0 ? "" : "Choose a model first.");
  const settings = prompt.reportValidity() && readSettings();
  if (!settings) return;

  prompt.value = "";
  turns.querySelectorAll("form").forEach((unanswered) => unanswered.remove());
  const columns = models.map(() => html("div", { class: "column" }));
  turns.append(html("p", { class: "prompt" }, text), html("div", { class: "columns" }, columns));
  byId("transcript").scrollTop = 0; // its end, because it is laid out from the bottom
  models.forEach((model, index) => {
    if (!conversations.has(model)) conversations.set(model, new Conversation(model));
    answer(conversations.get(model), [{ role: "user", content: text }], settings, columns[index]);
  });
}

async function answer(conversation, messages, settings, column) {
  const card = new ReplyCard(conversation.model);
  column.append(card.element);
  const reply = await stoppably((signal) => conversation.ask(messages, settings, signal, (soFar) => card.show(soFar)));
  announce(`${conversation.model} ${reply.error ? "failed" : "has finished"}.`);
  if (reply.finish !== "tool_calls") return;

  const results = await askForResults(reply.calls, card.element);
  prompt.focus();
  await answer(conversation, results, settings, column);
}

async function stoppably(work) {
  const controller = new AbortController();
  running.add(controller);
  showButtons();
  try {
    return await work(controller.signal);
  } finally {
    running.delete(controller);
    showButtons();
  }
}

function showButtons() {
  const [shown, hidden] = running.size > 0 ? [stop, send] : [send, stop];
  if (document.activeElement === hidden) prompt.focus();
  shown.hidden = false;
  hidden.hidden = true;
}

const stopAll = () => running.forEach((controller) => controller.abort());

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  startTurn();
});
prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  startTurn();
});
byId("chat").addEventListener("keydown", (event) => event.key === "Escape" && stopAll());
stop.addEventListener("click", stopAll);
byId("new-chat").addEventListener("click", () => {
  stopAll();
  conversations.clear();
  turns.replaceChildren();
  prompt.focus();
});
