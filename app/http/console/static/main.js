// The frame around the pages: which one is shown, and whether the server is there.

import * as chat from "./chat/page.js";
import { byId, update } from "./dom.js";
import * as encoders from "./encoders/page.js";
import { currentKey, forgetKey } from "./key.js";
import * as models from "./models/page.js";
import { watch } from "./monitor.js";

const links = [...document.querySelectorAll('nav a[href^="#"]')];

function navigate() {
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    byId(link.hash.slice(1)).hidden = link !== current;
  }
  document.title = `${current.textContent} · Roundhouse`;
}

function showConnection(error, stopping) {
  const state = error ? "offline" : stopping ? "stopping" : "live";
  byId("connection").textContent = byId("connection").dataset.state = document.body.dataset.connection = state;
  byId("stopping").hidden = state !== "stopping";
  byId("lost").hidden = !error;
  update(byId("lost"), error && `${error.message} What you see may be out of date. Trying again…`);
  byId("forget-key").hidden = !currentKey();
}

byId("forget-key").addEventListener("click", () => {
  forgetKey();
  chat.forget();
  location.reload();
});
addEventListener("hashchange", navigate);
navigate();

for await (const { snapshot, error } of watch()) {
  showConnection(error, snapshot?.stopping);
  if (snapshot) [models, chat, encoders].forEach((page) => page.show(snapshot));
}
