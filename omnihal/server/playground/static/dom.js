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

export function decoded(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes;
}

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose it again.`));
    reader.readAsDataURL(file);
  });
}

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
