import { offerOptions } from "./dom.js";

/** A form's choice among the served models of some kinds. With only one, there is nothing to see. */
export class ModelChoice {
  #select;
  #kinds;
  #changed;
  #models = [];

  /** `changed` hears of the model whenever it, or what the server says of it, may be another. */
  constructor(form, kinds, changed = () => {}) {
    this.#select = form.elements.model;
    this.#kinds = kinds;
    this.#changed = changed;
    this.#select.addEventListener("change", () => changed(this.model));
  }

  get model() {
    return this.#models.find(({ id }) => id === this.#select.value) ?? this.#models[0];
  }

  /** False if the server has no such model. */
  offer({ models }) {
    this.#models = this.#kinds.flatMap((kind) => models.filter((model) => model.kind === kind));
    const choices = this.#models.length > 1 ? this.#models : [];
    offerOptions(this.#select, choices.map(({ id }) => [id, id]));
    this.#select.closest("label").hidden = !choices.length;
    if (this.model) this.#changed(this.model);
    return Boolean(this.model);
  }
}
