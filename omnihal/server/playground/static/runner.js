// What the forms share: one request at a time, Stop, a status and a problem.

export const CUT_OFF = "Cut off at the length limit";

const ABOUT_THE_SERVER = [0, 401, 503];
const LEAST_BUSY_SECONDS = 5;

export class Runner {
  static #all = [];
  #controller = null;
  #failure = null;

  /** Takes down each problem that only said that the server was away, or wanted a key. */
  static serverIsBack() {
    for (const runner of Runner.#all) if (ABOUT_THE_SERVER.includes(runner.#failure?.status)) runner.report(null);
  }

  /** `after` hears of each end, with the error if there was one. */
  constructor(form, after) {
    this.after = after;
    this.submit = form.querySelector(".primary");
    this.stopButton = form.elements.stop;
    this.status = form.querySelector("[role=status]");
    this.problem = form.querySelector("[role=alert]");
    this.stopButton.addEventListener("click", () => this.stop());
    form.addEventListener("input", () => this.report(null)); // The problem was with what the form held before.
    Runner.#all.push(this);
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing && !form.hidden) this.stop();
    });
  }

  say(status) {
    if (this.status.textContent !== status) this.status.textContent = status;
  }

  /** Shows an error, or with null takes the last one down. */
  report(failure) {
    this.#failure = failure;
    this.problem.textContent = failure?.message ?? "";
    if (failure?.status !== 429) return;
    const seconds = Math.max(failure.seconds, LEAST_BUSY_SECONDS);
    setTimeout(() => this.#failure === failure && this.report(null), seconds * 1000);
  }

  stop() {
    this.#controller?.abort();
  }

  /** `work` takes an abort signal, and gives the status to end on. */
  async run(work) {
    if (this.#controller) return;
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    this.report(null);
    this.#setBusy(true);
    let failure = null;
    try {
      this.say(await work(signal));
    } catch (error) {
      failure = signal.aborted ? null : error;
      this.say(failure ? "" : "Stopped");
      this.report(failure);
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
