// The frame around the pages: which one is shown, and whether the server is there.

import * as admin from "./admin/page.js";
import * as chat from "./chat/page.js";
import { byId, update } from "./dom.js";
import * as encoders from "./encoders/page.js";
import { currentKey, forgetKey } from "./key.js";
import * as models from "./models/page.js";
import { watch } from "./monitor.js";
import * as requests from "./requests/page.js";
import { forgetAll } from "./storage.js";
import * as usage from "./usage/page.js";

const links = [...document.querySelectorAll('.masthead a[href^="#"]')];
let latest = null; // snapshot

function navigate() {
  const current = links.find((link) => link.hash === location.hash.split("/")[0]) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    byId(link.hash.slice(1)).hidden = link !== current;
  }
  document.title = `${current.textContent} · Roundhouse`;
  document.querySelector("main").scrollTop = 0;
  admin.navigate();
  // These ask the server only while they are shown.
  if (latest) [models, requests, usage, admin].forEach((page) => page.show(latest));
}

function showConnection(error, stopping) {
  const state = error ? "offline" : stopping ? "stopping" : "live";
  byId("connection").textContent = byId("connection").dataset.state = document.body.dataset.connection = state;
  byId("stopping").hidden = state !== "stopping";
  byId("lost").hidden = !error;
  update(byId("lost"), error && `${error.message} What you see may be out of date. Trying again…`);
  byId("forget-key").hidden = !currentKey();
}

/** Ignores the second click of a double click. It would undo a toggle, or press the Stop button that replaces Send. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

byId("forget-key").addEventListener("click", () => {
  forgetKey();
  forgetAll();
  chat.forget();
  location.reload();
});
addEventListener("click", ignoreSecondClick, { capture: true });
addEventListener("hashchange", navigate);
navigate();

for await (const { snapshot, error } of watch()) {
  showConnection(error, snapshot?.stopping);
  latest = snapshot ?? latest;
  if (snapshot) [models, chat, encoders, requests, usage, admin].forEach((page) => page.show(snapshot));
}
