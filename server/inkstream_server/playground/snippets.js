// A request as JSON, as a curl command and as a Python program. None of them is given the key.

/** A string or a number, written so that JSON and Python read it alike. */
function literal(value) {
  if (typeof value === "bigint") return String(value); // a seed may need all of 64 bits
  // JSON lets these through, but a terminal or an editor would act on them.
  return JSON.stringify(value).replace(
    /[\u007f-\u009f\u2028-\u202e\u2066-\u2069]/g,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}

function shellWord(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

export function toJson(request) {
  const fields = Object.entries(request).map(([name, value]) => `  "${name}": ${literal(value)}`);
  return `{\n${fields.join(",\n")}\n}`;
}

export function curl(url, request, needsKey) {
  return [
    `curl -N ${shellWord(`${url}generate`)}`,
    ...(needsKey ? ['-H "Authorization: Bearer $INKSTREAM_API_KEY"'] : []),
    `-d ${shellWord(toJson({ ...request, stream: true }))}`,
  ].join(needsKey ? " \\\n  " : " ");
}

export function python(url, request, needsKey) {
  const note = needsKey ? "  # reads INKSTREAM_API_KEY" : "";
  return [
    "from inkstream_client import Client",
    "",
    `with Client(${literal(url)}) as client:${note}`,
    "    for token in client.stream(",
    ...Object.entries(request).map(([name, value]) => `        ${name}=${literal(value)},`),
    "    ):",
    '        print(token.text, end="", flush=True)',
  ].join("\n");
}
