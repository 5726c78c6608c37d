// Ties the page together. At most one generation runs at a time.
//
// A mode has a `name`, which is also its key in the server's defaults, the `path` of its route, the
// `field` that is typed in, a default for `newTokens`, and `reporting`: the options that only the
// page needs. `input(again)` is its part of a request. `read(events, request, onToken)` shows the
// answer, and returns its `finish_reason` and `usage`.

import { Alternatives } from "./alternatives.js";
import { Server } from "./api.js";
import { Completion } from "./completion.js";
import { Conversation } from "./conversation.js";
import { $, element } from "./dom.js";
import { Figures } from "./figures.js";
import { Settings } from "./settings.js";
import * as snippets from "./snippets.js";
import { recall, remember } from "./storage.js";

const OPTION_VALUE = /(?<=^ +(?:"\w+": |\w+=))(?!\[$)(.+?)(?=,?$)/m;

const form = $("request");
const server = new Server();
const settings = new Settings(form);
const alternatives = new Alternatives($("sheet"), $("alternatives"));
const completion = new Completion();
const conversation = new Conversation();
/** Of each mode's last answer. */
const figures = new Map([completion, conversation].map((each) => [each, new Figures()]));

let info = null;
let mode = completion;
let wantedMode = recall("mode") ?? conversation.name;
let wantedModel = recall("model");
let needsKey = false;
let running = null;

/** Also runs before each generation, since the server may have restarted with another model. */
async function connect(signal) {
  server.key = $("key").value;
  info = await describeModel(signal);
  showModels();
  const context = `${info.context_length.toLocaleString("en")}-token context`;
  $("hardware").textContent = `${info.device} · ${info.precision}-bit · ${context}`;
  $("modes").hidden = !info.defaults.chat;
  $("unlock").hidden = true;
  $("error").textContent = "";
  if (!info.defaults.generate) {
    throw new Error("This server only makes embeddings. Try them in the API reference.");
  }
  showMode();
}

function generators({ models }) {
  return models.filter(({ tasks }) => tasks.includes("generate")).map(({ name }) => name);
}

/** The model that the user has chosen if it is still served, or else the first that generates. */
async function describeModel(signal) {
  const first = await server.get("info", signal);
  const names = generators(first);
  const model = names.includes(wantedModel) ? wantedModel : names[0];
  if (first.models.length === 1 || !model || model === first.model) return first;
  return server.get(`info?${new URLSearchParams({ model })}`, signal);
}

function showModels() {
  const options = generators(info).map((name) => new Option(name, name));
  $("models").replaceChildren(...options);
  $("models").value = $("model").textContent = info.model;
  $("models").hidden = options.length < 2;
  $("model").hidden = options.length >= 2;
}

/** A request names its model only where the server has several. */
function modelField() {
  return info?.models.length > 1 ? { model: info.model } : {};
}

function start() {
  connect().then(() => mode.field.focus(), showError);
}

async function generate(button) {
  const asked = mode;
  const again = button === $("replay") || button === $("regenerate");
  if (asked === conversation && !again && !asked.field.value.trim()) return;
  wantedMode = asked.name;
  running?.abort();
  const run = (running = new AbortController());
  let accepted = null;
  showRunning(true);
  try {
    await connect(run.signal);
    const seed = button === $("replay") ? figures.get(asked).seed : drawSeed();
    const request = { ...modelField(), ...asked.input(again), ...settings.options(seed) };
    const measured = new Figures(request.seed);
    const events = await server.stream(asked.path, { ...request, ...asked.reporting }, run.signal);
    // Only now does the last answer make way, so a refusal loses nothing.
    figures.set(asked, (accepted = measured));
    const reading = asked.read(events, request, (tokens) => {
      measured.count(tokens);
      alternatives.follow();
    });
    alternatives.close();
    $("sheet").scrollTop = 0; // which is its end
    showState();
    measured.end(await reading, request);
  } catch (error) {
    if (accepted) accepted.status = run.signal.aborted ? "Stopped" : "Failed";
    if (!run.signal.aborted) showError(error);
  }
  if (running !== run) return;
  running = null;
  showRunning(false);
}

/** Drawn here, not by the server, so that an answer that was stopped can be replayed too. */
function drawSeed() {
  return BigInt(crypto.getRandomValues(new Uint32Array(1))[0]);
}

function showMode() {
  mode = info.defaults.chat && wantedMode === conversation.name ? conversation : completion;
  if (document.body.dataset.mode !== mode.name) {
    document.body.dataset.mode = mode.name;
    // Moved rather than restyled, so that the Tab key follows the eye.
    $("stage").append(mode === conversation ? $("composer") : $("answer"));
    $("generate").textContent = mode === conversation ? "Send" : "Generate";
  }
  form.elements.mode.value = mode.name;
  settings.fit(info.defaults[mode.name], mode.newTokens, info.context_length);
  settings.blame({});
  showState();
}

function showRunning(busy) {
  if (busy) $("stage").scrollIntoView({ block: "nearest" });
  if (!busy && document.activeElement === $("stop")) $("generate").focus();
  $("stop").disabled = !busy;
  $("sheet").ariaBusy = busy;
  showState();
}

function showState() {
  const last = figures.get(mode);
  last.show();
  $("status").textContent = running ? "Generating…" : last.status;
  $("replay").disabled = last.seed === undefined;
  $("regenerate").disabled = conversation.empty;
  showSnippet();
}

function showError(error) {
  $("error").textContent = settings.blame(error);
  if (error.status !== 401) return $("error").scrollIntoView({ block: "nearest" });
  needsKey = true;
  $("unlock").hidden = false;
  $("key").select();
  $("key").focus();
  showSnippet();
}

/** The form as it stands, with the seed that Replay would send. */
function showSnippet() {
  const write = snippets[form.elements.language.value];
  let code;
  try {
    const options = settings.options(figures.get(mode).seed);
    const request = { ...modelField(), ...mode.input(), ...options };
    code = write(server.url, mode.path, request, needsKey);
  } catch {
    code = "# The JSON schema is not valid JSON yet.";
  }
  const tint = (piece, index) => (index % 2 ? element("span", "value", piece) : piece);
  $("snippet").replaceChildren(...code.split(OPTION_VALUE).map(tint));
  $("copy").textContent = "Copy";
}

async function copySnippet() {
  try {
    await navigator.clipboard.writeText($("snippet").textContent);
    $("copy").textContent = "Copied";
  } catch {
    // Browsers keep the clipboard from pages that come over plain HTTP from another machine.
    getSelection().selectAllChildren($("snippet"));
    $("copy").textContent = "Selected: now copy it";
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  generate(event.submitter);
});
form.addEventListener("input", showSnippet);
$("stop").addEventListener("click", () => running.abort());
$("copy").addEventListener("click", copySnippet);
$("clear").addEventListener("click", () => {
  running?.abort();
  conversation.clear();
  figures.set(conversation, new Figures());
  $("error").textContent = "";
  showMode();
  mode.field.focus();
});
$("modes").addEventListener("change", ({ target }) => {
  running?.abort();
  wantedMode = target.value;
  $("error").textContent = "";
  showMode();
});
$("models").addEventListener("change", ({ target }) => {
  running?.abort();
  wantedModel = target.value;
  connect().catch(showError);
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  start();
});
addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape" && alternatives.open) alternatives.close();
  else if (event.key === "Escape") running?.abort();
  const sends = event.target === conversation.field && !event.shiftKey;
  if (event.key === "Enter" && (sends || event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  }
});

remember("model", () => wantedModel);
remember("mode", () => (info?.defaults.chat ? mode.name : null));
showSnippet();
start();
