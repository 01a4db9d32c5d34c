// The HTTP client for the silo that served the page.

import { getStoredToken, promptForToken } from "./token.js";

const REQUEST_TIMEOUT_MS = 15_000;
// The silo sends a keep-alive comment on an idle stream every 10 s.
const STREAM_IDLE_TIMEOUT_MS = 30_000;

/** The agent's key goes in the query string, as a path cannot contain the keys `.` and `..`. */
export function buildAgentPath(collection, address, suffix = "", query = {}) {
  const [typeName, key] = splitAddress(address);
  const queryString = new URLSearchParams({ key, ...query });
  return `v1/${collection}/${encodeURIComponent(typeName)}/-${suffix}?${queryString}`;
}

export function splitAddress(address) {
  const slashIndex = address.indexOf("/");
  return slashIndex < 0 ? [address, ""] : [address.slice(0, slashIndex), address.slice(slashIndex + 1)];
}

export const getJson = (path) => fetchJson(path, {});
export const postJson = (path, body) => fetchJson(path, { method: "POST", body: JSON.stringify(body) });

async function fetchJson(path, options) {
  const response = await fetchWithToken(path, () => ({
    ...options,
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  }));
  return JSON.parse(await response.text(), preserveLargeIntegers);
}

/** A JSON reviver. As a double, a 64-bit id in an agent's state would show the wrong digits. */
function preserveLargeIntegers(_, value, context) {
  const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isRounded && context && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
}

/** After a 401, prompts for a token and retries. Each attempt calls `createOptions` again. */
async function fetchWithToken(path, createOptions) {
  for (;;) {
    const options = createOptions();
    const token = getStoredToken();
    const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
    const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
      throw new Error(`The silo at ${location.host} is not responding.`);
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const fallback = { title: `HTTP ${response.status}`, detail: response.statusText };
      throw createError(await response.json().catch(() => fallback));
    }
    if (token === getStoredToken()) await promptForToken();
  }
}

const createError = (problem) => new Error(`${problem.title}: ${problem.detail}`);

/** Yields batches of server-sent events. EventSource is not used because it cannot send a token. */
export async function* readEventBatches(path, lastEventId, signal) {
  const headers = lastEventId ? { "Last-Event-ID": lastEventId } : {};
  const response = await fetchWithToken(path, () => ({ headers, signal }));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialBlock = "";
  for (;;) {
    const idleTimer = setTimeout(() => reader.cancel(), STREAM_IDLE_TIMEOUT_MS);
    const { value, done } = await reader.read().finally(() => clearTimeout(idleTimer));
    if (done) return;
    const blocks = (partialBlock + value).split("\n\n");
    partialBlock = blocks.pop();
    const events = blocks.map(parseEvent).filter(({ event: kind }) => kind);
    const errorEvent = events.find(({ event: kind }) => kind === "error");
    yield events.filter((event) => event !== errorEvent);
    if (errorEvent) throw createError(errorEvent.data);
  }
}

function parseEvent(block) {
  const fields = {};
  for (const line of block.split("\n")) {
    const colonIndex = line.indexOf(": ");
    if (colonIndex > 0) fields[line.slice(0, colonIndex)] = line.slice(colonIndex + 2);
  }
  return { ...fields, data: fields.data && JSON.parse(fields.data, preserveLargeIntegers) };
}
