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
    // As above.
  }
}

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** A GET, or a POST if there is a body. Any status but success is thrown as a Refusal. */
export async function call(path, body, signal) {
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  if (body) headers["content-type"] = "application/json";
  const options = { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body), signal };
  const response = await fetch(path, { ...options, cache: "no-store" }).catch(lost);
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  let message = reply?.error?.message ?? `The server answered ${response.status}.`;
  if (response.status === 429) {
    const seconds = Number(response.headers.get("retry-after"));
    message = `The server is busy. Try again ${seconds ? `in ${seconds} s` : "shortly"}.`;
  }
  throw new Refusal(response.status, message);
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
  throw error.name === "AbortError" ? error : new Error("The connection to the server was lost.");
}
