// The frame of the admin pages: which one is shown, and the form that asks for the admin key.
//
// Each page has `load(snapshot)`, which fetches its data, and `draw(data, snapshot)`.

import { byId, update } from "../dom.js";
import { Feed } from "../feed.js";
import { currentKey } from "../key.js";
import { notice } from "../widgets.js";
import * as aliases from "./aliases.js";
import * as decisions from "./decisions.js";
import { afterEachChange } from "./dialog.js";
import * as keys from "./keys.js";
import { isWrongKey, unlockWith } from "./unlock.js";
import * as versions from "./versions.js";

const PAGES = { versions, aliases, keys, decisions };

const unlock = byId("unlock");
const feed = new Feed(async () => PAGES[current].load(snapshot), draw, fail);
let current = null; // the name of the page, if one is shown
let snapshot = null;
let refusedKey = null;

export function navigate() {
  const asked = location.hash.split("/")[1];
  current = byId("admin").hidden ? null : Object.hasOwn(PAGES, asked) ? asked : "versions";
  for (const link of byId("admin-pages").children) link.ariaCurrent = link.hash === `#admin/${current}` ? "page" : null;
  showOnly(null);
  if (current && snapshot && refusedKey !== currentKey()) feed.reload();
}

export function show(latest) {
  snapshot = latest;
  if (current && refusedKey !== currentKey()) feed.poll();
}

function showOnly(shown) {
  for (const name of Object.keys(PAGES)) byId(`admin-${name}`).hidden = name !== shown;
}

function draw(data) {
  if (!current) return;
  update(byId("admin-problem"));
  unlock.hidden = true;
  PAGES[current].draw(data, snapshot);
  showOnly(current);
}

/** An error without a status is a lost server, which the masthead reports. */
function fail(error) {
  const needsKey = isWrongKey(error);
  update(byId("admin-problem"), error.status && !needsKey && notice("error", error.message));
  if (!needsKey) return;
  refusedKey = currentKey();
  showOnly(null);
  unlock.hidden = false;
  unlock.elements.key.focus();
}

unlock.addEventListener("submit", async (event) => {
  event.preventDefault();
  const [key, complaint] = [unlock.elements.key.value.trim(), unlock.querySelector("[role=alert]")];
  update(complaint);
  try {
    await unlockWith(key);
  } catch (error) {
    unlock.elements.key.select();
    return update(complaint, notice("error", error.message));
  }
  unlock.reset();
  refusedKey = null;
  feed.reload();
});
afterEachChange(() => current && feed.reload());
