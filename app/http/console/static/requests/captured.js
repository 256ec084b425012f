// The captured chats, to rate, correct, delete and export as training examples.
//
// The list changes only when the user asks, because a click on a row that had just moved would rate the wrong one.

import { ask, paragraph, report } from "../admin/dialog.js";
import { change, download, read, withQuery } from "../api.js";
import { announce, byId, html, onAction, update } from "../dom.js";
import { Feed } from "../feed.js";
import { actionButton, dotted, field, moment, tag } from "../widgets.js";

const ROUTE = "v1/chat/completions";
const PAGE = 25;

const options = byId("captured-options");
const { model, reviewed } = options.elements;
const reportFailure = ({ message }) => report(message, "error");
const feed = new Feed(
  () => fetchPage(),
  (page) => showPage([], page),
  (error) => error.status && reportFailure(error),
);
let chats = [];

/** While the list is empty, each poll looks for chats. */
export function poll() {
  if (chats.length === 0) feed.poll();
}

const query = () => ({ model: model.value.trim(), reviewed: reviewed.value });

const fetchPage = (after) => read(withQuery(ROUTE, { ...query(), order: "desc", limit: PAGE, after }));

function showPage(earlier, { data, has_more: hasMore }) {
  chats = [...earlier, ...data];
  byId("more-captured").hidden = !hasMore;
  drawList();
}

function drawList() {
  const absence = "No such chat is kept. Send store: true with a request, or set capture: true on a model.";
  update(byId("captured-list"), chats.map(item), chats.length === 0 && html("li", { class: "card empty" }, absence));
}

const callText = ({ function: { name, arguments: given } }) => `${name}(${given})`;

const textOf = ({ content, tool_calls: calls = [] }) => [content, ...calls.map(callText)].filter(Boolean).join("\n");

function item({ id, created, model: name, version, preview, choices: [first], feedback }) {
  const chip = (text, rating) => {
    const button = actionButton(text, { action: "rate", id, rating }, { style: "chip" });
    button.ariaPressed = String(rating === feedback?.rating);
    return button;
  };
  const correction = feedback?.correction;
  return html(
    "li",
    { class: "card stack decision" },
    html("p", { class: "text" }, preview),
    html(correction ? "del" : "p", { class: "text answer" }, textOf(first.message)),
    correction && html("ins", { class: "text answer" }, textOf(correction)),
    html(
      "div",
      { class: "row" },
      first.finish_reason === "length" && tag("cut off", "warning"),
      html("span", { class: "muted grow" }, dotted(name, version != null && `version ${version}`, moment(created))),
      chip("Good", "good"),
      chip("Bad", "bad"),
      actionButton("Correct…", { action: "correct", id }, { style: "quiet" }),
      actionButton("Delete…", { action: "remove", id }, { style: "quiet" }),
    ),
  );
}

const chatOf = (id) => chats.find((chat) => chat.id === id);

/** Changes a part of a chat's feedback, and keeps the rest. */
async function review(chat, part) {
  chat.feedback = (await change("POST", `${ROUTE}/${chat.id}/feedback`, { ...chat.feedback, ...part })).feedback;
  drawList();
  return "The feedback is saved.";
}

async function askForCorrection(chat) {
  const { data: messages } = await read(withQuery(`${ROUTE}/${chat.id}/messages`, { order: "desc", limit: 50 }));
  const turns = messages.reverse().map((message) => `${message.role}: ${textOf(message)}`);
  const answer = (chat.feedback?.correction ?? chat.choices[0].message).content ?? "";
  ask({
    title: "The right answer",
    content: [
      html("p", { class: "text" }, turns.join("\n\n")),
      field("Leave it empty to remove a correction", html("textarea", { name: "answer", rows: 6 }, answer)),
    ],
    verb: "Save",
    isWide: true,
    submit: ({ answer }) => review(chat, { correction: answer.value.trim() ? answer.value : null }),
  });
}

onAction(byId("requests-captured"), {
  rate({ id, rating }) {
    const chat = chatOf(id);
    review(chat, { rating: chat.feedback?.rating === rating ? null : rating }).then(announce, reportFailure);
  },
  correct: ({ id }) => askForCorrection(chatOf(id)).catch(reportFailure),
  remove: ({ id }) =>
    ask({
      title: "Delete this chat?",
      content: paragraph("Its feedback is deleted too."),
      verb: "Delete",
      isDangerous: true,
      async submit() {
        await change("DELETE", `${ROUTE}/${id}`);
        chats = chats.filter((chat) => chat.id !== id);
        drawList();
        return "The chat is deleted.";
      },
    }),
  reload: () => feed.reload(),
  async more() {
    const last = chats.at(-1);
    const page = await fetchPage(last?.id).catch(reportFailure);
    if (page && last === chats.at(-1)) showPage(chats, page);
  },
  export() {
    const chosen = query();
    if (!chosen.model) {
      model.focus();
      return report("Name the model whose chats to export.", "error");
    }
    const filename = `${chosen.model.replace(/\W/g, "-")}-examples.jsonl`;
    download(withQuery(`${ROUTE}/export`, chosen), filename).then(
      (bytes) => report(bytes ? `Saved ${filename}, for roundhouse train-adapter.` : "There is no chat to export."),
      reportFailure,
    );
  },
});
options.addEventListener("input", () => feed.reload());
options.addEventListener("submit", (event) => event.preventDefault());
