// The live view of each model's stages. It polls /v1/stages, more often while a request runs.

import { json } from "./api.js";
import { el, fill } from "./dom.js";

const [graph, health] = ["graph", "health"].map((id) => document.getElementById(id));
let requests = 0;
let wake, shown;

export function trackRequest(busy) {
  requests += busy ? 1 : -1;
  wake?.();
}

function stage({ name, replicas, running, queued }, index) {
  const devices = [...new Set(replicas.map(({ device }) => device))].join(", ");
  const count = (value, label) => el(value ? "span.some" : "span", {}, el("b", {}, `${value}`), ` ${label}`);
  return el(`li.stage.hue${index % 4}.${replicas.length ? (running ? "busy" : "idle") : "down"}`, {},
    el("strong", { title: name }, name),
    el("span", {}, `${replicas.length} replica${replicas.length === 1 ? "" : "s"}`),
    el("span", { title: devices }, devices || "not serving"),
    count(running, "running"), count(queued, "queued"));
}

function render(data) {
  if (shown === (shown = JSON.stringify(data))) return;
  fill(graph, [...new Set(data.map(({ model }) => model))].flatMap((name) => [
    el("code", {}, name),
    el("ol.stages", {}, data.filter(({ model }) => model === name).map(stage)),
  ]));
}

function report(state, text) {
  graph.className = health.className = state;
  if (health.textContent !== text) fill(health, text);
}

export async function watchGraph() {
  for (;;) {
    try {
      if (!document.hidden) {
        const { data } = await json("v1/stages", { ask: false, signal: AbortSignal.timeout(15000) });
        render(data);
        report(...(data.every(({ replicas }) => replicas.length) ? ["up", "Serving"] : ["partly", "A stage has no replica"]));
      }
    } catch {
      report("lost", "No answer from the server");
    }
    await new Promise((resolve) => setTimeout((wake = resolve), requests ? 400 : 2000));
  }
}
