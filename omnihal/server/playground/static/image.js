import { call, events } from "./api.js";
import { byId, decoded, download, duration, numberIn, showFigures } from "./dom.js";
import { dataUrls, Photos } from "./photos.js";
import { Runner } from "./runner.js";

const NO_FIGURES = { Picture: null, "First preview": null, Size: null, Steps: null, Seed: null };
const PREVIEWS = 3;

export function startImage(abilities, after) {
  const form = byId("image");
  const runner = new Runner(form, after);
  const photos = new Photos(byId("to-edit"), abilities);
  const [picture, progress, thought] = ["picture", "progress", "thought"].map(byId);
  let result = null;

  function show(event, finished) {
    const file = new File([decoded(event.b64_json)], `picture-${event.seed ?? "preview"}.png`, { type: "image/png" });
    URL.revokeObjectURL(picture.src);
    Object.assign(picture, { src: URL.createObjectURL(file), alt: finished ? "The picture" : "A preview", hidden: false });
    result = finished ? file : null;
    byId("save").disabled = byId("edit-result").disabled = !finished;
  }

  function report({ stage, step, steps, thought: text }) {
    thought.append(text);
    thought.scrollTop = thought.scrollHeight;
    Object.assign(progress, { max: steps, value: step });
    runner.say(stage === "think" ? "Thinking…" : `Step ${step} of ${steps}`);
  }

  async function draw(signal) {
    runner.say("Waiting for the model…");
    photos.check(photos.files);
    const images = (await dataUrls(photos.files)).map((url) => ({ image_url: url }));
    const sent = performance.now();
    const response = await call(`v1/images/${images.length ? "edits" : "generations"}`, request(images), signal);
    const figures = { ...NO_FIGURES };
    thought.replaceChildren();
    for await (const event of events(response)) {
      const kind = event.type.split(".")[1];
      const elapsed = duration(performance.now() - sent);
      if (kind === "progress") {
        report(event);
        figures.Steps = String(event.steps);
      } else {
        show(event, kind === "completed");
        figures.Size = event.size.replace("x", " × ");
        if (result) Object.assign(figures, { Picture: elapsed, Seed: String(event.seed) });
        else figures["First preview"] ??= elapsed;
      }
      showFigures(form, figures);
      if (kind === "completed") return "Done";
    }
    throw new Error("The picture ended early.");
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    runner.run((signal) => draw(signal).finally(() => (progress.value = 0)));
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  byId("save").addEventListener("click", () => download(result, result.name));
  byId("edit-result").addEventListener("click", () => {
    photos.set([result]);
    byId("prompt").select();
  });
  const { size, steps, cfg_scale } = abilities.defaults;
  for (const [id, value] of Object.entries({ size: size?.join("x"), steps, guidance: cfg_scale })) {
    byId(id).placeholder = value ?? "Default";
  }
  showFigures(form, NO_FIGURES);
}

function request(images) {
  return {
    prompt: byId("prompt").value,
    images: images.length ? images : undefined,
    size: byId("size").value.replace(/\s/g, "").replace("×", "x") || undefined,
    steps: numberIn("steps"),
    cfg_scale: numberIn("guidance"),
    seed: numberIn("seed"),
    think: byId("think").checked,
    stream: true,
    partial_images: PREVIEWS,
    progress: true,
  };
}
