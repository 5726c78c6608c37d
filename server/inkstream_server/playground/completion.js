// The mode in which the model continues a prompt. main.js says what a mode has to have.

import { ALTERNATIVES } from "./alternatives.js";
import { $, element } from "./dom.js";
import { Passage } from "./passage.js";

export class Completion {
  name = "generate";
  path = "generate";
  field = $("prompt");
  newTokens = 128;
  reporting = { logprobs: ALTERNATIVES };

  /** New tokens is a ceiling, as it is in a conversation. */
  input() {
    return { prompt: this.field.value, overflow: "stop" };
  }

  async read(events, { prompt }, onToken) {
    const passage = new Passage(element("span", "echo", prompt));
    $("output").replaceChildren(passage.box);
    try {
      for await (const event of events) {
        if (event.finish_reason) return event;
        passage.add(event.text, [event]);
        onToken(1);
      }
    } finally {
      passage.finish();
    }
  }
}
