import { call, events } from "./api.js";
import { byId, duration, element, showFigures } from "./dom.js";
import { Runner } from "./runner.js";

const NO_FIGURES = { "First token": null, "Tokens a second": null, "Prompt tokens": null, "Reply tokens": null };

export function startChat(model, after) {
  const form = byId("chat");
  const runner = new Runner(form, after);
  const log = byId("turns");
  const draft = byId("message");
  let history = [];

  function addTurn(role, text) {
    const turn = element("article", { className: role, dir: "auto", textContent: text });
    turn.setAttribute("aria-label", role === "user" ? "You" : "The model");
    log.append(turn);
    log.scrollTop = log.scrollHeight;
    return turn;
  }

  async function stream(messages, answer, signal) {
    const sent = performance.now();
    const figures = { ...NO_FIGURES };
    let first = null;
    let reason = null;
    showFigures(figures);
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
      showFigures(figures);
    }
    if (!reason) throw new Error("The reply ended early.");
    return reason === "length" ? "Cut off at the length limit" : "Done";
  }

  async function send(signal) {
    const turns = history; // New chat replaces the array, and this turn must not enter the new one.
    const asked = { role: "user", content: draft.value };
    const question = addTurn("user", asked.content);
    const answer = addTurn("assistant", "");
    draft.value = "";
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
  showFigures(NO_FIGURES);
  form.hidden = false;
}

function request(model, turns) {
  const number = (id) => (byId(id).value ? byId(id).valueAsNumber : undefined);
  const system = byId("system").value.trim();
  return {
    model,
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    stream: true,
    stream_options: { include_usage: true },
  };
}
