import { byId, showFigures } from "./dom.js";

/** Each tab shows the form that it controls. Gives a function that takes the ids of the forms on offer. */
export function startTabs() {
  const all = [...byId("tabs").children];
  const formOf = (tab) => byId(tab.getAttribute("aria-controls"));
  let tabs = [];
  let current = null;

  function select(chosen) {
    current = chosen;
    for (const tab of all) {
      Object.assign(tab, { ariaSelected: tab === chosen, tabIndex: tab === chosen ? 0 : -1 });
      Object.assign(formOf(tab), { hidden: tab !== chosen, role: tabs.length > 1 ? "tabpanel" : null });
      showFigures(formOf(tab));
    }
  }

  for (const tab of all) {
    tab.addEventListener("click", () => select(tab));
    tab.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step) return;
      select(tabs.at((tabs.indexOf(tab) + step) % tabs.length));
      current.focus();
    });
  }
  return (ids) => {
    tabs = all.filter((tab) => ids.includes(formOf(tab).id));
    for (const tab of all) tab.hidden = !tabs.includes(tab);
    byId("tabs").hidden = tabs.length < 2;
    select(tabs.includes(current) ? current : tabs[0]);
  };
}
