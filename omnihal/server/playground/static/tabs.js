import { byId, showFigures } from "./dom.js";

/** For a model that both draws and chats. Each tab shows the form that it controls. */
export function startTabs() {
  const tabs = [...byId("tabs").children];

  function select(chosen) {
    for (const tab of tabs) {
      Object.assign(tab, { ariaSelected: tab === chosen, tabIndex: tab === chosen ? 0 : -1 });
      const form = byId(tab.getAttribute("aria-controls"));
      form.hidden = tab !== chosen;
      form.role = "tabpanel";
      showFigures(form);
    }
  }

  tabs.forEach((tab, index) => {
    tab.addEventListener("click", () => select(tab));
    tab.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step) return;
      const next = tabs.at((index + step) % tabs.length);
      select(next);
      next.focus();
    });
  });
  select(tabs[0]);
  byId("tabs").hidden = false;
}
