// Generated text, as one shaded span for each token.
//
// Text and tokens arrive out of step: the server holds back what may begin a stop string, and a
// character may take several tokens. So each token waits here for the text that its bytes spell.

import { explainable } from "./alternatives.js";
import { element } from "./dom.js";

const DARKEST_LOGPROB = Math.log(0.001);

export class Passage {
  box = element("div", "passage");
  /** All that has been generated. */
  text = "";
  #unplaced = "";
  /** Runs of tokens that spell whole characters. Only the last may be unfinished. */
  #runs = [];

  constructor(...opening) {
    const ariaLabel = "Generated text. The arrow keys move between tokens.";
    Object.assign(this.box, { dir: "auto", role: "group", ariaLabel });
    this.box.append(...opening);
  }

  /** A token is `{ bytes, logprob, top_logprobs }`. */
  add(text, tokens = []) {
    this.text += text;
    this.#unplaced += text;
    for (const token of tokens) {
      if (!this.#runs.length || spelling(this.#runs.at(-1)) !== null) this.#runs.push([]);
      this.#runs.at(-1).push(token);
    }
    while (this.#runs.length) {
      const spelt = spelling(this.#runs[0]);
      if (spelt === null) return;
      const start = this.#unplaced.indexOf(spelt);
      if (start < 0 && spelt.startsWith(this.#unplaced)) return;
      const run = this.#runs.shift();
      if (start < 0) continue; // a special token, which is not shown
      this.#place(start);
      this.#place(spelt.length, run);
    }
  }

  /** Places what is left, such as the part of a token that came before a stop string. */
  finish() {
    this.#place(this.#unplaced.length, this.#runs[0]);
  }

  #place(length, run) {
    const text = this.#unplaced.slice(0, length);
    this.#unplaced = this.#unplaced.slice(length);
    if (!text) return;
    if (!run) return this.box.append(text);
    // A word's leading space stays outside its shade, or it would be left behind at a line's end.
    const [space] = text.match(/^ *(?=\S)|^/);
    const span = element("span", "token", text.slice(space.length));
    const logprob = run.reduce((sum, token) => sum + token.logprob, 0);
    span.style.setProperty("--surprise", Math.min(1, logprob / DARKEST_LOGPROB));
    // A passage is a single stop for the Tab key, however many tokens it has.
    span.tabIndex = this.box.querySelector(".token") ? -1 : 0;
    explainable.set(span, run);
    this.box.append(space, span);
  }
}

/** The text of some tokens, or null if they end inside a character. */
function spelling(run) {
  const bytes = Uint8Array.from(run.flatMap((token) => token.bytes));
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const text = decoder.decode(bytes, { stream: true });
  return decoder.decode() ? null : text;
}
