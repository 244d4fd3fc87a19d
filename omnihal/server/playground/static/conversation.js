// One conversation on /v1/realtime: what is heard goes up, and what comes back is shown and played.

import { call, lostConnection, openSocket } from "./api.js";
import { decoded, duration, encoded } from "./dom.js";
import { listen } from "./microphone.js";
import { Player } from "./player.js";
import { CUT_OFF } from "./runner.js";

const RATE = 24_000;
const LISTENING = "Listening…";

export class Conversation {
  #view;
  #socket = null;
  #player = new Player(RATE);
  #questions = new Map(); // The turns that wait for their transcripts, by item.
  #reply = null; // Until it has been written and played, or interrupted.
  #turnEnded = null;

  /** `view` has a `log` of turns, and `say`, `report`, `showFigures` and `setSpeaking`. */
  constructor(view) {
    this.#view = view;
  }

  /** Goes on until `signal` aborts or something fails. */
  async run(session, signal) {
    try {
      await new Promise((_, fail) => {
        signal.addEventListener("abort", () => fail(signal.reason));
        this.#start(session, signal, fail).catch(fail);
      });
    } finally {
      this.#endReply("Stopped");
      for (const turn of this.#questions.values()) turn.remove();
      this.#socket?.close();
      this.#socket = null;
      this.#player.close();
    }
  }

  /** The server is told how much was played, so that the model knows what has been heard. */
  interrupt(cancel = true) {
    const reply = this.#reply;
    if (!reply) return;
    if (cancel && !reply.written) this.#send("response.cancel", { response_id: reply.id });
    if (reply.item) {
      const audio_end_ms = Math.floor((this.#player.position / RATE) * 1000);
      this.#send("conversation.item.truncate", { item_id: reply.item, content_index: 0, audio_end_ms });
    }
    this.#endReply("Interrupted");
  }

  async #start(session, signal, fail) {
    let early = []; // What is said before the session is ready, and null from then on.
    const append = (samples) => this.#send("input_audio_buffer.append", { audio: encoded(samples) });
    const heard = (samples) => (early ? early.push(samples) : append(samples));
    this.#view.say("Waiting for the microphone…");
    await listen(RATE, heard, fail, signal);
    signal.throwIfAborted();
    this.#view.say("Connecting…");
    const socket = (this.#socket = openSocket("v1/realtime"));
    socket.onopen = () => this.#send("session.update", { session: { type: "realtime", ...session } });
    // A browser hides why a handshake was refused, and an ordinary request tells.
    socket.onclose = ({ reason }) => {
      if (reason) fail(new Error(`The server ended the conversation: ${reason}.`));
      else if (!signal.aborted) call("playground/info").then(() => fail(lostConnection()), fail);
    };
    socket.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      if (event.type === "error" && early) return fail(new Error(event.error.message));
      if (event.type === "session.updated") {
        early?.forEach(append);
        early = null;
        this.#view.say(LISTENING);
      }
      if (this.#socket) this.#handle(event);
    };
  }

  #send(type, fields) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  #handle(event) {
    const { log, say, report } = this.#view;
    // What was on its way when a reply was interrupted is dropped.
    const reply = this.#reply?.id === (event.response_id ?? event.response?.id) ? this.#reply : null;
    switch (event.type) {
      case "input_audio_buffer.speech_started":
        this.interrupt(false); // The server has cancelled the response itself.
        report(null);
        return say("Hearing you…");
      case "input_audio_buffer.committed":
        this.#turnEnded = performance.now();
        this.#questions.set(event.item_id, log.add("user"));
        return say("Thinking…");
      case "conversation.item.input_audio_transcription.completed":
      case "conversation.item.input_audio_transcription.failed":
        return this.#showQuestion(event);
      case "response.created":
        this.interrupt(false);
        this.#reply = { id: event.response.id, turn: log.add("assistant"), text: "", item: null, written: false };
        return this.#view.setSpeaking(true);
      case "response.output_audio_transcript.delta":
        return reply && log.write(reply.turn, (reply.text += event.delta));
      case "response.output_audio.delta":
        return reply && this.#play(reply, event);
      case "response.done":
        return reply && this.#finish(reply, event.response);
      case "error":
        // A reply may end while its cancellation is on the way.
        if (event.error.code !== "response_cancel_not_active") report(new Error(event.error.message));
    }
  }

  #showQuestion({ item_id, transcript, error }) {
    const turn = this.#questions.get(item_id);
    this.#questions.delete(item_id);
    if (error) this.#view.report(new Error(error.message));
    if (transcript?.trim()) return turn?.append(transcript.trim());
    turn?.remove();
    if (!this.#reply) this.#view.say(LISTENING);
  }

  #play(reply, { item_id, delta }) {
    const samples = new Int16Array(decoded(delta).buffer);
    if (!samples.length) return;
    reply.item = item_id;
    reply.waited ??= duration(performance.now() - this.#turnEnded);
    this.#player.add(samples);
    this.#view.say("Speaking…");
    this.#view.showFigures({ "First audio": reply.waited, "Gaps in playback": String(this.#player.gaps) });
  }

  async #finish(reply, { status, status_details }) {
    reply.written = true;
    if (status === "cancelled") return this.interrupt();
    if (status === "failed") this.#view.report(new Error(status_details?.error?.message ?? "The reply failed."));
    await this.#player.drain();
    const flaw = { incomplete: CUT_OFF, failed: "Cut off by an error" }[status];
    if (this.#reply === reply) this.#endReply(flaw ?? (reply.text ? null : "The reply was empty"));
  }

  #endReply(note) {
    if (!this.#reply) return;
    if (note) this.#view.log.note(this.#reply.turn, note);
    this.#reply = null;
    this.#player.clear();
    this.#view.setSpeaking(false);
    this.#view.say(LISTENING);
  }
}
