// Requests to the API, with the key of this tab.

const LATE_MS = 8000;
const GIVE_UP_MS = 60000;

export const savedKey = () => sessionStorage.getItem("key");
export const saveKey = (key) => sessionStorage.setItem("key", key);
export const forgetKey = () => sessionStorage.removeItem("key");

/** Returns the reply's JSON. An error has a `status` if the server answered. */
async function request(path, options) {
  const headers = { ...options.headers, ...(savedKey() && { Authorization: `Bearer ${savedKey()}` }) };
  const reply = await fetch(`v1/${path}`, { ...options, headers });
  if (reply.ok) return reply.json();
  const body = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(body.error?.message ?? `The server replied with ${reply.status}.`), { status: reply.status });
}

export const post = (path, headers) => request(path, { method: "POST", headers });

/** Reads what one address shows. It calls `onLate` whenever a reply is overdue, and later gives that request up. */
export class Reader {
  #remembered = new Map();
  #onLate;

  constructor(onLate) {
    this.#onLate = onLate;
  }

  async get(path) {
    const timer = setTimeout(this.#onLate, LATE_MS);
    try {
      return await request(path, { signal: AbortSignal.timeout(GIVE_UP_MS) });
    } finally {
      clearTimeout(timer);
    }
  }

  /** Returns what `read` last gave under this name, for as long as `isStillGood(value, ageInMs)` says so. */
  async recall(name, read, isStillGood) {
    const known = this.#remembered.get(name);
    if (known && isStillGood(known.value, Date.now() - known.at)) return known.value;
    const value = await read();
    this.#remembered.set(name, { value, at: Date.now() });
    return value;
  }
}
