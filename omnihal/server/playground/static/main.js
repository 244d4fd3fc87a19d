import { call, hasKey, setKey } from "./api.js";
import { startChat } from "./chat.js";
import { byId, element } from "./dom.js";
import { startImage } from "./image.js";
import { Runner } from "./runner.js";
import { startSpeech } from "./speech.js";
import { startTabs } from "./tabs.js";
import { startTalk } from "./talk.js";
import { startTranscribe } from "./transcribe.js";

const RETRY_MS = 1000;
const WATCH_MS = 3000;

// Each takes the server's description, shows what it offers, and says whether its tab has a model.
const offers = {
  talk: startTalk(refresh),
  speech: startSpeech(refresh),
  image: startImage(refresh),
  chat: startChat(refresh),
  transcribe: startTranscribe(refresh),
};
const showTabs = startTabs();
let shown = null;
let timer = null;
let newest = 0;

function show(view) {
  for (const id of ["waiting", "unlock", "workspace"]) byId(id).hidden = id !== view;
}

function askForKey() {
  show("unlock");
  byId("key-problem").textContent = hasKey() ? "The server did not accept that key." : "";
  byId("key").focus();
}

function showEngine(info) {
  const device = info.hardware ? `${info.device} · ${info.hardware}` : info.device;
  const facts = [
    ...info.models.map(({ id }) => element("li", { className: "model" }, id)),
    ...[device, info.dtype].map((fact) => element("li", {}, fact)),
  ];
  if (info.simulated) facts.push(element("li", { className: "warning" }, "simulated"));
  byId("facts").replaceChildren(...facts);
  byId("simulated").hidden = !info.simulated;
  const count = info.fallbacks.length;
  byId("engine-summary").textContent =
    `as this engine chose them, with ${count || "no"} fallback${count === 1 ? "" : "s"}`;
  byId("fallbacks").replaceChildren(...info.fallbacks.map((fallback) => element("li", {}, fallback)));
  const why = (use) => use.reason || (use.kernel === "its parts" ? "No fused kernel on offer" : "First choice");
  const rows = info.kernels.map((use) => [use.op, use.dtype, use.kernel, use.shapes, why(use)]);
  const cells = (row) => row.map((cell) => element("td", {}, cell));
  byId("kernels").replaceChildren(...rows.map((row) => element("tr", {}, ...cells(row))));
}

/** What is on the page stays there while the server is away. */
function showAbsence(error) {
  const message = error.status === 503 ? `Waiting: ${error.message}` : `${error.message} Trying again…`;
  const place = byId(shown ? "away" : "waiting");
  if (place.textContent !== message) place.textContent = message;
  show(shown ? "workspace" : "waiting");
  byId("away").hidden = !shown;
}

function showServer(text) {
  const unlocked = !byId("unlock").hidden;
  byId("key-problem").textContent = "";
  byId("away").hidden = true;
  show("workspace");
  if (text !== shown) {
    const info = JSON.parse((shown = text));
    showEngine(info);
    showTabs(Object.keys(offers).filter((id) => offers[id](info)));
  }
  if (unlocked) document.querySelector("#workspace form:not([hidden]) :is(textarea, .primary)")?.focus();
}

/** Follows the server, which may restart with other models or another key. `failure` is a request's. */
async function refresh(failure) {
  clearTimeout(timer);
  const turn = ++newest;
  const reply = await call("playground/info").then((response) => response.text()).catch((error) => error);
  if (turn !== newest) return;
  if (reply.status === 401) return askForKey();
  if (reply instanceof Error) showAbsence(reply);
  else {
    showServer(reply);
    if (!failure) Runner.serverIsBack();
  }
  timer = setTimeout(() => document.hidden || refresh(), reply instanceof Error ? RETRY_MS : WATCH_MS);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  refresh();
});
byId("key").addEventListener("input", () => (byId("key-problem").textContent = ""));
document.addEventListener("visibilitychange", () => document.hidden || !byId("unlock").hidden || refresh());
refresh();
