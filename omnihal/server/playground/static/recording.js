// The audio of one request: its waveform, and its file.

const BLOCK = 240; // Samples that one peak stands for.
const BAR = 4; // CSS pixels from one bar to the next.

export class Recording {
  pieces = [];
  length = 0;
  /** Why it lacks its end, or null once it is whole. */
  flaw = "The audio is not complete";
  #peaks = [];

  constructor(sampleRate) {
    this.sampleRate = sampleRate;
  }

  get seconds() {
    return this.length / this.sampleRate;
  }

  add(samples) {
    this.pieces.push(samples);
    for (const sample of samples) {
      const block = Math.floor(this.length++ / BLOCK);
      this.#peaks[block] = Math.max(this.#peaks[block] ?? 0, Math.abs(sample));
    }
  }

  /** Bars past `position` are faint. */
  draw(canvas, position = this.length) {
    const { clientWidth: width, clientHeight: height } = canvas;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.fillStyle = getComputedStyle(canvas).color;
    const count = Math.max(Math.floor(width / BAR) - 6, 0);
    const step = Math.max(this.#peaks.length / count, 1);
    const highest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
    const bars = Array.from({ length: count }, (_, i) => highest(this.#peaks.slice(i * step, (i + 1) * step)));
    const scale = (height - 20) / (highest(bars) || 1);
    bars.forEach((peak, i) => {
      const size = Math.max(peak * scale, 2);
      pen.globalAlpha = i * step * BLOCK < position ? 1 : 0.3;
      pen.fillRect((i + 3) * BAR, (height - size) / 2, BAR / 2, size);
    });
  }

  wav() {
    const bytes = this.length * 2;
    const [u16, u32] = [Uint16Array, Uint32Array].map((type) => type.of.bind(type));
    const format = [u32(16), u16(1, 1), u32(this.sampleRate, this.sampleRate * 2), u16(2, 16)];
    const header = ["RIFF", u32(36 + bytes), "WAVEfmt ", ...format, "data", u32(bytes)];
    return new Blob([...header, ...this.pieces], { type: "audio/wav" });
  }
}
