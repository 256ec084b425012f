// The small pieces that several pages show.

import { html } from "./dom.js";

const NBSP = "\u00a0";
const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const figure = (value) => (value == null ? "–" : THREE_DIGITS.format(value));

export const percent = (share) => `${figure(Math.round(1000 * share) / 10)}%`;

export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)}${NBSP}ms` : `${figure(ms / 1000)}${NBSP}s`);

export const counted = (count, noun) => `${count.toLocaleString("en")}${NBSP}${noun}${count === 1 ? "" : "s"}`;

export const dotted = (...parts) => parts.filter(Boolean).join(`${NBSP}· `);

/** The empty label is a router's "none of these". */
export const labelName = (label) => label || "none of these";

export const stateBadge = (state) => html("span", { class: "state", "data-state": state }, state);

export const notice = (level, text) => html("p", { class: `notice ${level}` }, text);
