// The calls to the server. Every failure becomes an Error whose message is fit to show.

import { toJson } from "./snippets.js";

/** A sound server with nothing to say sends a comment every 10 seconds. */
const PATIENCE_SECONDS = 30;

export class Refusal extends Error {
  constructor(status, { message, param }) {
    super(message);
    Object.assign(this, { status, param });
  }
}

export class Server {
  // Relative to the page, so that it also works under a proxy's path prefix.
  url = new URL(".", location.origin + location.pathname).href;
  key = "";

  /** The key as a header holds it, which is a string of bytes. */
  get bearer() {
    return String.fromCharCode(...new TextEncoder().encode(this.key.trim()));
  }

  async get(path, signal) {
    return (await this.#fetch(path, {}, new Watchdog(signal))).json();
  }

  /** Resolves to the answer's events as soon as the server has accepted the request. */
  async stream(path, request, signal) {
    const watchdog = new Watchdog(signal);
    const body = toJson({ ...request, stream: true });
    return events((await this.#fetch(path, { method: "POST", body }, watchdog)).body, watchdog);
  }

  async #fetch(path, options, watchdog) {
    const headers = { "Content-Type": "application/json" };
    if (this.bearer) headers.Authorization = `Bearer ${this.bearer}`;
    const response = await watchdog.wait(
      fetch(this.url + path, { ...options, headers, signal: watchdog.signal }),
      "The server cannot be reached. Is it still running?",
    );
    if (response.ok) return response;
    if (response.status === 401) {
      const message = this.key ? "The server does not accept this API key." : "";
      throw new Refusal(401, { message });
    }
    const body = await response.json().catch(() => null); // a proxy's error page is not JSON
    const bare = { message: `The server answered ${response.status} ${response.statusText}` };
    throw new Refusal(response.status, body?.error?.message ? body.error : bare);
  }
}

/** Ends a call when its caller does, or when the server has been silent for too long. */
class Watchdog {
  #silence = new AbortController();

  constructor(signal) {
    this.signal = AbortSignal.any([this.#silence.signal, ...(signal ? [signal] : [])]);
  }

  async wait(promise, failure) {
    const frozen = new Error(`The server has sent nothing for ${PATIENCE_SECONDS} seconds.`);
    const timer = setTimeout(() => this.#silence.abort(frozen), 1000 * PATIENCE_SECONDS);
    try {
      return await promise;
    } catch {
      throw this.signal.reason ?? new Error(failure);
    } finally {
      clearTimeout(timer);
    }
  }
}

/** The data of each server-sent event. The caller leaves at the last, so an end is a failure. */
async function* events(body, watchdog) {
  const lost = "The connection was lost before the answer was complete.";
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await watchdog.wait(reader.read(), lost);
    if (done) throw new Error(lost);
    const lines = (unfinished + value).split(/\r?\n/);
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      watchdog.signal.throwIfAborted();
      const data = JSON.parse(line.slice("data:".length));
      if (data.error) throw new Refusal(null, data.error);
      yield data;
    }
  }
}
