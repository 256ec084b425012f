// Rates, from the counters of /metrics at successive polls.

export const HISTORY = 30; // polls

const COUNTER = /^roundhouse_(generated_tokens|requests)_total\{model="([^"]+)".*\} (\S+)$/gm;

export class Throughput {
  #last = null;
  #rates = []; // for each interval, oldest first: a Map from "family model" to a count a second

  /** `metrics` is Prometheus text, or null if there was none. */
  record(metrics) {
    if (metrics === null) return this.interrupt();
    const [before, now] = [this.#last, { at: performance.now(), totals: totalsIn(metrics) }];
    this.#last = now;
    if (!before) return;
    const seconds = (now.at - before.at) / 1000;
    const rate = (key, total) => Math.max(0, total - (before.totals.get(key) ?? 0)) / seconds; // counters restart
    const rates = new Map([...now.totals].map(([key, total]) => [key, rate(key, total)]));
    this.#rates = [...this.#rates, rates].slice(-HISTORY);
  }

  /** Forgets the last sample, because a mean over a gap in the polls would be mistaken for the current rate. */
  interrupt() {
    this.#last = null;
    this.#rates = [];
  }

  /** The sum over `models`, each with all its versions. */
  history(family, ...models) {
    return this.#rates.map((rates) => models.reduce((sum, model) => sum + (rates.get(`${family} ${model}`) ?? 0), 0));
  }
}

function totalsIn(metrics) {
  const totals = new Map();
  for (const [, family, model, value] of metrics.matchAll(COUNTER)) {
    const key = `${family} ${model.split("@")[0]}`;
    totals.set(key, (totals.get(key) ?? 0) + Number(value));
  }
  return totals;
}
