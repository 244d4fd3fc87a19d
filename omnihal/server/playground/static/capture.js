// Runs on the audio thread: turns the microphone's samples into 16-bit pieces at the server's rate.

const PIECE_SECONDS = 0.04;

class Capture extends AudioWorkletProcessor {
  #sum = 0;
  #weight = 0;
  #filled = 0;

  constructor({ processorOptions: { rate } }) {
    super();
    this.step = sampleRate / rate;
    this.piece = new Int16Array(rate * PIECE_SECONDS);
  }

  /** Each sample that goes out is the mean of the stretch of input that it stands for. */
  process([[samples = []]]) {
    for (const sample of samples) {
      let left = 1;
      while (this.#weight + left >= this.step) {
        const share = this.step - this.#weight;
        this.#add((this.#sum + sample * share) / this.step);
        left -= share;
        this.#sum = this.#weight = 0;
      }
      this.#sum += sample * left;
      this.#weight += left;
    }
    return true;
  }

  #add(sample) {
    this.piece[this.#filled++] = Math.max(-32768, Math.min(32767, Math.round(sample * 32768)));
    if (this.#filled < this.piece.length) return;
    this.port.postMessage(this.piece);
    this.#filled = 0;
  }
}

registerProcessor("capture", Capture);
