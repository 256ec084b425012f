// Swagger UI. The schema is behind the key like every route, so it is fetched here and handed over.

import { ROOT, get } from "./api.js";
import { byId } from "./dom.js";
import { currentKey } from "./key.js";

const SERVER = ROOT.href.replace(/\/$/, "");
const NEW_ID = "NEW_ID";

/** An unedited example that needs something to exist, such as a stored response, first has it created. */
async function setUp(request, { request: example, steps }) {
  const { Authorization } = request.headers;
  const needsId = JSON.stringify(example).includes(NEW_ID);
  let id = NEW_ID;
  for (const { method, path, body, file } of steps) {
    const headers = { ...(body && { "Content-Type": "application/json" }), ...(Authorization && { Authorization }) };
    const content = file ? withFile(new FormData(), file) : JSON.stringify(body).replace(NEW_ID, id);
    const step = { url: SERVER + path.replace(NEW_ID, id), method, headers, body: content };
    const response = await fetch(step.url, step);
    if (!response.ok && needsId) return Object.assign(request, step); // sent again, so that the page shows why
    const reply = await response.json();
    id = reply.id ?? reply.data?.[0]?.decision_id ?? id;
  }
  request.url = request.url.replace(NEW_ID, id);
  if (example.body) request.body = request.body.replace(NEW_ID, id);
  return request;
}

function isSame({ method, url, body }, example) {
  if (method !== example.method || url.split("?")[0] !== SERVER + example.path) return false;
  return !example.body || body === JSON.stringify(example.body, null, 2);
}

function withFile(form, line) {
  form.set("file", new File([`${JSON.stringify(line)}\n`], "docs-example.jsonl"));
  return form;
}

/** Returns what Swagger UI passes each request through. A file that has an example becomes optional. */
function interceptorFor(schema) {
  const operations = Object.entries(schema.paths).flatMap(([path, byMethod]) =>
    Object.values(byMethod).map((operation) => [path, operation]),
  );
  const setups = operations.flatMap(([, operation]) => operation["x-setup"] ?? []);
  const files = new Map();
  for (const [path, operation] of operations.filter(([, each]) => each["x-file"])) {
    delete operation.requestBody.content["multipart/form-data"].schema.required;
    files.set(SERVER + path, operation["x-file"]);
  }
  return (request) => {
    const lacksFile = request.body instanceof FormData && !(request.body.get("file") instanceof File);
    if (lacksFile && files.has(request.url)) withFile(request.body, files.get(request.url));
    const setup = setups.find((each) => isSame(request, each.request));
    return setup ? setUp(request, setup) : request;
  };
}

try {
  const schema = await (await get("openapi.json")).json();
  const requestInterceptor = interceptorFor(schema);
  const swagger = SwaggerUIBundle({
    domNode: byId("swagger"),
    spec: { ...schema, servers: [{ url: SERVER }] },
    deepLinking: true,
    validatorUrl: null, // its badge comes from another host
    requestInterceptor,
    onComplete: () => currentKey() && swagger.preauthorizeApiKey("key", currentKey()),
  });
} catch (error) {
  byId("swagger").textContent = `The schema could not be loaded. ${error.message}`;
}
