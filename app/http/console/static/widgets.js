// The small pieces that several pages show.

import { html } from "./dom.js";

const NBSP = "\u00a0";
const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const DATE = new Intl.DateTimeFormat("en", { dateStyle: "medium" });
const DAY_AND_TIME = new Intl.DateTimeFormat("en", {
  month: "short",
  day: "numeric",
  hour: "numeric",
  minute: "numeric",
  hourCycle: "h23",
});

export const whole = (count) => count.toLocaleString("en");

/** In the browser's time zone. A time in another year is given by its date. */
export function moment(unixSeconds) {
  const date = new Date(1000 * unixSeconds);
  return (date.getFullYear() === new Date().getFullYear() ? DAY_AND_TIME : DATE).format(date);
}

export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${figure(bytes / 1024 ** power)}${NBSP}${["B", "KiB", "MiB", "GiB"][power]}`;
}

export const figure = (value) => (value == null ? "–" : THREE_DIGITS.format(value));

export const percent = (share) => `${figure(Math.round(1000 * share) / 10)}%`;

export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)}${NBSP}ms` : `${figure(ms / 1000)}${NBSP}s`);

export const counted = (count, noun) => `${whole(count)}${NBSP}${noun}${count === 1 ? "" : "s"}`;

export const dotted = (...parts) => parts.filter(Boolean).join(`${NBSP}· `);

/** The empty label is a router's "none of these". */
export const labelName = (label) => label || "none of these";

export const stateBadge = (state) => html("span", { class: "state", "data-state": state }, state);

export const notice = (level, text) => html("p", { class: `notice ${level}` }, text);

export const tag = (text, tone = "") => html("span", { class: `tag ${tone}` }, text);

export const field = (label, control) => html("label", {}, label, control);

/** A button for `onAction`. `data` becomes its dataset, and `label` tells it from its like in other rows. */
export function actionButton(text, data, { style = "", label } = {}) {
  const button = html("button", { type: "button", class: `small ${style}`, "aria-label": label }, text);
  Object.assign(button.dataset, data);
  return button;
}

/** The colour of a chart's series, to put before its name. */
export const swatch = (series) => html("span", { class: "swatch", "data-series": series });

/** A table whose rows are headed by their first cell. On a phone, each row becomes a block of labelled values. */
export function table(headings, rows, firstNumber = Infinity) {
  const style = (column) => (!headings[column] ? "actions" : column >= firstNumber && "number");
  const heading = (text, column) =>
    html("th", { class: style(column) }, text || html("span", { class: "unseen" }, "Actions"));
  const cell = (content, column) =>
    column === 0
      ? html("th", { scope: "row" }, content)
      : html("td", { class: style(column), "data-heading": headings[column] || null }, content);
  return html(
    "div",
    { class: "table folding" },
    html(
      "table",
      {},
      html("thead", {}, html("tr", {}, headings.map(heading))),
      html(
        "tbody",
        {},
        rows.map((row) => html("tr", {}, row.map(cell))),
      ),
    ),
  );
}
