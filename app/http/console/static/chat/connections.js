// Over HTTP/1.1 a browser opens six connections to a host and silently queues the rest. Streams take
// only four, so that polls get through and a wait in the browser is not timed as the model's.

const [navigation] = performance.getEntriesByType("navigation");
const waiting = [];
let free = ["h2", "h3"].includes(navigation?.nextHopProtocol) ? Infinity : 4;

export async function withConnection(work) {
  if (free > 0) free -= 1;
  else await new Promise((resolve) => waiting.push(resolve));
  try {
    return await work();
  } finally {
    if (waiting.length > 0) waiting.shift()();
    else free += 1;
  }
}
