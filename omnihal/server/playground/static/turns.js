import { element } from "./dom.js";
import { thumbnail } from "./photos.js";

const FENCED = /^[ \t]*(`{3,})[^`\n]*\n([^]*?)(?:^[ \t]*\1`*[ \t]*$\n?|(?![^]))/m;

/** A conversation's log. It follows a growing reply unless the reader has scrolled away. */
export class Turns {
  #log;

  constructor(log) {
    this.#log = log;
  }

  add(role, text = "", files = []) {
    const turn = element("article", { className: role, dir: "auto" });
    if (files.length) turn.append(element("div", {}, ...files.map(thumbnail)));
    if (text) turn.append(text);
    turn.setAttribute("aria-label", role === "user" ? "You" : "The model");
    this.#log.append(turn);
    this.#log.scrollTop = this.#log.scrollHeight;
    return turn;
  }

  /** `text` is the whole reply so far. */
  write(turn, text) {
    this.#following(() => turn.replaceChildren(...withCode(text)));
  }

  /** Says why a reply is not whole. An empty one gives way to its note. */
  note(turn, text) {
    this.#following(() => turn.after(element("p", { className: "warning" }, text)));
    if (!turn.hasChildNodes()) turn.remove();
  }

  /** A screen reader then waits, and reads the reply whole. */
  set busy(busy) {
    this.#log.setAttribute("aria-busy", busy);
  }

  clear() {
    this.#log.replaceChildren();
  }

  #following(change) {
    const log = this.#log;
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    change();
    if (following) log.scrollTop = log.scrollHeight;
  }
}

/** Fenced blocks, closed or still being written, and `inline code`. All of it stays text. */
function withCode(text) {
  return text.split(FENCED).flatMap((piece, index, { length }) => {
    if (index % 3 === 1) return []; // The fence itself.
    if (index % 3 === 2) return element("pre", { dir: "ltr", tabIndex: 0 }, element("code", {}, piece.trimEnd()));
    let prose = index ? piece.replace(/^\n+/, "") : piece;
    if (index < length - 1) prose = prose.trimEnd();
    return prose.split(/`([^`\n]+)`/).map((words, at) => (at % 2 ? element("code", {}, words) : words));
  });
}
