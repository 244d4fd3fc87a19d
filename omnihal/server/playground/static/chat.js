import { call, events } from "./api.js";
import { byId, duration, element, numberIn, showFigures } from "./dom.js";
import { dataUrls, Photos, thumbnail } from "./photos.js";
import { Runner } from "./runner.js";

const NO_FIGURES = { "First token": null, "Tokens a second": null, "Prompt tokens": null, "Reply tokens": null };

/** `sight` is null for a model that reads only text. */
export function startChat(model, sight, after) {
  const form = byId("chat");
  const runner = new Runner(form, after);
  const log = byId("turns");
  const draft = byId("message");
  const photos = sight && new Photos(byId("attached"), sight);
  let history = [];

  function addTurn(role, text, files = []) {
    const turn = element("article", { className: role, dir: "auto" });
    if (files.length) turn.append(element("div", {}, ...files.map(thumbnail)));
    if (text) turn.append(text);
    turn.setAttribute("aria-label", role === "user" ? "You" : "The model");
    log.append(turn);
    log.scrollTop = log.scrollHeight;
    return turn;
  }

  async function stream(turns, answer, signal) {
    photos?.check(turns.flatMap((turn) => turn.files ?? []));
    const messages = await Promise.all(turns.map(message));
    const sent = performance.now();
    const figures = { ...NO_FIGURES };
    let first = null;
    let reason = null;
    showFigures(form, figures);
    for await (const event of events(await call("v1/chat/completions", request(model, messages), signal))) {
      const [choice] = event.choices;
      reason ??= choice?.finish_reason;
      if (choice?.delta.content) {
        first ??= performance.now();
        figures["First token"] = duration(first - sent);
        const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
        answer.append(choice.delta.content);
        if (following) log.scrollTop = log.scrollHeight;
        runner.say("Writing…");
      }
      if (event.usage) {
        const { prompt_tokens, completion_tokens } = event.usage;
        const seconds = (performance.now() - sent) / 1000;
        figures["Tokens a second"] = (completion_tokens / seconds).toFixed(1);
        figures["Prompt tokens"] = String(prompt_tokens);
        figures["Reply tokens"] = String(completion_tokens);
      }
      showFigures(form, figures);
    }
    if (!reason) throw new Error("The reply ended early.");
    return reason === "length" ? "Cut off at the length limit" : "Done";
  }

  async function send(signal) {
    const turns = history; // New chat replaces the array, and this turn must not enter the new one.
    const asked = { role: "user", content: draft.value, files: photos?.files };
    const question = addTurn("user", asked.content, asked.files);
    const answer = addTurn("assistant", "");
    draft.value = "";
    photos?.set([]);
    runner.say("Waiting for the first token…");
    log.setAttribute("aria-busy", true); // A screen reader then reads the reply whole.
    try {
      return await stream([...turns, asked], answer, signal);
    } finally {
      log.setAttribute("aria-busy", false);
      if (answer.textContent) {
        turns.push(asked, { role: "assistant", content: answer.textContent });
      } else {
        question.remove();
        answer.remove();
        draft.value = [asked.content, draft.value].filter(Boolean).join("\n");
        photos?.set([...asked.files, ...photos.files]);
      }
    }
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    runner.run(send);
  });
  // A field that is folded away cannot show what is wrong with it.
  form.querySelector("details").addEventListener("invalid", (event) => (event.currentTarget.open = true), true);
  draft.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  byId("clear").addEventListener("click", () => {
    runner.stop();
    history = [];
    log.replaceChildren();
    runner.problem.textContent = "";
    runner.say("");
    draft.focus();
  });
  form.hidden = false;
  showFigures(form, NO_FIGURES);
}

async function message({ role, content, files }) {
  if (!files?.length) return { role, content };
  const images = (await dataUrls(files)).map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...images, { type: "text", text: content }] };
}

function request(model, turns) {
  const system = byId("system").value.trim();
  return {
    model,
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    temperature: numberIn("temperature"),
    max_tokens: numberIn("max-tokens"),
    stream: true,
    stream_options: { include_usage: true },
  };
}
