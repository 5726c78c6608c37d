// The form: its sliders, and the request that it describes.

const OFF = { temperature: 1, top_p: 1, top_k: 0, min_p: 0, repetition_penalty: 1 };

export class Settings {
  #fields;

  constructor(form) {
    this.#fields = form.elements;
    for (const slider of form.querySelectorAll("[type=range]")) link(slider);
    form.addEventListener("input", () => this.blame(null));
  }

  /** Leaves out whatever the server would do anyway. `seed` stands in for an empty field. */
  request(seed) {
    const { prompt, max_new_tokens, stop_at } = this.#fields;
    const request = { prompt: prompt.value, max_new_tokens: Number(max_new_tokens.value) };
    for (const [name, off] of Object.entries(OFF)) {
      const value = this.#fields[name].valueAsNumber;
      if (value !== off && !Number.isNaN(value)) request[name] = value;
    }
    if (stop_at.value) request.stop = stop_at.value.replaceAll("\\n", "\n");
    const typed = this.#fields.seed;
    if (typed.value && typed.validity.valid) seed = BigInt(typed.value);
    return seed === null ? request : { ...request, seed };
  }

  /** Leaves at least half of a short context for the prompt. */
  fit(contextLength) {
    const field = this.#fields.max_new_tokens;
    field.nextElementSibling.max = contextLength;
    field.value = Math.min(field.valueAsNumber, Math.floor(contextLength / 2));
    field.dispatchEvent(new Event("input", { bubbles: true }));
  }

  /** Marks the field that the server has refused, and no other. */
  blame(param) {
    const id = param === "stop" ? "stop_at" : param;
    for (const field of this.#fields) field.ariaInvalid = field.id === id ? "true" : null;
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
