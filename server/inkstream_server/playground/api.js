// The calls to the server. Every failure becomes an Error whose message is fit to show.

import { toJson } from "./snippets.js";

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

  async info() {
    return (await this.#fetch("info")).json();
  }

  /** Calls `onToken` for each token, and returns the summary in the `done` event. */
  async generate(request, signal, onToken) {
    const body = toJson({ ...request, stream: true });
    const response = await this.#fetch("generate", { method: "POST", body, signal });
    for await (const { name, data } of events(response.body)) {
      signal.throwIfAborted();
      if (name === "token") onToken(JSON.parse(data));
      if (name === "done") return JSON.parse(data);
      if (name === "error") throw new Refusal(null, JSON.parse(data).error);
    }
    throw new Error("The connection was lost before the answer was complete.");
  }

  async #fetch(path, options = {}) {
    const headers = { "Content-Type": "application/json" };
    // A header is a string of bytes.
    const key = String.fromCharCode(...new TextEncoder().encode(this.key));
    if (key) headers.Authorization = `Bearer ${key}`;
    const response = await fetch(this.url + path, { ...options, headers }).catch(() => {
      throw new Error("The server cannot be reached. Is it still running?");
    });
    if (response.ok) return response;
    const body = await response.json().catch(() => null); // a proxy's error page is not JSON
    const bare = { message: `The server answered ${response.status} ${response.statusText}` };
    throw new Refusal(response.status, body?.error?.message ? body.error : bare);
  }
}

/** Server-sent events until the body ends or breaks. Comments are skipped. */
async function* events(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let event = {};
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split(/\r?\n/);
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("event:")) event.name = line.slice("event:".length).trim();
      if (line.startsWith("data:")) event.data = line.slice("data:".length);
      if (line === "") {
        yield event;
        event = {};
      }
    }
  }
}
