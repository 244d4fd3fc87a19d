import { call } from "./api.js";
import { byId, duration, showFigures } from "./dom.js";
import { ModelChoice } from "./models.js";
import { Runner } from "./runner.js";

const NO_FIGURES = { Transcript: null, Length: null, "Language heard": null };

export function startTranscribe(after) {
  const form = byId("transcribe");
  const runner = new Runner(form, after);
  const choice = new ModelChoice(form, ["transcription"]);

  async function transcribe(signal) {
    const [file] = byId("recording").files;
    const body = new FormData();
    for (const [name, value] of Object.entries({ model: choice.model.id, response_format: "verbose_json", file })) {
      body.set(name, value);
    }
    runner.say("Listening…");
    const sent = performance.now();
    const result = await (await call("v1/audio/transcriptions", body, signal)).json();
    byId("heard").textContent = result.text.trim();
    showFigures(form, {
      Transcript: duration(performance.now() - sent),
      Length: `${result.duration.toFixed(2)} s`,
      "Language heard": result.language,
    });
    return result.text.trim() ? "Done" : "No speech was heard";
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    runner.run(transcribe);
  });
  showFigures(form, NO_FIGURES);
  return (info) => choice.offer(info);
}
