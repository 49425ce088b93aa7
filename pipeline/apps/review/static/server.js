import { getElement, showError } from "./dom.js";

const token = new URLSearchParams(location.search).get("token") ?? "";

/** @type {(path: string, query?: Record<string, string | number | boolean>) => string} */
export const buildUrl = (path, query = {}) => {
  const pairs = Object.entries({ ...query, token }).map(([name, value]) => [name, String(value)]);
  return `${path}?${new URLSearchParams(pairs)}`;
};

/** @type {(url: string, options?: RequestInit) => Promise<Response>} */
export const sendRequest = async (url, options) => {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The server is not responding. Start `webly review` again, and open the URL that it prints.");
  });
  if (response.ok) return response;
  // Only the app's own errors are JSON. Others are from a proxy, or from the HTTP parser for an oversized URL.
  const { error, ...details } = await response.json().catch(() => ({}));
  const message = error ?? "The request did not reach the app. Shorten any long text, or check the tunnel or proxy.";
  throw Object.assign(new Error(message, { cause: response.status }), details);
};

/** @type {(path: string, query?: Record<string, string | number | boolean>) => Promise<any>} */
export const getJson = async (path, query) => (await sendRequest(buildUrl(`/api/${path}`, query))).json();

/** @type {(path: string, body: object) => Promise<any>} */
export const postJson = async (path, body) => {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return (await sendRequest(buildUrl(`/api/${path}`), options)).json();
};

// An annotation stays in localStorage until the server has written it, so a server crash loses none.
let outboxPrefix = "";
let retryTimer = 0;
let lastOutboxTime = 0;
/** @type {Map<string, AnnotationResponse | Error | undefined>} by key, for the calls that await them */
const outboxResults = new Map();

/**
 * Parses an outbox value. That of releases 0.1 and 0.2 is a bare verdict, or empty for a withdrawal.
 * @type {(value: string) => {verdict: string | null, time: number, expected?: Verdict}}
 */
const parseOutboxValue = (value) => (value.startsWith("{") ? JSON.parse(value) : { verdict: value || null, time: 0 });

/** Returns the keys and values of the unsent annotations, oldest first. */
const listOutbox = () =>
  Object.entries(localStorage)
    .filter(([key]) => key.startsWith(outboxPrefix))
    .sort(([, a], [, b]) => parseOutboxValue(a).time - parseOutboxValue(b).time);

/**
 * Sends one annotation. Throws unless the server either stored it or rejected it as invalid or conflicting.
 * @type {(key: string, value: string) => Promise<void>}
 */
const sendOutboxEntry = async (key, value) => {
  const [id, concept, start, end] = JSON.parse(key.slice(outboxPrefix.length));
  const { verdict, expected } = parseOutboxValue(value);
  const result = await postJson("annotations", { id, concept, verdict, start, end, expected }).catch((error) => {
    if ([400, 409, 413].includes(error.cause)) return error;
    throw error;
  });
  localStorage.removeItem(key);
  if (outboxResults.has(key)) outboxResults.set(key, result);
  if (result instanceof Error) showError(result);
  else document.dispatchEvent(new CustomEvent("annotated", { detail: result }));
  getElement("save-status").textContent = result instanceof Error ? "" : "All annotations are saved";
};

async function sendOutbox() {
  const isRetry = retryTimer !== 0;
  clearTimeout(retryTimer);
  retryTimer = 0;
  const previousError = getElement("error").textContent;
  try {
    for (const [key, value] of listOutbox()) await sendOutboxEntry(key, value);
    if (isRetry && getElement("error").textContent === previousError) showError(null);
  } catch (error) {
    showError(`${/** @type {Error} */ (error).message} This browser keeps your annotations until they can be saved.`);
    getElement("save-status").textContent = "Not saved yet";
    retryTimer = setTimeout(flushOutbox, 2000);
  }
}

/** Tabs share the outbox, so a lock keeps them from sending a pair's annotations out of order. */
function flushOutbox() {
  return navigator.locks.request(outboxPrefix, sendOutbox);
}

/** @type {Backend} */
export const serverBackend = {
  isOnline: true,
  async getOverview() {
    if (!outboxPrefix) {
      outboxPrefix = `webly unsent ${(await getJson("status")).outboxKey} `;
      await flushOutbox();
    }
    return getJson("overview");
  },
  getConceptPage: (concept) => getJson("concept", { concept }),
  findByTitle: (text, concept, offset) => getJson("find", { text, concept, offset }),
  async annotateVideo(id, concept, verdict, { interval, expected } = {}) {
    lastOutboxTime = Math.max(Date.now(), lastOutboxTime + 1);
    // Each change has its own key. A tab's view of localStorage may lag, so it would delete another's newer value.
    const key = outboxPrefix + JSON.stringify([id, concept, interval?.start, interval?.end, lastOutboxTime]);
    localStorage.setItem(key, JSON.stringify({ verdict, time: lastOutboxTime, expected }));
    outboxResults.set(key, undefined);
    await flushOutbox();
    const result = outboxResults.get(key);
    outboxResults.delete(key);
    if (result instanceof Error) throw result;
    return result;
  },
  getStripUrl: ({ id, start, end }) => buildUrl("/media/strip", { id, start: start ?? 0, end: end ?? 0 }),
};
