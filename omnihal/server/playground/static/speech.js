import { call, events } from "./api.js";
import { byId, decoded, download, duration, given, offerOptions, showFigures } from "./dom.js";
import { ModelChoice } from "./models.js";
import { Player } from "./player.js";
import { Recording } from "./recording.js";
import { CUT_OFF, Runner } from "./runner.js";
import { Voices } from "./voices.js";

const NO_FIGURES = { "First audio": null, Length: null, "Times real time": null, "Gaps in playback": null };

export function startSpeech(after) {
  const form = byId("speech");
  const runner = new Runner(form, after);
  const voices = new Voices(runner);
  const choice = new ModelChoice(form, ["speech"], ({ speech }) => {
    voices.offer(speech);
    offerFields(speech);
  });
  let recording = new Recording(1);
  let player = null;

  function draw() {
    recording.draw(byId("waveform"), player?.position);
  }

  function animate() {
    draw();
    if (player) requestAnimationFrame(animate);
  }

  function play(sampleRate, feed) {
    runner.run(async (signal) => {
      player = new Player(sampleRate);
      byId("replay").disabled = true;
      animate();
      try {
        const status = await feed(signal);
        await player.drain(signal);
        return status;
      } finally {
        player.close();
        player = null;
        byId("replay").disabled = byId("download").disabled = !recording.length;
        byId("audio-flaw").textContent = recording.length ? recording.flaw : "";
      }
    });
  }

  async function speak(signal) {
    runner.say("Waiting for audio…");
    const { id, speech } = choice.model;
    const body = { model: id, ...request(), ...(await voices.fields()) };
    const sent = performance.now();
    const response = await call("v1/audio/speech", body, signal);
    recording = new Recording(speech.sample_rate);
    byId("audio-flaw").textContent = "";
    byId("download").disabled = true;
    showFigures(form, NO_FIGURES);
    let first = null;
    for await (const event of events(response)) {
      if (event.type === "speech.audio.done") {
        byId("download").disabled = !recording.length;
        recording.flaw = event.finish_reason === "length" ? CUT_OFF : null;
        return recording.flaw ?? "Done";
      }
      const samples = new Int16Array(decoded(event.audio).buffer);
      if (!samples.length) continue;
      const elapsed = performance.now() - sent;
      first ??= elapsed;
      player.add(samples);
      recording.add(samples);
      runner.say("Playing…");
      showFigures(form, {
        "First audio": duration(first),
        Length: `${recording.seconds.toFixed(2)} s`,
        "Times real time": ((recording.seconds * 1000) / elapsed).toFixed(1),
        "Gaps in playback": String(player.gaps),
      });
    }
    throw new Error("The audio ended early.");
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    play(choice.model.speech.sample_rate, speak);
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  byId("replay").addEventListener("click", () => {
    play(recording.sampleRate, () => {
      runner.say("Playing…");
      for (const samples of recording.pieces) player.add(samples);
      return recording.flaw ?? "Done";
    });
    runner.stopButton.focus();
  });
  byId("download").addEventListener("click", () => {
    download(recording.wav(), recording.flaw ? "speech-unfinished.wav" : "speech.wav");
  });
  byId("speed").addEventListener("input", ({ target }) => {
    byId("speed-shown").textContent = `${target.valueAsNumber.toFixed(2)}×`;
  });
  new ResizeObserver(draw).observe(byId("waveform"));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  showFigures(form, NO_FIGURES);
  return (info) => choice.offer(info);
}

function offerFields({ task, languages, takes_instructions }) {
  const others = languages.filter((name) => name.toLowerCase() !== "auto");
  const titled = (name) => name[0].toUpperCase() + name.slice(1);
  offerOptions(byId("language"), [["Automatic", ""], ...others.map((name) => [titled(name), name])]);
  const instructions = byId("instructions");
  instructions.closest("label").hidden = instructions.disabled = !takes_instructions;
  instructions.required = task === "voice_design";
  byId("instructions-name").textContent = instructions.required ? "Describe the voice" : "Instructions (optional)";
}

function request() {
  return {
    input: byId("text").value,
    language: given("language"),
    instructions: byId("instructions").disabled ? undefined : given("instructions"),
    speed: byId("speed").valueAsNumber,
    response_format: "pcm",
    stream_format: "sse",
  };
}
