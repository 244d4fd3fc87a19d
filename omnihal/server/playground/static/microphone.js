const REASONS = {
  NotAllowedError: "The browser did not allow the microphone. Allow it for this page, and start again.",
  NotFoundError: "There is no microphone. Connect one, and start again.",
  NotReadableError: "The microphone cannot be read. Another program may be using it.",
};

/** Gives `heard` 16-bit mono pieces at `rate` until `signal` aborts, and tells `failed` if the microphone goes. */
export async function listen(rate, heard, failed, signal) {
  if (!navigator.mediaDevices) {
    throw new Error("A browser gives the microphone only to localhost or https. Open this page there, as with ssh -L.");
  }
  // Firefox connects a microphone only to a context at the device's own rate.
  const context = new AudioContext();
  signal.addEventListener("abort", () => context.close());
  await context.audioWorklet.addModule("static/capture.js"); // First, so that no word is lost while it loads.
  const mono = { channelCount: 1, channelCountMode: "explicit", numberOfOutputs: 0 };
  const capture = new AudioWorkletNode(context, "capture", { ...mono, processorOptions: { rate } });
  capture.port.onmessage = ({ data }) => heard(data);
  // Without echo cancellation, a reply from the loudspeaker interrupts itself.
  const stream = await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true } }).catch((error) => {
    throw new Error(REASONS[error.name] ?? error.message);
  });
  const [track] = stream.getTracks();
  if (signal.aborted) return track.stop();
  signal.addEventListener("abort", () => track.stop());
  track.onended = () => failed(new Error("The microphone was disconnected."));
  context.createMediaStreamSource(stream).connect(capture);
}
