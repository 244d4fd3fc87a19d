// Paths are relative, so the page also works under a route prefix.

const KEY = "omnihal-api-key";
let key = null;

try {
  key = sessionStorage.getItem(KEY);
} catch {
  // With storage blocked, the key lasts until a reload.
}

export const hasKey = () => Boolean(key);

export function setKey(value) {
  key = value;
  try {
    sessionStorage.setItem(KEY, value);
  } catch {
    // With storage blocked, the key lasts until a reload.
  }
}

export class Refusal extends Error {
  /** The status is 0 if there was no answer. `seconds` is how long the server asked for. */
  constructor(status, message, seconds = 0) {
    super(message);
    this.status = status;
    this.seconds = seconds;
  }
}

/** A GET, or a POST of JSON or of a FormData. Any status but success is thrown as a Refusal. */
export function call(path, body, signal) {
  if (!body) return send(path, { signal });
  if (body instanceof FormData) return send(path, { method: "POST", body, signal });
  return send(path, { method: "POST", body: JSON.stringify(body), signal }, { "content-type": "application/json" });
}

export const remove = (path) => send(path, { method: "DELETE" });

/** A WebSocket takes no header, so the key goes in a subprotocol, whose name allows few signs. */
export function openSocket(path) {
  const url = new URL(path, location.href);
  url.protocol = url.protocol.replace("http", "ws");
  const escaped = key && encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
  return new WebSocket(url, key ? ["realtime", `openai-insecure-api-key.${escaped}`] : []);
}

export const lostConnection = () => new Refusal(0, "The connection to the server was lost.");

async function send(path, options, headers = {}) {
  if (key) headers.authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(lost);
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  if (response.status === 429) {
    const seconds = Number(response.headers.get("retry-after"));
    throw new Refusal(429, `The server is busy. Try again ${seconds ? `in ${seconds} s` : "shortly"}.`, seconds);
  }
  throw new Refusal(response.status, reply?.error?.message ?? `The server answered ${response.status}.`);
}

/** The JSON of each server-sent event. An error event is thrown. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(lost);
    if (done) return;
    const lines = value.split("\n"); // A picture's line comes in many pieces, and is searched only once.
    lines[0] = pending + lines[0];
    pending = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data: {")) continue;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function lost(error) {
  throw error.name === "AbortError" ? error : lostConnection();
}
