// Ties the page together. At most one generation runs at a time.

import { Server } from "./api.js";
import { element } from "./dom.js";
import { Output } from "./output.js";
import { Settings } from "./settings.js";
import * as snippets from "./snippets.js";

const ALTERNATIVES = 5;
const OPTION_VALUE = /(?<=^ +(?:"\w+": |\w+=))(.+?)(?=,?$)/m;
const ENDINGS = {
  length: "Reached the token limit",
  eos: "The model ended the text",
  stop: "Reached the end string",
};

const $ = (id) => document.getElementById(id);
const form = $("request");
const server = new Server();
const settings = new Settings(form);
const output = new Output($("output"), $("alternatives"));

let needsKey = false;
let lastSeed = null;
let running = null;

async function connect() {
  try {
    const info = await server.info();
    $("model").textContent = info.model;
    const context = `${info.context_length.toLocaleString("en")}-token context`;
    $("hardware").textContent = `${info.device} · ${info.precision}-bit · ${context}`;
    $("docs").hidden = needsKey; // a link cannot carry the key
    if (!$("unlock").hidden) $("prompt").focus();
    $("unlock").hidden = true;
    $("error").textContent = "";
    settings.fit(info.context_length);
  } catch (error) {
    showError(error);
  }
}

async function generate(request) {
  running?.abort();
  const run = (running = new AbortController());
  lastSeed = request.seed;
  showSnippet();
  showRunning(true, "Generating…");
  settings.blame(null);
  output.start(request.prompt);
  const measure = startFigures();
  let ending;
  try {
    const asked = { ...request, logprobs: ALTERNATIVES };
    const summary = await server.generate(asked, run.signal, (token) => {
      output.add(token);
      measure();
    });
    ending = ENDINGS[summary.finish_reason];
  } catch (error) {
    ending = run.signal.aborted ? "Stopped" : "Failed";
    if (!run.signal.aborted) showError(error);
  }
  if (running === run) showRunning(false, ending);
}

/** Drawn here, not by the server, so that an answer that was stopped can be replayed too. */
function drawSeed() {
  return BigInt(crypto.getRandomValues(new Uint32Array(1))[0]);
}

/** Clears the figures, and returns what to call at each token. */
function startFigures() {
  const began = performance.now();
  let first;
  let count = 0;
  for (const id of ["first-token", "speed", "count"]) $(id).textContent = "";
  $("last-seed").textContent = lastSeed;
  return () => {
    const now = performance.now();
    first ??= now;
    $("count").textContent = ++count;
    $("first-token").textContent = `${Math.round(first - began)} ms`;
    if (now > first) $("speed").textContent = Math.round((1000 * (count - 1)) / (now - first));
  };
}

function showRunning(busy, status) {
  if (busy) $("error").textContent = "";
  if (!busy && document.activeElement === $("stop")) $("generate").focus();
  $("stop").disabled = !busy;
  $("replay").disabled = false;
  $("output").ariaBusy = busy;
  $("status").textContent = status;
}

function showError({ status, message, param }) {
  if (status === 401) {
    message = server.key ? "The server does not accept this API key." : "";
    needsKey = true;
    $("unlock").hidden = false;
    $("key").select();
    $("key").focus();
    showSnippet();
  }
  $("error").textContent = message;
  settings.blame(param);
}

function showSnippet() {
  const write = snippets[form.elements.language.value];
  const pieces = write(server.url, settings.request(lastSeed), needsKey).split(OPTION_VALUE);
  const tinted = pieces.map((piece, index) =>
    index % 2 ? element("span", "value", piece) : piece,
  );
  $("snippet").replaceChildren(...tinted);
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
  const request = settings.request(drawSeed());
  generate(event.submitter === $("replay") ? { ...request, seed: lastSeed } : request);
});
form.addEventListener("input", showSnippet);
$("stop").addEventListener("click", () => running.abort());
$("copy").addEventListener("click", copySnippet);
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  server.key = $("key").value.trim();
  connect();
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  }
});

showSnippet();
connect();
