// Plays 16-bit mono pieces as they come.

const LEAD_SECONDS = 0.08;

export class Player {
  #context;
  #sources = new Set();
  #end = 0; // The sample of the context's clock at which the audio so far ends.
  #length = 0;
  #drained = null;
  gaps = 0;

  /** Needs a user's gesture. At the audio's own rate no piece is resampled alone, so the joins are exact. */
  constructor(sampleRate) {
    this.#context = new AudioContext({ sampleRate });
  }

  get #now() {
    return Math.ceil(this.#context.currentTime * this.#context.sampleRate);
  }

  /** Samples played so far. */
  get position() {
    return Math.max(this.#length - Math.max(this.#end - this.#now, 0), 0);
  }

  add(samples) {
    const context = this.#context;
    const buffer = context.createBuffer(1, samples.length, context.sampleRate);
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    if (this.#end <= this.#now) {
      if (this.#length) this.gaps += 1;
      this.#end = this.#now + Math.round(LEAD_SECONDS * context.sampleRate);
    }
    const source = new AudioBufferSourceNode(context, { buffer });
    source.onended = () => {
      this.#sources.delete(source);
      if (!this.#sources.size) this.#drained?.();
    };
    source.connect(context.destination);
    source.start(this.#end / context.sampleRate);
    this.#sources.add(source);
    this.#end += samples.length;
    this.#length += samples.length;
  }

  /** Waits until all has been played. */
  drain(signal) {
    return new Promise((resolve, reject) => {
      signal?.throwIfAborted();
      signal?.addEventListener("abort", () => reject(signal.reason));
      this.#drained = resolve;
      if (!this.#sources.size) resolve();
    });
  }

  /** Falls silent at once, and counts anew. */
  clear() {
    for (const source of this.#sources) source.stop();
    this.#sources.clear();
    this.#end = this.#length = this.gaps = 0;
  }

  close() {
    this.#context.close();
  }
}
