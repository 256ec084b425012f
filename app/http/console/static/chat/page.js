// The Chat page: one prompt goes to every chosen model, and their replies stand side by side.

import { announce, byId, html } from "../dom.js";
import { load, save } from "../storage.js";
import { attached, setAttached, thumbnail } from "./attachments.js";
import { ReplyCard } from "./card.js";
import { contextOf, messagesFor } from "./history.js";
import { chosenModels, offerModels, restoreChoice, savedChoice } from "./picker.js";
import { emptyReply, streamInto } from "./reply.js";
import { readSettings, restoreSettings, savedSettings } from "./settings.js";
import { offerSteering, restoreSteering, savedSteering, steeringFor } from "./steering.js";

const [prompt, send, stop] = ["prompt", "send", "stop"].map(byId);
const running = new Set(); // an AbortController for each reply
const elements = new WeakMap(); // of each turn and column
const offered = Promise.withResolvers(); // by the first status
let turns = []; // `history.js` has their shape

export function show({ names }) {
  const canChat = (model) => ["generator", "remote"].includes(model.kind) || model.routing?.default;
  offerModels([...names.keys()].filter((name) => canChat(names.get(name))));
  offerSteering(names);
  byId("chat").ariaBusy = "false";
  offered.resolve();
}

/** Clears the chat, so that the next user of this tab does not see it. */
export function forget() {
  newChat();
  prompt.value = "";
  setAttached([]);
  restoreSettings();
  restoreSteering();
  keep();
}

/** A message that is sent before the models are known goes out once they are, unless it has been edited since. */
async function startTurn() {
  const text = prompt.value.trim();
  await offered.promise;
  if (!(text || attached().length > 0) || text !== prompt.value.trim() || running.size > 0) return;
  const models = chosenModels();
  prompt.setCustomValidity(models.length > 0 ? "" : "Choose a model first.");
  const settings = prompt.reportValidity() && readSettings();
  if (!settings) return;

  prompt.value = "";
  const turn = { text, images: attached(), columns: models.map((model) => ({ model, replies: [] })) };
  setAttached([]);
  addTurn(turn);
  byId("transcript").scrollTop = 0; // its end, because it is laid out from the bottom
  Promise.all(turn.columns.map((column) => answer(column, settings))).then(() => takeBackIfUnheard(turn));
}

/** A message that was stopped before any model began to answer is put back in the message box. */
function takeBackIfUnheard(turn) {
  const isUnheard = ({ replies: [reply] }) => reply.finish === "stopped" && reply.firstAt === null;
  if (turns.at(-1) !== turn || !turn.columns.every(isUnheard)) return;
  elements.get(turns.pop()).remove();
  prompt.value = [turn.text, prompt.value].filter(Boolean).join("\n\n");
  setAttached([...(turn.images ?? []), ...attached()]);
  keep();
}

function addTurn(turn) {
  turns.push(turn);
  for (const column of turn.columns) {
    elements.set(column, html("div", { class: "column" }));
    column.replies.forEach((reply) => addCard(column, reply));
  }
  const columns = html("div", { class: "columns" }, turn.columns.map((column) => elements.get(column)));
  const asked = html("p", { class: "prompt" }, turn.images?.map(thumbnail), turn.text);
  elements.set(turn, html("div", { class: "turn" }, asked, columns));
  byId("turns").append(elements.get(turn));
}

/** The column is in the last turn. The card's controls are shown only for as long as that holds. */
function addCard(column, reply) {
  const askAgain = (prepare) => (value) => {
    const settings = readSettings();
    if (!settings) return;
    prepare(value);
    prompt.focus();
    answer(column, settings);
  };
  const dropReplies = (count) => {
    column.replies.splice(-count).forEach(() => elements.get(column).lastChild.remove());
  };
  const context = reply === column.replies[0] ? contextOf(turns, column) : {};
  const card = new ReplyCard(column.model, reply, context, {
    retry: askAgain(() => dropReplies(1)),
    startOver: askAgain(() => {
      column.startsOver = true;
      dropReplies(column.replies.length);
    }),
    sendResults: askAgain((results) => {
      reply.results = results;
      card.refresh();
    }),
  });
  elements.get(column).append(card.element);
  return card;
}

async function answer(column, { system, parameters }) {
  const [reply, controller] = [emptyReply(system), new AbortController()];
  column.replies.push(reply);
  const card = addCard(column, reply);
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...messagesFor(turns, column)];
  running.add(controller);
  showButtons();
  const request = { model: column.model, messages, ...parameters, steering: steeringFor(column.model) };
  await streamInto(reply, request, controller.signal, () => card.refresh());
  running.delete(controller);
  showButtons();
  card.refresh();
  announce(`${column.model} ${reply.error ? "failed" : "has finished"}.`);
  keep();
}

function showButtons() {
  const [shown, hidden] = running.size > 0 ? [stop, send] : [send, stop];
  if (document.activeElement === hidden) prompt.focus();
  shown.hidden = false;
  hidden.hidden = true;
}

const stopAll = () => running.forEach((controller) => controller.abort());

function newChat() {
  stopAll();
  turns = [];
  byId("turns").replaceChildren();
  keep();
}

function keep() {
  const rest = { draft: prompt.value, models: savedChoice(), settings: savedSettings(), steering: savedSteering() };
  byId("unsaved").hidden = save("chat", { turns, ...rest });
  if (!byId("unsaved").hidden) save("chat", rest);
}

function restore({ turns: saved = [], draft = "", models, settings, steering }) {
  prompt.value = draft;
  restoreChoice(models);
  restoreSettings(settings);
  restoreSteering(steering);
  for (const turn of saved) {
    for (const { replies } of turn.columns) replies.at(-1).finish ??= "stopped"; // by leaving the page
    addTurn(turn);
  }
  if (turns.length > 0) takeBackIfUnheard(turns.at(-1));
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  startTurn();
});
stop.addEventListener("click", stopAll);
prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  startTurn();
});
addEventListener("keydown", ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing && !byId("chat").hidden) stopAll();
});
byId("new-chat").addEventListener("click", () => {
  newChat();
  prompt.focus();
});
addEventListener("beforeunload", stopAll); // or the streams that the browser cuts would be kept as failures
addEventListener("pagehide", keep);
document.addEventListener("visibilitychange", keep); // a phone may discard a hidden tab without notice
restore(load("chat"));
