import { Conversation } from "./conversation.js";
import { byId, given, offerOptions, showFigures } from "./dom.js";
import { Runner } from "./runner.js";
import { Turns } from "./turns.js";

const NO_FIGURES = { "First audio": null, "Gaps in playback": null };

export function startTalk(after) {
  const form = byId("talk");
  const runner = new Runner(form, after);
  const interrupt = byId("interrupt");
  const view = {
    log: new Turns(byId("spoken")),
    say: (status) => runner.say(status),
    report: (error) => runner.report(error),
    showFigures: (figures) => showFigures(form, figures),
    setSpeaking(speaking) {
      if (document.activeElement === interrupt) runner.stopButton.focus();
      interrupt.disabled = !speaking;
    },
  };
  let conversation = null;
  let speech = null;

  function talk(signal) {
    if (speech.task === "base" && !given("speaker")) {
      throw new Error("This model has no voice of its own. Save one in the Speech tab first.");
    }
    const description = byId("speaker-description").required ? given("speaker-description") : undefined;
    const output = { voice: given("speaker"), instructions: description };
    view.log.clear(); // The server forgets a conversation with its socket.
    conversation = new Conversation(view);
    form.elements.settings.disabled = byId("talk-tab").classList.toggle("live", true);
    return conversation.run({ instructions: given("role"), audio: { output } }, signal).finally(() => {
      form.elements.settings.disabled = byId("talk-tab").classList.toggle("live", false);
    });
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    runner.run(talk);
  });
  interrupt.addEventListener("click", () => conversation.interrupt());
  showFigures(form, NO_FIGURES);
  return (info) => {
    if (!info.conversation) return false;
    ({ speech } = info.models.find((model) => model.speech));
    offerOptions(byId("speaker"), speech.voices.map((name) => [name, name]));
    byId("speaker").closest("label").hidden = !speech.voices.length;
    byId("speaker-description").required = speech.task === "voice_design";
    byId("speaker-description").closest("label").hidden = speech.task !== "voice_design";
    return true;
  };
}
