// The generated text: one shaded span for each token, with its alternatives on hover or focus.

import { element } from "./dom.js";

const DARKEST_LOGPROB = Math.log(0.001);
const MARGIN = 8;

export class Output {
  #box;
  #tooltip;
  #tokens = new WeakMap();
  #explained = null;

  constructor(box, tooltip) {
    this.#box = box;
    this.#tooltip = tooltip;
    box.addEventListener("pointerover", ({ target }) => this.#explain(target));
    box.addEventListener("focusin", ({ target }) => this.#explain(target));
    box.addEventListener("pointerleave", () => this.#explain(document.activeElement));
    box.addEventListener("focusout", () => this.#explain(null));
    box.parentElement.addEventListener("scroll", () => this.#explain(this.#explained));
    box.addEventListener("keydown", (event) => this.#navigate(event));
  }

  start(prompt) {
    this.#explain(null);
    this.#box.replaceChildren(element("span", "echo", prompt));
  }

  add(token) {
    if (!token.text) return; // part of a character or of a stop string, or the end of the text
    // A word's leading space stays outside its shade, or it would be left behind at a line's end.
    const [space] = token.text.match(/^ *(?=\S)|^/);
    const span = element("span", "token", token.text.slice(space.length));
    span.style.setProperty("--surprise", Math.min(1, token.logprob / DARKEST_LOGPROB));
    // The text is a single stop for the Tab key, however many tokens it has.
    span.tabIndex = this.#box.childElementCount === 1 ? 0 : -1;
    this.#tokens.set(span, token);
    this.#box.append(space, span);
  }

  #navigate(event) {
    const from = event.target;
    const to = {
      ArrowLeft: from.previousElementSibling,
      ArrowRight: from.nextElementSibling,
      Home: this.#box.children[1],
      End: this.#box.lastElementChild,
    }[event.key];
    if (event.key === "Escape") this.#explain(null);
    if (!this.#tokens.has(to)) return;
    event.preventDefault();
    this.#box.querySelector("[tabindex='0']").tabIndex = -1;
    to.tabIndex = 0;
    to.focus();
  }

  /** Shows the tooltip for a token's span. Anything else hides it. */
  #explain(span) {
    const token = this.#tokens.get(span);
    this.#explained?.removeAttribute("aria-describedby");
    this.#explained = token && span;
    this.#tooltip.hidden = !token;
    if (!token) return;
    span.setAttribute("aria-describedby", this.#tooltip.id);
    const listed = token.top_logprobs.some(({ id }) => id === token.id);
    const choices = listed ? token.top_logprobs : [...token.top_logprobs, token];
    this.#tooltip.replaceChildren(...choices.map((choice) => row(choice, choice.id === token.id)));
    place(this.#tooltip, [...span.getClientRects()].at(-1));
  }
}

function row({ text, logprob }, chosen) {
  const probability = Math.exp(logprob);
  const percent = probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
  const visible = text.replaceAll(" ", "·").replaceAll("\n", "\\n").replaceAll("\t", "\\t");
  const made = element("div", "choice", element("code", "", visible), element("span", "", percent));
  made.classList.toggle("chosen", chosen);
  made.style.setProperty("--probability", probability);
  return made;
}

/** Below the token if there is room, and never off the screen. */
function place(tooltip, token) {
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const { clientWidth, clientHeight } = document.documentElement;
  const left = Math.max(MARGIN, Math.min(token.left, clientWidth - width - MARGIN));
  const fitsBelow = token.bottom + MARGIN + height < clientHeight;
  const top = fitsBelow ? token.bottom + MARGIN : token.top - MARGIN - height;
  tooltip.style.translate = `${Math.round(left + scrollX)}px ${Math.round(top + scrollY)}px`;
}
