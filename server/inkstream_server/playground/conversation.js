// The mode in which the model answers messages. main.js says what a mode has to have.

import { ALTERNATIVES } from "./alternatives.js";
import { $, button, element } from "./dom.js";
import { Passage } from "./passage.js";
import { recall, remember } from "./storage.js";

export class Conversation {
  name = "chat";
  path = "v1/chat/completions";
  field = $("message");
  newTokens = 4096;
  reporting = {
    logprobs: true,
    top_logprobs: ALTERNATIVES,
    stream_options: { include_usage: true },
  };
  #exchanges = [];
  /** The exchange that the message field will replace, and what the field held before. */
  #editing = null;

  constructor() {
    for (const saved of recall("conversation") ?? []) this.#add(saved).finish();
    remember("conversation", () => this.#exchanges);
  }

  get empty() {
    return !this.#exchanges.length;
  }

  /** With `again`, or with nothing typed, the last message is asked once more. */
  input(again) {
    const repeats = again || !this.field.value.trim();
    const replaced = repeats ? this.#exchanges.at(-1) : this.#editing?.exchange;
    const earlier = this.#exchanges.slice(0, replaced && this.#exchanges.indexOf(replaced));
    const system = $("system").value;
    const messages = [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      ...earlier.flatMap((exchange) => exchange.messages),
      { role: "user", content: repeats && replaced ? replaced.question : this.field.value },
    ];
    return { messages };
  }

  async read(events, { messages }, onToken) {
    const question = messages.at(-1).content;
    if (this.field.value === question) this.field.value = "";
    this.#keep(messages.filter(({ role }) => role === "assistant").length);
    const exchange = this.#add({ question, model: $("model").textContent });
    let finish_reason;
    try {
      for await (const { choices, usage } of events) {
        if (usage) return { finish_reason, usage };
        const { content, reasoning_content: reasoning } = choices[0].delta;
        const tokens = choices[0].logprobs?.content ?? [];
        finish_reason = choices[0].finish_reason;
        exchange.add({ content, reasoning }, tokens);
        if (reasoning || tokens.length) onToken(tokens.length || 1);
      }
    } finally {
      exchange.finish();
    }
  }

  clear() {
    this.#keep(0);
  }

  #add(fields) {
    const exchange = new Exchange(fields, () => this.#toggleEditing(exchange));
    this.#exchanges.push(exchange);
    $("transcript").append(exchange.box);
    return exchange;
  }

  #keep(count) {
    this.#endEditing();
    for (const exchange of this.#exchanges.splice(count)) exchange.box.remove();
  }

  #toggleEditing(exchange) {
    const begins = this.#editing?.exchange !== exchange;
    this.#endEditing();
    if (begins) {
      this.#editing = { exchange, draft: this.field.value };
      exchange.editing = true;
      this.field.value = exchange.question;
    }
    this.field.focus();
    this.field.dispatchEvent(new Event("input", { bubbles: true }));
  }

  #endEditing() {
    if (!this.#editing) return;
    this.#editing.exchange.editing = false;
    this.field.value = this.#editing.draft;
    this.#editing = null;
  }
}

/** A message and the model's reply to it. */
class Exchange {
  #model;
  #edit;
  #reply = new Passage();
  #thoughts = element("div", "thoughts");
  #summary = element("summary", "");
  #fold = element("details", "", this.#summary, this.#thoughts);

  constructor({ question, model, ...reply }, onEdit) {
    this.question = question;
    this.#model = model;
    this.#edit = button("Edit", onEdit);
    this.#fold.hidden = true;
    const said = element("p", "", question);
    said.dir = this.#thoughts.dir = "auto";
    this.box = element(
      "article",
      "exchange",
      element("div", "question", this.#edit, said),
      element("div", "reply", element("h3", "", model), this.#fold, this.#reply.box),
    );
    this.add(reply);
  }

  get messages() {
    return [
      { role: "user", content: this.question },
      { role: "assistant", content: this.#reply.text },
    ];
  }

  set editing(on) {
    this.box.classList.toggle("editing", on);
    this.#edit.textContent = on ? "Cancel" : "Edit";
  }

  add({ content, reasoning }, tokens) {
    if (reasoning) {
      this.#fold.hidden = false;
      this.#thoughts.append(reasoning);
    }
    this.#summary.textContent = reasoning ? "Thinking…" : "Reasoning";
    this.#reply.add(content ?? "", tokens);
  }

  finish() {
    this.add({});
    this.#reply.finish();
  }

  toJSON() {
    const reply = { content: this.#reply.text, reasoning: this.#thoughts.textContent };
    return { question: this.question, model: this.#model, ...reply };
  }
}
