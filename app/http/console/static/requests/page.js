// The Requests page, which shows either the last requests or the captured chats. A team's key gets only its own.

import { byId } from "../dom.js";
import * as captured from "./captured.js";
import * as recent from "./recent.js";

const PAGES = { recent, captured };

export function show() {
  if (byId("requests").hidden) return;
  const current = location.hash === "#requests/captured" ? "captured" : "recent";
  for (const link of byId("request-pages").children) {
    const name = link.hash.split("/")[1];
    link.ariaCurrent = name === current ? "page" : null;
    byId(`requests-${name}`).hidden = name !== current;
  }
  PAGES[current].poll();
}
