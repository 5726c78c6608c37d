// A request as JSON, as a curl command and as a Python program. None of them is given the key.

const PYTHON_WORDS = { true: "True", false: "False", null: "None" };

/** A value on one line, which JSON and Python read alike apart from their three `words`. */
function literal(value, words = {}) {
  if (typeof value === "bigint") return String(value); // a seed may need all of 64 bits
  if (value === null || typeof value === "boolean") return words[value] ?? String(value);
  if (Array.isArray(value)) return `[${value.map((item) => literal(item, words)).join(", ")}]`;
  if (typeof value === "object") {
    const member = ([name, item]) => `${literal(name)}: ${literal(item, words)}`;
    return `{${Object.entries(value).map(member).join(", ")}}`;
  }
  // JSON lets these through, but a terminal or an editor would act on them.
  return JSON.stringify(value).replace(
    /[\u007f-\u009f\u2028-\u202e\u2066-\u2069]/g,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}

function shellWord(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

/** A field's value. A list, which is the messages, gets a line for each item. */
function fieldValue(value, margin, step, words) {
  if (!Array.isArray(value)) return literal(value, words);
  const lines = value.map((item) => margin + step + literal(item, words));
  return `[\n${lines.join(",\n")}\n${margin}]`;
}

export function toJson(request) {
  const field = ([name, value]) => `  "${name}": ${fieldValue(value, "  ", "  ")}`;
  return `{\n${Object.entries(request).map(field).join(",\n")}\n}`;
}

export function curl(url, path, request, needsKey) {
  return [
    `curl -N ${shellWord(url + path)}`,
    ...(needsKey ? ['-H "Authorization: Bearer $INKSTREAM_API_KEY"'] : []),
    `-d ${shellWord(toJson({ ...request, stream: true }))}`,
  ].join(needsKey ? " \\\n  " : " ");
}

export function python(url, path, request, needsKey) {
  const note = needsKey ? "  # reads INKSTREAM_API_KEY" : "";
  const margin = " ".repeat(8);
  const keywords = Object.entries(request).map(
    ([name, value]) => `${margin}${name}=${fieldValue(value, margin, "    ", PYTHON_WORDS)},`,
  );
  const [item, method] = request.messages ? ["chunk", "stream_chat"] : ["token", "stream"];
  return [
    "from inkstream_client import Client",
    "",
    `with Client(${literal(url)}) as client:${note}`,
    `    for ${item} in client.${method}(`,
    ...keywords,
    "    ):",
    `        print(${item}.text, end="", flush=True)`,
  ].join("\n");
}
