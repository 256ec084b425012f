// Polls the server, one request at a time, for as long as somebody can see the page.

import { get } from "./api.js";
import { Throughput } from "./throughput.js";

const PERIOD_MS = 2000; // as often as the server's own picture changes

/** Yields `{snapshot}` or `{error}` for ever. A snapshot is `/status`, plus `names` and `throughput`. */
export async function* watch() {
  const throughput = new Throughput();
  for (;;) {
    try {
      const status = await (await get("status")).json();
      throughput.record(await metrics());
      yield { snapshot: { ...status, names: namesIn(status), throughput } };
    } catch (error) {
      throughput.interrupt();
      yield { error };
    }
    await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
    while (document.hidden) {
      throughput.interrupt();
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
  }
}

/** The metrics, or null if the registry is restarting. The rest of the page works without them. */
const metrics = () =>
  get("metrics")
    .then((response) => response.text())
    .catch(() => null);

/** An encoder's adapter may be of another kind than its base, and never has its routes. */
function asAdapter(base, name) {
  const { kind = base.kind } = base.adapter_states[name] ?? {};
  return base.kind === "generator" ? base : { ...base, kind, routing: null };
}

/** Every name that a request may give, with the model behind it: for an alias, its first target's. */
function namesIn({ models, aliases, allowed_models: allowed }) {
  const names = new Map(Object.entries(models));
  for (const [alias, targets] of Object.entries(aliases)) {
    const [target] = Object.keys(targets)[0].split("@"); // without a version
    const isBase = (model) => Object.hasOwn(model.adapters, target);
    const base = Object.values(models).find(isBase);
    const model = names.get(target) ?? (base && asAdapter(base, target));
    names.set(alias, model ?? { kind: "generator" }); // a team's key may not see what is behind its alias
  }
  for (const model of Object.values(models)) {
    for (const adapter of Object.keys(model.adapters)) names.set(adapter, asAdapter(model, adapter));
  }
  return allowed ? new Map([...names].filter(([name]) => allowed.includes(name))) : names;
}
