// The API reference: Swagger UI around the server's schema, which may need a key to be read.

import { Server } from "./api.js";
import { $ } from "./dom.js";

const server = new Server();

async function show() {
  try {
    const schema = await server.get("openapi.json");
    $("unlock").hidden = true;
    $("error").textContent = "";
    const swagger = SwaggerUIBundle({
      domNode: $("reference"),
      // Only the page knows a prefix that a proxy takes off.
      spec: { ...schema, servers: [{ url: server.url.slice(0, -1) }] },
      tryItOutEnabled: true,
      defaultModelsExpandDepth: 0,
      onComplete: () => server.key && swagger.preauthorizeApiKey("key", server.bearer),
    });
  } catch (error) {
    $("error").textContent = error.message;
    $("unlock").hidden = error.status !== 401;
    $("key").select();
  }
}

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  server.key = $("key").value;
  show();
});

show();
