// Text enters the page only as text nodes. The Content-Security-Policy refuses every HTML sink.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const lastFigures = new Map();

/** The first figure is the large one. A null is one that is not known yet. A hidden form's are kept for later. */
export function showFigures(form, figures = lastFigures.get(form)) {
  lastFigures.set(form, figures);
  if (form.hidden) return;
  const rows = Object.entries(figures).map(([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value ?? "–")),
  );
  byId("figures").replaceChildren(...rows);
}

export const duration = (ms) => (ms < 9999.5 ? `${ms.toFixed(0)} ms` : `${(ms / 1000).toFixed(1)} s`);

export const numberIn = (id) => (byId(id).value ? byId(id).valueAsNumber : undefined);

export const given = (id) => byId(id).value.trim() || undefined;

/** `options` are pairs of a name and a value. The choice stays if it is still among them. */
export function offerOptions(select, options) {
  const same = (option, index) => option.textContent === options[index][0] && option.value === options[index][1];
  if (select.length === options.length && [...select.options].every(same)) return; // An open list stays open.
  const chosen = select.length ? select.value : null;
  select.replaceChildren(...options.map(([name, value]) => new Option(name, value, false, value === chosen)));
}

export const encoded = (samples) => btoa(String.fromCharCode(...new Uint8Array(samples.buffer)));

export function decoded(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes;
}

const unreadable = (file) => new Error(`${file.name} cannot be read. Choose it again.`);

/** A chosen file is read from the disk at each use, and fails once it has been moved or changed. This copy lasts. */
export async function inMemory(file) {
  const bytes = await file.arrayBuffer().catch(() => Promise.reject(unreadable(file)));
  return new File([bytes], file.name, { type: file.type });
}

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(unreadable(file));
    reader.readAsDataURL(file);
  });
}

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
