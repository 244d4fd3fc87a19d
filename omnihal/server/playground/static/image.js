import { call, events } from "./api.js";
import { byId, decoded, download, duration, numberIn, showFigures } from "./dom.js";
import { ModelChoice } from "./models.js";
import { dataUrls, Photos } from "./photos.js";
import { Runner } from "./runner.js";

const NO_FIGURES = { Picture: null, "First preview": null, Size: null, Steps: null, Seed: null };
const PREVIEWS = 3;

export function startImage(after) {
  const form = byId("image");
  const runner = new Runner(form, after);
  const photos = new Photos(byId("to-edit"), runner);
  const choice = new ModelChoice(form, ["image"], ({ image }) => {
    photos.offer(image);
    offerDefaults(image.defaults);
  });
  const [picture, progress, thought] = ["picture", "progress", "thought"].map(byId);
  let result = null; // The last finished picture, with its figures and its thought.

  function show(file, alt) {
    URL.revokeObjectURL(picture.src);
    Object.assign(picture, { alt, hidden: !file }, file && { src: URL.createObjectURL(file) });
    byId("save").disabled = byId("edit-result").disabled = !file || file !== result?.file;
  }

  /** After a drawing that was stopped or failed, too, since its preview would pass for a picture. */
  function showResult() {
    progress.value = 0;
    show(result?.file, result ? "The picture" : "");
    thought.textContent = result?.thought ?? "";
    showFigures(form, result?.figures ?? NO_FIGURES);
  }

  /** On a phone, the form fills the screen above it. */
  const reveal = () => byId("frame").scrollIntoView({ block: "nearest" });

  function report({ stage, step, steps, thought: text }) {
    thought.append(text);
    thought.scrollTop = thought.scrollHeight;
    Object.assign(progress, { max: steps, value: step });
    runner.say(stage === "think" ? "Thinking…" : `Step ${step} of ${steps}`);
  }

  async function draw(signal) {
    runner.say("Waiting for the model…");
    const model = choice.model.id;
    await photos.read;
    photos.check(photos.files);
    const images = (await dataUrls(photos.files)).map((url) => ({ image_url: url }));
    const sent = performance.now();
    const path = `v1/images/${images.length ? "edits" : "generations"}`;
    const response = await call(path, { model, ...request(images) }, signal);
    const figures = { ...NO_FIGURES };
    thought.replaceChildren();
    reveal();
    for await (const event of events(response)) {
      const kind = event.type.split(".")[1];
      const elapsed = duration(performance.now() - sent);
      if (kind === "progress") {
        report(event);
        figures.Steps = String(event.steps);
      } else {
        const name = `picture-${event.seed ?? "preview"}.png`;
        const file = new File([decoded(event.b64_json)], name, { type: "image/png" });
        figures.Size = event.size.replace("x", " × ");
        if (kind === "completed" || !figures["First preview"]) picture.addEventListener("load", reveal, { once: true });
        if (kind === "completed") {
          Object.assign(figures, { Picture: elapsed, Seed: String(event.seed) });
          result = { file, figures, thought: thought.textContent };
          return "Done";
        }
        figures["First preview"] ??= elapsed;
        show(file, "A preview");
      }
      showFigures(form, figures);
    }
    throw new Error("The picture ended early.");
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    runner.run((signal) => draw(signal).finally(showResult));
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  byId("save").addEventListener("click", () => download(result.file, result.file.name));
  byId("edit-result").addEventListener("click", () => {
    photos.set([result.file]);
    byId("prompt").select();
  });
  showFigures(form, NO_FIGURES);
  return (info) => choice.offer(info);
}

function offerDefaults({ size, steps, cfg_scale }) {
  for (const [id, value] of Object.entries({ size: size?.join("x"), steps, guidance: cfg_scale })) {
    byId(id).placeholder = value ?? "Default";
  }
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
