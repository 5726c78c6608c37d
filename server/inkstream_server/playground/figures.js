// What the page reports about one answer: its status, its speed and its seed.

import { $ } from "./dom.js";

export class Figures {
  status = "";
  #began = performance.now();
  #first;
  #last;
  #tokens = 0;

  /** Without a seed, there is no answer yet. */
  constructor(seed) {
    this.seed = seed;
  }

  count(tokens) {
    this.#last = performance.now();
    this.#first ??= this.#last;
    this.#tokens += tokens;
    this.show();
  }

  end({ finish_reason: reason, usage }, request) {
    this.#tokens = usage.completion_tokens;
    if (reason === "length") {
      const isFull = this.#tokens < request.max_new_tokens;
      this.status = isFull ? "The context is full" : "Reached the token limit";
    } else if (request.messages || request.json_schema) {
      this.status = "Finished";
    } else if (reason === "eos") {
      this.status = this.#tokens > 1 ? "The model ended the text" : "The model added nothing";
    } else {
      this.status = "Reached the end string";
    }
  }

  show() {
    const seconds = (this.#last - this.#first) / 1000;
    const texts = {
      "first-token": this.#first ? `${Math.round(this.#first - this.#began)} ms` : "",
      speed: seconds > 0 ? Math.round((this.#tokens - 1) / seconds) : "",
      count: this.#tokens || "",
      "last-seed": this.seed ?? "",
    };
    for (const [id, text] of Object.entries(texts)) $(id).textContent = text;
  }
}
