// Keeps a page's own data fresh, without piling up requests or letting an old reply replace a newer one.

export class Feed {
  #fetch;
  #onData;
  #onError;
  #pending = null;

  constructor(fetch, onData, onError) {
    [this.#fetch, this.#onData, this.#onError] = [fetch, onData, onError];
  }

  /** Does nothing while a request is under way. */
  poll() {
    if (!this.#pending) this.reload();
  }

  /** Discards a request that is under way, as it may be from before a change. */
  async reload() {
    const request = (this.#pending = this.#fetch());
    const [{ status, value, reason }] = await Promise.allSettled([request]);
    if (request !== this.#pending) return;
    this.#pending = null;
    if (status === "fulfilled") this.#onData(value);
    else this.#onError(reason);
  }
}
