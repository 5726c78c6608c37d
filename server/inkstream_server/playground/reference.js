// The API reference: Swagger UI around the server's schema, which may need a key to be read.

import { Server } from "./api.js";
import { $ } from "./dom.js";

const server = new Server();

/**
 * Swagger UI offers Execute before it has resolved an operation. A click then throws for want of the
 * operation's id, and leaves the button disabled until the page is loaded again.
 */
const executeOnceResolved = {
  wrapComponents: {
    execute: (Execute, { React }) => (props) => {
      const disabled = props.disabled || props.operation.isEmpty();
      return React.createElement(Execute, { ...props, disabled });
    },
  },
};

async function show() {
  try {
    const schema = await server.get("openapi.json");
    $("unlock").hidden = true;
    $("error").textContent = "";
    const swagger = SwaggerUIBundle({
      domNode: $("reference"),
      // Only the page knows a prefix that a proxy takes off.
      spec: { ...schema, servers: [{ url: server.url.slice(0, -1) }] },
      plugins: [executeOnceResolved],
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
