import { call, hasKey, setKey } from "./api.js";
import { startChat } from "./chat.js";
import { byId, element } from "./dom.js";
import { startImage } from "./image.js";
import { startSpeech } from "./speech.js";
import { startTabs } from "./tabs.js";

const RETRY_MS = 1000;
let started = false;

const readInfo = async () => (await call("playground/info")).json();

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
  const facts = [info.model, device, info.dtype].map((fact) => element("li", {}, fact));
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

function afterRequest(error) {
  if (error?.status === 401) askForKey();
  // A failure here leaves the last table in place; the next request reports it.
  else if (!error) readInfo().then(showEngine, () => {});
}

function start({ model, speech, image }) {
  if (speech) startSpeech(speech, afterRequest);
  else startChat(model, image, afterRequest);
  if (!image) return;
  startImage(image, afterRequest);
  startTabs();
}

async function connect() {
  let info;
  try {
    info = await readInfo();
  } catch (error) {
    if (error.status === 401) return askForKey();
    const message = error.status === 503 ? `Waiting: ${error.message}` : `${error.message} Trying again…`;
    if (byId("waiting").textContent !== message) byId("waiting").textContent = message;
    show("waiting");
    return setTimeout(connect, RETRY_MS);
  }
  const unlocked = !byId("unlock").hidden;
  showEngine(info);
  show("workspace");
  if (!started) start(info);
  started = true;
  if (unlocked) document.querySelector("#workspace form:not([hidden]) textarea").focus();
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  connect();
});
connect();
