// Swagger UI. The schema is behind the key like every route, so it is fetched here and handed over.

import { ROOT, get } from "./api.js";
import { byId } from "./dom.js";
import { currentKey } from "./key.js";

const SERVER = ROOT.href.replace(/\/$/, "");
const NEW_ID = "NEW_ID";

/** An unedited example that needs something to exist, such as a stored response, first has it created. */
async function setUp(request, setups) {
  const setup = setups.find((each) => isSame(request, each.request));
  let id = NEW_ID;
  for (const step of setup?.steps ?? []) {
    const { Authorization } = request.headers;
    const headers = { "Content-Type": "application/json", ...(Authorization && { Authorization }) };
    const body = step.body && JSON.stringify(step.body).replace(NEW_ID, id);
    const response = await fetch(SERVER + step.path.replace(NEW_ID, id), { method: step.method, headers, body });
    if (!response.ok) return Object.assign(request, { url: response.url, method: step.method, headers, body }); // to show why
    id = (await response.json()).id ?? id;
  }
  request.url = request.url.replace(NEW_ID, id);
  if (setup?.request.body) request.body = request.body.replace(NEW_ID, id);
  return request;
}

function isSame({ method, url, body }, example) {
  if (method !== example.method || url !== SERVER + example.path) return false;
  return !example.body || body === JSON.stringify(example.body, null, 2);
}

try {
  const schema = await (await get("openapi.json")).json();
  const setups = Object.values(schema.paths).flatMap(Object.values).flatMap((operation) => operation["x-setup"] ?? []);
  const swagger = SwaggerUIBundle({
    domNode: byId("swagger"),
    spec: { ...schema, servers: [{ url: SERVER }] },
    deepLinking: true,
    validatorUrl: null, // its badge comes from another host
    requestInterceptor: (request) => setUp(request, setups),
    onComplete: () => currentKey() && swagger.preauthorizeApiKey("key", currentKey()),
  });
} catch (error) {
  byId("swagger").textContent = `The schema could not be loaded. ${error.message}`;
}
