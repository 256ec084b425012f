// Swagger UI. The schema is behind the key like every route, so it is fetched here and handed over.

import { ROOT, get } from "./api.js";
import { byId } from "./dom.js";
import { currentKey } from "./key.js";

try {
  const schema = await (await get("openapi.json")).json();
  const swagger = SwaggerUIBundle({
    domNode: byId("swagger"),
    spec: { ...schema, servers: [{ url: ROOT.href.replace(/\/$/, "") }] },
    deepLinking: true,
    validatorUrl: null, // its badge comes from another host
    onComplete: () => currentKey() && swagger.preauthorizeApiKey("key", currentKey()),
  });
} catch (error) {
  byId("swagger").textContent = `The schema could not be loaded. ${error.message}`;
}
