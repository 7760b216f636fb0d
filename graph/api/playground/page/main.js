// Shows a tab for each task that the served models support, and routes dropped or pasted files to a tab that takes them.

import { json } from "./api.js";
import { chat } from "./chat.js";
import { button, el, fill } from "./dom.js";
import { watchGraph } from "./graph.js";
import { panel } from "./panel.js";
import { edit, picture } from "./pictures.js";
import { speech } from "./speech.js";
import { video } from "./video.js";

const [tabList, main] = ["tabs", "panels"].map((id) => document.getElementById(id));
let tabs = [];
let current;

function select(chosen) {
  current = chosen;
  for (const { tab, view, id } of tabs) {
    const on = id === chosen.id;
    [tab.ariaSelected, tab.tabIndex, view.node.hidden] = [on, on ? 0 : -1, !on];
  }
  history.replaceState(null, "", `#${chosen.id}`);
}

function receive(files, target = current?.view.files ? current : tabs.find(({ id }) => id === "edit")) {
  if (!target) return current?.view.showError(new Error("This tab takes no files, and no loaded model edits pictures."));
  select(target);
  target.view.files.add([...files]);
}

async function start() {
  try {
    const { models, max_body_mb } = await json("v1/playground");
    const sendToEdit = models.some(edit.offeredBy) && ((file) => receive([file], tabs.find(({ id }) => id === "edit")));
    tabs = [picture, edit, video, speech, chat].filter((mode) => models.some(mode.offeredBy)).map((mode) => {
      const entry = { id: mode.id, view: panel(mode, models.filter(mode.offeredBy), max_body_mb, sendToEdit) };
      entry.tab = button(mode.title, () => select(entry), { role: "tab" });
      entry.tab.setAttribute("aria-controls", entry.view.node.id);
      return entry;
    });
    fill(tabList, tabs.map(({ tab }) => tab));
    fill(main, tabs.map(({ view }) => view.node));
    select(tabs.find(({ id }) => location.hash === `#${id}`) ?? tabs[0]);
    watchGraph();
  } catch (error) {
    fill(main, el("div.card", {}, el("p.error", { role: "alert" }, error.message), button("Try again", start)));
  }
}

tabList.onkeydown = ({ key }) => {
  const at = tabs.indexOf(current);
  const to = { ArrowLeft: at - 1, ArrowRight: (at + 1) % tabs.length, Home: 0, End: -1 }[key];
  if (to === undefined) return;
  select(tabs.at(to));
  current.tab.focus();
};
addEventListener("keydown", ({ key }) => key === "Escape" && current?.view.stop());
for (const kind of ["dragover", "dragleave", "drop", "paste"]) {
  addEventListener(kind, (event) => {
    const { types, files } = event.dataTransfer ?? event.clipboardData;
    if (!types.includes("Files")) return;
    // text copied from an office program, which adds an image of it
    if (kind === "paste" && types.includes("text/plain") && types.includes("text/html")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop" || kind === "paste") receive(files);
  });
}
start();
