// The Speech tab's choice of voice, and the clips that a Base checkpoint clones and saves.

import { call, remove } from "./api.js";
import { byId, dataUrl, given, inMemory, offerOptions } from "./dom.js";

export class Voices {
  #select = byId("voice");
  #abilities = null;

  constructor(runner) {
    this.#select.addEventListener("change", () => this.#showFields());
    byId("save-voice").addEventListener("click", () => {
      if (byId("clip").reportValidity()) runner.run((signal) => this.#save(signal));
    });
    byId("voice-name").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.isComposing) return;
      event.preventDefault();
      byId("save-voice").click();
    });
    byId("delete-voice").addEventListener("click", () => {
      const name = this.#select.value;
      if (confirm(`Delete “${name}” and its clip from the server?`)) runner.run(() => this.#delete(name));
    });
  }

  offer(abilities) {
    const { task, voices } = (this.#abilities = abilities);
    const fromClip = task === "base" ? [["From a clip", ""]] : [];
    offerOptions(this.#select, [...voices.map((name) => [name, name]), ...fromClip]);
    this.#select.closest("label").hidden = !voices.length;
    this.#showFields();
  }

  /** The fields of a request for speech. */
  async fields() {
    if (!byId("clip").required) return { voice: given("voice") };
    const transcript = given("transcript");
    const x_vector_only_mode = !transcript && !this.#abilities.hears_clips;
    return { ref_audio: await dataUrl(this.#clip()), ref_text: transcript, x_vector_only_mode };
  }

  #showFields() {
    const clones = this.#abilities.task === "base";
    byId("clip").required = clones && !this.#select.value;
    byId("reference").hidden = !byId("clip").required;
    byId("delete-voice").hidden = !clones || !this.#select.value;
  }

  #clip() {
    const [clip] = byId("clip").files;
    const most = this.#abilities.max_clip_bytes;
    if (clip.size <= most) return clip;
    throw new Error(`The clip is larger than ${Math.floor(most / 2 ** 20)} MiB. Choose a shorter one.`);
  }

  async #save(signal) {
    if (!given("voice-name")) throw new Error("Give the voice a name to save it under.");
    const body = new FormData();
    body.set("name", given("voice-name"));
    body.set("ref_text", given("transcript") ?? "");
    body.set("audio_sample", await inMemory(this.#clip()));
    const response = await call("v1/audio/voices", body, signal).catch((error) => {
      throw error.status === 409 ? new Error("A voice has that name. Delete it, or choose another name.") : error;
    });
    const { name } = await response.json();
    this.offer({ ...this.#abilities, voices: [...this.#abilities.voices, name] });
    this.#select.value = name;
    byId("voice-name").value = "";
    this.#showFields();
    this.#select.focus();
    return `Saved ${name}`;
  }

  async #delete(name) {
    await remove(`v1/audio/voices/${encodeURIComponent(name)}`);
    this.offer({ ...this.#abilities, voices: this.#abilities.voices.filter((other) => other !== name) });
    byId("text").focus();
    return `Deleted ${name}`;
  }
}
