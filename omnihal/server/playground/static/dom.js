// Text enters the page only as text nodes. The Content-Security-Policy refuses every HTML sink.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** The first figure is the large one. A null is a figure that is not known yet. */
export function showFigures(figures) {
  const rows = Object.entries(figures).map(([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value ?? "–")),
  );
  byId("figures").replaceChildren(...rows);
}

export const duration = (ms) => (ms < 9999.5 ? `${ms.toFixed(0)} ms` : `${(ms / 1000).toFixed(1)} s`);
