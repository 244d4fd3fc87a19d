// What the forms share: one request at a time, Stop, a status and a problem.

export class Runner {
  #controller = null;

  /** `after` hears of each end, with the error if there was one. */
  constructor(form, after) {
    this.after = after;
    this.submit = form.querySelector(".primary");
    this.stopButton = form.elements.stop;
    this.status = form.querySelector("[role=status]");
    this.problem = form.querySelector("[role=alert]");
    this.stopButton.addEventListener("click", () => this.stop());
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing && !form.hidden) this.stop();
    });
  }

  say(status) {
    if (this.status.textContent !== status) this.status.textContent = status;
  }

  stop() {
    this.#controller?.abort();
  }

  /** `work` takes an abort signal, and gives the status to end on. */
  async run(work) {
    if (this.#controller) return;
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    this.problem.textContent = "";
    this.#setBusy(true);
    let failure = null;
    try {
      this.say(await work(signal));
    } catch (error) {
      failure = signal.aborted ? null : error;
      this.say(failure ? "" : "Stopped");
      this.problem.textContent = failure?.message ?? "";
    }
    this.#controller.abort();
    this.#controller = null;
    this.#setBusy(false);
    this.after(failure);
  }

  #setBusy(busy) {
    // A button that is disabled outright loses the keyboard's focus.
    this.submit.setAttribute("aria-disabled", busy);
    if (document.activeElement === this.stopButton) this.submit.focus();
    this.stopButton.disabled = !busy;
  }
}
