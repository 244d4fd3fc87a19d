import { call, events } from "./api.js";
import { byId, dataUrl, decoded, download, duration, showFigures } from "./dom.js";
import { Player } from "./player.js";
import { Recording } from "./recording.js";
import { Runner } from "./runner.js";

const NO_FIGURES = { "First audio": null, Length: null, "Times real time": null, "Gaps in playback": null };

export function startSpeech(abilities, after) {
  const form = byId("speech");
  const runner = new Runner(form, after);
  let recording = new Recording(abilities.sample_rate);
  let player = null;

  function draw() {
    recording.draw(byId("waveform"), player?.position);
  }

  function animate() {
    draw();
    if (player) requestAnimationFrame(animate);
  }

  function play(feed) {
    runner.run(async (signal) => {
      player = new Player(abilities.sample_rate);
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
      }
    });
  }

  async function speak(signal) {
    runner.say("Waiting for audio…");
    const body = await request(abilities);
    const sent = performance.now();
    const response = await call("v1/audio/speech", body, signal);
    recording = new Recording(abilities.sample_rate);
    byId("download").disabled = true;
    showFigures(form, NO_FIGURES);
    let first = null;
    for await (const event of events(response)) {
      if (event.type === "speech.audio.done") {
        byId("download").disabled = !recording.length;
        return event.finish_reason === "length" ? "Cut off at the length limit" : "Done";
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
    play(speak);
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  byId("replay").addEventListener("click", () => {
    play(() => {
      runner.say("Playing…");
      for (const samples of recording.pieces) player.add(samples);
      return "Done";
    });
    runner.stopButton.focus();
  });
  byId("download").addEventListener("click", () => download(recording.wav(), "speech.wav"));
  byId("speed").addEventListener("input", ({ target }) => {
    byId("speed-shown").textContent = `${target.valueAsNumber.toFixed(2)}×`;
  });
  new ResizeObserver(draw).observe(byId("waveform"));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  offerFields(abilities);
  form.hidden = false;
  showFigures(form, NO_FIGURES);
}

function offerFields({ task, voices, languages, takes_instructions }) {
  const voice = byId("voice");
  voice.append(...voices.map((name) => new Option(name, name)));
  if (task === "base") voice.append(new Option("From a clip", ""));
  voice.closest("label").hidden = !voices.length;
  const others = languages.filter((name) => name.toLowerCase() !== "auto");
  const titled = (name) => name[0].toUpperCase() + name.slice(1);
  byId("language").append(new Option("Automatic", ""), ...others.map((name) => new Option(titled(name), name)));
  byId("instructions").closest("label").hidden = !takes_instructions;
  if (task === "voice_design") {
    byId("instructions-name").textContent = "Describe the voice";
    byId("instructions").required = true;
  }

  function offerClip() {
    byId("clip").required = task === "base" && !voice.value;
    byId("reference").hidden = !byId("clip").required;
  }

  voice.addEventListener("change", offerClip);
  offerClip();
}

async function request({ max_clip_bytes }) {
  const given = (id) => byId(id).value.trim() || undefined;
  const body = {
    input: byId("text").value,
    voice: given("voice"),
    language: given("language"),
    instructions: given("instructions"),
    speed: byId("speed").valueAsNumber,
    response_format: "pcm",
    stream_format: "sse",
  };
  if (!byId("clip").required) return body;
  const [clip] = byId("clip").files;
  if (clip.size > max_clip_bytes) {
    throw new Error(`The clip is larger than ${Math.floor(max_clip_bytes / 2 ** 20)} MiB. Choose a shorter one.`);
  }
  const transcript = given("transcript");
  return { ...body, ref_audio: await dataUrl(clip), ref_text: transcript, x_vector_only_mode: !transcript };
}
