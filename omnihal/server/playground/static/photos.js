import { dataUrl, element, inMemory } from "./dom.js";

/** The photos that a form will send, as thumbnails that can be removed. `tray` holds a button, a file input and a list. */
export class Photos {
  #list;
  #limits;
  #runner;
  files = [];
  /** Settles when all that were chosen are in `files`. */
  read = Promise.resolve();

  constructor(tray, runner) {
    const input = tray.querySelector("input");
    this.#list = tray.querySelector("ul");
    this.#runner = runner;
    tray.querySelector("button").addEventListener("click", () => input.click());
    input.addEventListener("change", () => {
      this.#add([...input.files]);
      input.value = "";
    });
    tray.closest("form").addEventListener("paste", (event) => {
      const pasted = [...event.clipboardData.files].filter((file) => file.type.startsWith("image/"));
      if (pasted.length && this.#limits) this.#add(pasted);
    });
  }

  /** `limits` is null for a model that cannot see. */
  offer(limits) {
    this.#limits = limits;
    this.#list.parentElement.hidden = !limits;
    if (!limits) this.set([]);
  }

  #add(chosen) {
    const copy = async () => {
      this.check([...this.files, ...chosen]);
      const copies = await Promise.all(chosen.map(inMemory));
      this.set([...this.files, ...copies]);
    };
    this.read = this.read.then(copy).catch((error) => this.#runner.report(error));
  }

  set(files) {
    this.files = files;
    const items = files.map((file, index) => {
      const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "×");
      remove.addEventListener("click", () => {
        this.set(this.files.filter((_, other) => other !== index));
        this.#runner.report(null);
        this.#list.parentElement.querySelector(":scope > button").focus();
      });
      return element("li", {}, thumbnail(file), remove);
    });
    this.#list.replaceChildren(...items);
  }

  /** Throws if the server would refuse so much. */
  check(files) {
    const most = this.#limits.max_photo_bytes;
    if (files.reduce((sum, file) => sum + file.size, 0) > most) {
      throw new Error(`The photos are larger than ${Math.floor(most / 2 ** 20)} MiB together. Send fewer.`);
    }
  }
}

export const dataUrls = (files) => Promise.all(files.map(dataUrl));

export function thumbnail(file) {
  const image = element("img", { src: URL.createObjectURL(file), alt: file.name, className: "thumbnail" });
  image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
  return image;
}
