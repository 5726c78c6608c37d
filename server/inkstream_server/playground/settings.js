// The form: its fields, and the options that they describe.

import { Refusal } from "./api.js";
import { recall, remember } from "./storage.js";

const OFF = { temperature: 1, top_p: 1, top_k: 0, min_p: 0, repetition_penalty: 1 };
/** What the page starts with where the server has no preference. */
const SUGGESTED = { ...OFF, temperature: 0.8, top_p: 0.95 };
/** The API's names for the fields whose ids differ. */
const IDS = { stop: "stop_at", messages: "message" };

export class Settings {
  #fields;
  #defaults = OFF;

  constructor(form) {
    this.#fields = form.elements;
    for (const [id, value] of recall("fields") ?? []) {
      if (this.#fields[id]) this.#fields[id].value = value;
    }
    const typed = [...form.querySelectorAll("textarea, [type=number], [type=text]")];
    const isChanged = (field) => field.value !== field.defaultValue;
    remember("fields", () => typed.filter(isChanged).map((field) => [field.id, field.value]));
    for (const slider of form.querySelectorAll("[type=range]")) link(slider);
    form.addEventListener("input", () => this.blame({}));
  }

  /** Leaves out whatever the server would do anyway. `seed` stands in for an empty field. */
  options(seed) {
    const { max_new_tokens, stop_at, json_schema, seed: typed } = this.#fields;
    const options = { max_new_tokens: Number(max_new_tokens.value) };
    for (const name in OFF) {
      const value = this.#fields[name].valueAsNumber;
      if (value !== this.#defaults[name] && !Number.isNaN(value)) options[name] = value;
    }
    if (stop_at.value) options.stop = stop_at.value.replaceAll("\\n", "\n");
    if (json_schema.value.trim()) options.json_schema = parseSchema(json_schema.value);
    // For -1 the server would draw a seed that the page could not replay.
    if (typed.value && typed.validity.valid && typed.value !== "-1") seed = BigInt(typed.value);
    return seed === undefined ? options : { ...options, seed };
  }

  /** Follows the server's defaults. A field that the user has changed ignores `defaultValue`. */
  fit(defaults, newTokens, contextLength) {
    this.#defaults = defaults;
    this.#fields.max_new_tokens.nextElementSibling.max = contextLength;
    const values = { max_new_tokens: Math.min(newTokens, contextLength) };
    for (const name in OFF) {
      values[name] = defaults[name] === OFF[name] ? SUGGESTED[name] : defaults[name];
    }
    for (const [name, value] of Object.entries(values)) {
      this.#fields[name].defaultValue = value;
      this.#fields[name].dispatchEvent(new Event("input"));
    }
  }

  /** Marks the field that was refused, and no other. Returns the reason in the page's words. */
  blame({ param, message = "" }) {
    const blamed = this.#fields[IDS[param] ?? param];
    for (const field of this.#fields) field.ariaInvalid = field === blamed ? "true" : null;
    let words = message.replace(/, or set overflow .*/, "");
    if (param === "messages") {
      words = words.replace(/^(prompt|messages)\b/, "The conversation");
      words = words.replace(/Shorten it$/, "Edit a message, or start a new chat");
    } else if (blamed) {
      words = words.replace(new RegExp(`^${param}\\b(: Input)?`), blamed.labels[0].textContent);
    }
    return words.charAt(0).toUpperCase() + words.slice(1);
  }
}

/** A whole number that is too large for a float keeps its digits. */
function parseSchema(text) {
  const exact = (_, value, { source } = {}) =>
    /^-?\d{16,}$/.test(source) ? BigInt(source) : value;
  try {
    return JSON.parse(text, exact);
  } catch ({ message }) {
    const param = "json_schema";
    throw new Refusal(null, { param, message: `${param} is not valid JSON: ${message}` });
  }
}

/** A slider is a second handle on the number before it, which may also go beyond its range. */
function link(slider) {
  const number = slider.previousElementSibling;
  const follow = () => {
    slider.value = number.value;
    slider.style.setProperty("--filled", (slider.value - slider.min) / (slider.max - slider.min));
  };
  slider.ariaLabel = `${number.labels[0].textContent} slider`;
  slider.addEventListener("input", () => {
    number.value = slider.value;
    follow();
  });
  number.addEventListener("input", follow);
  follow();
}
