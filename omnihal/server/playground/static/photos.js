import { dataUrl, element } from "./dom.js";

/** The photos that a form will send, as thumbnails that can be removed. `tray` holds a button, a file input and a list. */
export class Photos {
  #list;
  #limits;
  files = [];

  constructor(tray, limits) {
    const input = tray.querySelector("input");
    this.#list = tray.querySelector("ul");
    this.#limits = limits;
    tray.querySelector("button").addEventListener("click", () => input.click());
    input.addEventListener("change", () => {
      this.set([...this.files, ...input.files]);
      input.value = "";
    });
    tray.closest("form").addEventListener("paste", (event) => {
      const pasted = [...event.clipboardData.files].filter((file) => file.type.startsWith("image/"));
      if (pasted.length) this.set([...this.files, ...pasted]);
    });
    tray.hidden = false;
  }

  set(files) {
    this.files = files;
    const items = files.map((file, index) => {
      const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "×");
      remove.addEventListener("click", () => {
        this.set(this.files.filter((_, other) => other !== index));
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
