// The tooltip that says what else the model might have written, on hover or focus.

import { element } from "./dom.js";

export const ALTERNATIVES = 5;
const MARGIN = 8;

/** For each span of generated text, the tokens that spell it. */
export const explainable = new WeakMap();

export class Alternatives {
  #sheet;
  #tooltip;
  #explained = null;

  /** `sheet` is the scrolling box that holds all the spans. */
  constructor(sheet, tooltip) {
    this.#sheet = sheet;
    this.#tooltip = tooltip;
    sheet.addEventListener("pointerover", ({ target }) => this.#explain(target));
    sheet.addEventListener("focusin", ({ target }) => this.#explain(target));
    sheet.addEventListener("pointerleave", () => this.#explain(document.activeElement));
    sheet.addEventListener("focusout", () => this.close());
    sheet.addEventListener("keydown", navigate);
    addEventListener("scroll", () => this.follow(), { capture: true });
  }

  get open() {
    return !this.#tooltip.hidden;
  }

  close() {
    this.#explain(null);
  }

  /** Keeps the tooltip beside its token, and hides it while the token is out of sight. */
  follow() {
    const token = [...(this.#explained?.getClientRects() ?? [])].at(-1);
    const { top, bottom } = this.#sheet.getBoundingClientRect();
    const middle = token && (token.top + token.bottom) / 2;
    this.#tooltip.hidden = !(middle > Math.max(0, top) && middle < Math.min(innerHeight, bottom));
    if (this.open) place(this.#tooltip, token);
  }

  #explain(span) {
    const run = explainable.get(span);
    this.#explained?.removeAttribute("aria-describedby");
    this.#explained = run && span;
    if (run) {
      span.setAttribute("aria-describedby", this.#tooltip.id);
      this.#tooltip.replaceChildren(...choices(run).map(row));
    }
    this.follow();
  }
}

function navigate(event) {
  const passage = event.target.parentElement;
  const spans = [...passage.querySelectorAll(":scope > .token")];
  const at = spans.indexOf(event.target);
  const to =
    spans[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: spans.length - 1 }[event.key]];
  if (at < 0 || !to) return;
  event.preventDefault();
  passage.querySelector("[tabindex='0']").tabIndex = -1;
  to.tabIndex = 0;
  to.focus();
}

/** The likeliest ways to go on from where a run of tokens starts, and the way that was taken. */
function choices(run) {
  let taken = { bytes: [], logprob: 0 };
  const others = [];
  for (const token of run) {
    const after = ({ bytes, logprob }) => ({
      bytes: [...taken.bytes, ...bytes],
      logprob: taken.logprob + logprob,
    });
    // Chat gives no ids, and may trim a token's bytes.
    const isTaken = ({ bytes, logprob }) =>
      logprob === token.logprob && String(bytes).includes(String(token.bytes));
    others.push(...token.top_logprobs.filter((other) => !isTaken(other)).map(after));
    taken = { ...after(token), chosen: true };
  }
  const ranked = [taken, ...others].sort((one, other) => other.logprob - one.logprob);
  return ranked.filter((choice, rank) => rank < ALTERNATIVES || choice.chosen);
}

function row({ bytes, logprob, chosen = false }) {
  const probability = Math.exp(logprob);
  const percent = probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
  const text = element("code", "", visible(bytes));
  const made = element("div", "choice", text, element("span", "", percent));
  made.classList.toggle("chosen", chosen);
  made.style.setProperty("--probability", probability);
  return made;
}

/** Whole characters as they are, with white space marked, and any bytes after them as \xNN. */
function visible(bytes) {
  const [text] = new TextDecoder("utf-8", { ignoreBOM: true })
    .decode(Uint8Array.from(bytes))
    .split("\ufffd");
  const rest = bytes.slice(new TextEncoder().encode(text).length);
  const marked = text.replaceAll(" ", "·").replaceAll("\n", "\\n").replaceAll("\t", "\\t");
  return marked + rest.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
}

/** Below the token if there is room, and never off the screen. */
function place(tooltip, token) {
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const { clientWidth, clientHeight } = document.documentElement;
  const left = Math.max(MARGIN, Math.min(token.left, clientWidth - width - MARGIN));
  const fitsBelow = token.bottom + MARGIN + height < clientHeight;
  const top = fitsBelow ? token.bottom + MARGIN : token.top - MARGIN - height;
  tooltip.style.translate = `${Math.round(left)}px ${Math.round(top)}px`;
}
