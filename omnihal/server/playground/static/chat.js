import { call, events } from "./api.js";
import { byId, duration, numberIn, showFigures } from "./dom.js";
import { ModelChoice } from "./models.js";
import { dataUrls, Photos } from "./photos.js";
import { CUT_OFF, Runner } from "./runner.js";
import { Turns } from "./turns.js";

const NO_FIGURES = { "First token": null, "Tokens a second": null, "Prompt tokens": null, "Reply tokens": null };

export function startChat(after) {
  const form = byId("chat");
  const runner = new Runner(form, after);
  const log = new Turns(byId("turns"));
  const draft = byId("message");
  const photos = new Photos(byId("attached"), runner);
  const choice = new ModelChoice(form, ["text", "image"], (model) => photos.offer(model.image));
  let history = [];

  /** Gives the reason why the reply ended. */
  async function stream(turns, write, signal) {
    const { id, image } = choice.model;
    if (image) photos.check(turns.flatMap((turn) => turn.files ?? []));
    // A model that cannot see may take over a chat that has photos.
    const messages = await Promise.all(turns.map((turn) => message(image ? turn : { ...turn, files: [] })));
    const sent = performance.now();
    const figures = { ...NO_FIGURES };
    let first = null;
    let reason = null;
    showFigures(form, figures);
    for await (const event of events(await call("v1/chat/completions", request(id, messages), signal))) {
      const [{ delta = {}, finish_reason } = {}] = event.choices;
      reason ??= finish_reason;
      if (delta.reasoning || delta.content) {
        first ??= performance.now();
        figures["First token"] = duration(first - sent);
        runner.say(delta.content ? "Writing…" : "Thinking…");
      }
      if (delta.content) write(delta.content);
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
    return reason;
  }

  async function send(signal) {
    const turns = history; // New chat replaces the array, and this turn must not enter the new one.
    await photos.read;
    signal.throwIfAborted();
    const asked = { role: "user", content: draft.value, files: photos.files };
    const reply = { role: "assistant", content: "" };
    const question = log.add("user", asked.content, asked.files);
    const answer = log.add("assistant");
    draft.value = "";
    photos.set([]);
    runner.say("Waiting for the first token…");
    log.busy = true;
    try {
      const reason = await stream([...turns, asked], (more) => log.write(answer, (reply.content += more)), signal);
      const flaw = reason === "length" ? CUT_OFF : reply.content.trim() ? null : "The reply was empty";
      if (flaw) log.note(answer, flaw);
      turns.push(asked, reply);
      return flaw ?? "Done";
    } catch (error) {
      if (turns !== history) return "";
      if (reply.content) {
        log.note(answer, signal.aborted ? "Stopped" : "Cut off by an error");
        turns.push(asked, reply);
      } else {
        question.remove();
        answer.remove();
        draft.value = [asked.content, draft.value].filter(Boolean).join("\n");
        photos.set([...asked.files, ...photos.files]);
      }
      throw error;
    } finally {
      log.busy = false;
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
    history = [];
    runner.stop();
    log.clear();
    draft.value = "";
    photos.set([]);
    runner.report(null);
    runner.say("");
    showFigures(form, NO_FIGURES);
    draft.focus();
  });
  showFigures(form, NO_FIGURES);
  return (info) => choice.offer(info);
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
